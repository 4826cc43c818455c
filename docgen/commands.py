"""Each command's `--help`, as Markdown."""

import re
from collections.abc import Iterator

from omni_pipelines.apps.cli import COMMANDS
from omni_pipelines.apps.cli.help import grouped_flags, paragraphs, usage


def blocks() -> Iterator[str]:
    yield "# Commands"
    yield "`omni COMMAND --help` prints the same text. Flags that several commands share are described at the first."
    first_uses: dict[tuple[object, ...], str] = {}
    for name, command in COMMANDS.items():
        yield f"## `omni {name}`"
        yield f"```text\n{usage(name, command)}\n```"
        yield from map(_with_flags_as_code, paragraphs(command))
        yield "\n".join(["```sh", *command.EXAMPLES, "```"])

        shared: dict[str, list[str]] = {}
        for heading, flags in grouped_flags(command).items():
            if (first := first_uses.setdefault(tuple(flags), name)) != name:
                shared.setdefault(first, []).append(heading)
                continue
            yield f"#### {heading}"
            yield "\n".join(f"- **`{flag.usage}`**: {_with_flags_as_code(flag.help)}" for flag in flags)
        for first, headings in shared.items():
            yield f"It also takes these groups of [`omni {first}`](#omni-{first}): {', '.join(headings)}."


def _with_flags_as_code(text: str) -> str:
    return re.sub(r"(?<![`\w-])--[a-z][a-z-]*", r"`\g<0>`", text)
