"""The commands and their flags."""

import inspect
from collections.abc import Iterator

from omni_pipelines.apps.cli import COMMANDS


def blocks() -> Iterator[str]:
    yield "# Commands"
    for name, command in COMMANDS.items():
        yield f"## `omni {name}`"
        yield inspect.getdoc(command) or ""
