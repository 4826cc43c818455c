"""Errors that know which arguments and files they are about, so that each app can word them for its users."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from string import Formatter
from types import MappingProxyType
from typing import Any, Self

Names = Mapping[str, str]  # how an app writes each argument, such as {"num_frames": "--frames"}
_OUR_NAMES: Names = MappingProxyType({})


class Name(str):
    """An argument's name in a message."""


class Detail(str):
    """Text for whoever runs the program, which is of no use to a server's clients or a demo's visitors."""


Part = str | Path


class Message:
    """A template with values for its `{}` fields, kept as text, `Name`s, `Detail`s and `Path`s.

    The template's words in backticks are names. A value is never searched for names, so users' text stays as it is.
    A value may itself be a `Message`, or an error that was raised with one, as in `FileExistsError(Message(...))`.
    """

    def __init__(self, template: str, *values: object) -> None:
        self.parts: list[Part] = []
        remaining = iter(values)
        for index, piece in enumerate(template.split("`")):
            filled = _fill(piece, remaining)
            is_name = index % 2 == 1
            self.parts += [Name("".join(map(str, filled)))] if is_name else filled

    @classmethod
    def join(cls, separator: str, messages: Sequence[object]) -> Self:
        values = [value for message in messages for value in (separator, message)][1:]
        return cls("{}" * len(values), *values)

    @property
    def argument(self) -> str | None:
        """The first argument that the message names."""
        return next((str(part) for part in self.parts if isinstance(part, Name)), None)

    def render(self, names: Names = _OUR_NAMES, *, show_path: Callable[[Path], str] = str, details: bool = True) -> str:
        """The text of the message.

        Args:
            names: Your own name for each argument, such as `{"num_frames": "--frames"}`.
            show_path: How to write the path of an input file. For other people's eyes, use `lambda path: path.name`.
            details: False leaves out a decoder's own message, and advice on environment variables.
        """
        texts = []
        for part in self.parts:
            if isinstance(part, Name):
                texts.append(names.get(part, f"`{part}`"))
            elif isinstance(part, Path):
                texts.append(show_path(part))
            elif details or not isinstance(part, Detail):
                texts.append(part)
        return "".join(texts)

    def __str__(self) -> str:
        return self.render()


def _fill(template: str, values: Iterator[object]) -> Iterator[Part]:
    formatter = Formatter()
    for text, field, format_spec, conversion in formatter.parse(template):
        yield text
        if field is None:
            continue
        value = formatter.convert_field(next(values), conversion)
        if isinstance(value, Exception) and value.args and isinstance(value.args[0], Message):
            value = value.args[0]
        if isinstance(value, Message):
            yield from value.parts
        elif isinstance(value, Path | Detail):
            yield value
        else:
            yield format(value, format_spec or "")


class ArgumentError(Message, ValueError):
    """A `ValueError` for a wrong argument. It knows which arguments it names, so an app can use its own words."""

    def __init__(self, template: str, *values: object) -> None:
        super().__init__(template, *values)
        self.args = (self.render(),)

    def renamed(self, new_names: Mapping[Any, str]) -> Self:
        """This error for a caller who knows some of its arguments, or its `Path`s, by other names."""
        error = copy(self)
        for index, part in enumerate(self.parts):
            if isinstance(part, Name) and part in new_names:
                error.parts[index] = Name(new_names[part])
            elif isinstance(part, Path) and part in new_names:
                error.parts[index] = new_names[part]
        error.args = (error.render(),)
        return error.with_traceback(self.__traceback__)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would take the rendered text for a template.
        return type(self), ("{}", str(self)), vars(self) | {"parts": list(self.parts)}


class LimitError(ArgumentError):
    """An input is larger than a limit, which the environment variable `variable` changes."""

    def __init__(self, template: str, *values: object, variable: str = "") -> None:
        super().__init__(template, *values)
        self.variable = variable
