"""MkDocs hooks. The pages link to files outside docs/, so the site gets those too, and links that lead to them."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).resolve().parent.parent
_DOCS = _ROOT / "docs"
_OUTSIDE = ("*.md", "LICENSE", "models/mini/README.md", "notebooks/*.*", "examples/**/*.*")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in _OUTSIDE:
        for path in sorted(_ROOT.glob(pattern)):
            files.append(File.generated(config, _place_in_site(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source_folder = Path(str(page.file.abs_src_path)).parent
    site_folder = Path(page.file.src_uri).parent

    def moved(link: re.Match[str]) -> str:
        target = (source_folder / link[0]).resolve()
        return os.path.relpath(_place_in_site(target), site_folder) if target.is_file() else link[0]

    return _RELATIVE_LINK.sub(moved, markdown)


def _place_in_site(path: Path) -> str:
    if path == _ROOT / "README.md":  # Under its own name it would take the place of index.md.
        return "overview.md"
    return path.relative_to(_DOCS if path.is_relative_to(_DOCS) else _ROOT).as_posix()
