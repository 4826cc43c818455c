"""Lists a command's flags as tyro parses them, for its help, its error messages and the manual."""

from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import tyro

from omni_pipelines.apps.cli.docstrings import field_docstring

_NO_OPTIONS: Any = tyro.conf.arg()
_METAVARS = {int: "N", float: "X", Path: "PATH"}


@dataclass(frozen=True)
class Flag:
    field: str
    names: tuple[str, ...]  # The main one comes first. A positional argument has none.
    usage: str  # such as "-o, --output PATH"
    help: str
    is_required: bool


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(command: type) -> Iterator[Flag]:
    for declared in fields(command):
        kind = plain_type(declared.type)
        if is_dataclass(kind):
            yield from flags_of(kind)  # type: ignore[arg-type]
        else:
            yield _flag(command, declared)


def plain_type(annotation: Any) -> Any:
    """The type without its marks and without None."""
    if get_origin(annotation) is Annotated:
        return plain_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
        return plain_type(kinds[0]) if len(kinds) == 1 else annotation
    return annotation


def default_note(default: object) -> str:
    if default is None or default is False or default == ():
        return ""
    return "On by default." if default is True else f"Default: {str(default).removesuffix('.')}."


def _flag(command: type, declared: Field[Any]) -> Flag:
    marks = getattr(declared.type, "__metadata__", ())
    options = next((mark for mark in marks if isinstance(mark, type(_NO_OPTIONS))), _NO_OPTIONS)
    kind, default = plain_type(declared.type), declared.default
    is_repeated = tyro.conf.UseAppendAction in marks
    if is_repeated:
        kind = get_args(kind)[0]

    name = as_flag(options.name or declared.name)
    names = (name, *(options.aliases or ()))
    metavar = options.metavar or _metavar(kind, declared.name)
    if tyro.conf.Positional in marks:
        names, usage = (), options.metavar or declared.name.upper()
    elif kind is bool:
        names = names if default is False else (name, name.replace("--", "--no-"))
        usage = ", ".join(names)
    else:
        usage = f"{', '.join(sorted(names, key=len))} {metavar}"

    sentences = [field_docstring(command, declared.name) if options.help is None else options.help]
    if default is MISSING:
        sentences.append("Required." if names else "")
    else:
        sentences.append("May be repeated." if is_repeated else default_note(default))
    return Flag(declared.name, names, usage, " ".join(sentences).strip(), default is MISSING)


def _metavar(kind: Any, name: str) -> str:
    items = get_args(kind)
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, items)) + "}"
    if get_origin(kind) is tuple:
        return " ".join("..." if item is ... else _metavar(item, name) for item in items)
    if get_origin(kind) in (Union, UnionType):
        return "|".join(_metavar(item, name) for item in items if item is not NoneType)
    return _METAVARS.get(kind, name.split("_")[-1].upper())
