"""The package's limits, and the tighter ones of the server and the demo."""

from collections.abc import Iterator
from dataclasses import fields

from docgen.markdown import code, table
from omni_pipelines.apps.cli.docstrings import field_docstring
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.spec.limits import LIMITS


def blocks() -> Iterator[str]:
    yield "# Limits"
    yield (
        "A request that exceeds one of these limits is refused before any work, with a `LimitError`. "
        "Set the environment variable to change the limit."
    )
    rows = [
        (code(f"OMNI_MAX_{name.upper()}"), _amount(name, it.default), it.description) for name, it in LIMITS.items()
    ]
    yield table(("Variable", "Default", "What it counts"), rows)

    yield "## Server limits"
    yield "These are the fields of `ServerLimits`. Each is also a flag of [`omni serve`](commands.md#omni-serve)."
    yield _fields_table(ServerLimits)

    yield "## Demo limits"
    yield (
        "These are the fields of `DemoLimits`. [`omni demo`](commands.md#omni-demo) adjusts the defaults to the model "
        "and the machine, and has flags for the main ones."
    )
    yield _fields_table(DemoLimits)


def _fields_table(limits: type) -> str:
    rows = [(code(it.name), _amount(it.name, it.default), field_docstring(limits, it.name)) for it in fields(limits)]
    return table(("Field", "Default", "What it limits"), rows)


def _amount(name: str, value: object) -> str:
    if not isinstance(value, int):
        return ""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if name.endswith("bytes") and value % size == 0:
            return f"{value // size} {unit}"
    return f"{value:,}"
