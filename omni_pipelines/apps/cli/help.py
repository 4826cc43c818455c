"""The text of `--help`. tyro's own has no examples, and groups only the flags of nested dataclasses.

A command's docstring describes it. Its `GROUPS` has the fields under each heading, and its `EXAMPLES` end the page.
"""

import inspect
import re
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from omni_pipelines.apps.cli.flags import Flag, flags_of

_HELP_COLUMN = 28
_WIDEST = 110


def overview(commands: Mapping[str, Any]) -> str:
    rows = [_row(name, paragraphs(command)[0], column=14) for name, command in commands.items()]
    sections = [
        "Usage: omni COMMAND [FLAGS]",
        "Run NVIDIA's Cosmos3 image and video models.",
        "\n".join(["Commands:", *rows]),
        _wrapped("`omni COMMAND --help` lists a command's flags, and `omni --version` prints the version."),
        'Example:\n  omni generate "a red cube on a white table" -o cube.png',
    ]
    return "\n\n".join(sections)


def command_help(name: str, command: Any) -> str:
    sections = [f"Usage: {usage(name, command)}", *map(_wrapped, paragraphs(command))]
    for heading, flags in grouped_flags(command).items():
        sections.append("\n".join([f"{heading}:", *(_row(flag.usage, flag.help) for flag in flags)]))
    sections.append("\n  ".join(["Examples:", *command.EXAMPLES]))
    return "\n\n".join(sections)


def usage(name: str, command: Any) -> str:
    flags = list(flags_of(command))
    words = [flag.usage if flag.is_required else f"[{flag.usage}]" for flag in flags if not flag.names]
    words += [re.sub(r", -\S+", "", flag.usage) for flag in flags if flag.names and flag.is_required]
    if any(flag.names and not flag.is_required for flag in flags):
        words.append("[FLAGS]")
    return " ".join(["omni", name, *words])


def paragraphs(command: Any) -> list[str]:
    return [" ".join(text.split()) for text in inspect.cleandoc(command.__doc__).split("\n\n")]


def grouped_flags(command: Any) -> dict[str, list[Flag]]:
    """A flag stands under the first heading that names it. Commands share lists, so a name may be none of theirs."""
    left = {flag.field: flag for flag in flags_of(command)}
    groups = {
        heading: [left.pop(name) for name in names.split() if name in left] for heading, names in command.GROUPS.items()
    }
    groups["Other flags"] = list(left.values())
    return {heading: flags for heading, flags in groups.items() if flags}


def _row(term: str, text: str, column: int = _HELP_COLUMN) -> str:
    """A long term gets a line of its own."""
    term, indent = f"  {term}  ", " " * column
    if len(term) > column:
        return f"{term.rstrip()}\n{_wrapped(text, indent, indent)}"
    return _wrapped(text, term.ljust(column), indent)


def _wrapped(text: str, first_indent: str = "", indent: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), _WIDEST)
    indents: dict[str, Any] = {"initial_indent": first_indent, "subsequent_indent": indent}
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False, **indents)
