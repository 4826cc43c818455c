"""Writes the reference pages of the manual from the code. Run `python -m docgen`, or `make docs` for the whole site."""

from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent
NOTICE = "<!-- Generated from the code by `make docs`. Edit the docstrings, not this page. -->"
_PAGES = ("api", "settings", "commands", "routes", "limits")


def reference_pages() -> dict[Path, str]:
    """Each page's text. The module of the page's name yields its blocks of Markdown."""
    pages = {}
    for name in _PAGES:
        blocks = filter(None, import_module(f"docgen.{name}").blocks())
        pages[ROOT / f"docs/reference/{name}.md"] = "\n\n".join([NOTICE, *blocks]) + "\n"
    return pages
