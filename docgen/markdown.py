"""Pieces of Markdown that the pages share."""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from omni_pipelines.apps.cli.docstrings import field_docstring


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code(value: object) -> str:
    return f"`{value}`"


def literal(value: object) -> str:
    """A default as it is written in Python, or nothing for one that stands for "not given"."""
    return "" if value in (None, (), {}, []) else code(repr(value).replace("'", '"'))


def field_list(model: type[BaseModel]) -> str:
    """A list item for each field, with its default and its description."""
    items = []
    for name, field in model.model_fields.items():
        default = "required" if field.is_required() else literal(field.default)
        note = f" ({default})" if default else ""
        text = " ".join(filter(None, [field.description, field_docstring(model, name)]))
        items.append(f"- **`{name}`**{note}: {text}".removesuffix(": "))
    return "\n".join(items)
