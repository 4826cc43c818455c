"""Errors that know which arguments they are about, so that each app can name those as its users do."""

from collections.abc import Mapping
from itertools import islice
from string import Formatter
from types import MappingProxyType

Names = Mapping[str, str]  # how an app writes each argument, such as {"num_frames": "--frames"}
_OUR_NAMES: Names = MappingProxyType({})


class Message:
    """A template and the values for its `{}` fields. The words that the template has in backticks are arguments.

    A value is never searched for names, so users' text stays as it is. A value may itself be a `Message`.
    """

    def __init__(self, template: str, *values: object) -> None:
        self._pieces = template.split("`")  # text, name, text, and so on
        self._values = values

    @property
    def arguments(self) -> list[str]:
        names = []
        for index, (piece, values) in enumerate(self._filled_pieces()):
            if index % 2:
                names.append(piece.format(*values))
            else:
                names += [name for value in values if isinstance(value, Message) for name in value.arguments]
        return names

    def render(self, names: Names = _OUR_NAMES) -> str:
        texts = []
        for index, (piece, values) in enumerate(self._filled_pieces()):
            text = piece.format(*(value.render(names) if isinstance(value, Message) else value for value in values))
            texts.append(names.get(text, f"`{text}`") if index % 2 else text)
        return "".join(texts)

    def __str__(self) -> str:
        return self.render()

    def _filled_pieces(self) -> list[tuple[str, list[object]]]:
        values = iter(self._values)
        return [(piece, list(islice(values, _count_fields(piece)))) for piece in self._pieces]


def _count_fields(template: str) -> int:
    return sum(field is not None for _, field, _, _ in Formatter().parse(template))


class ArgumentError(ValueError):
    """A call's argument is wrong. It takes what a `Message` takes."""

    def __init__(self, template: str, *values: object) -> None:
        super().__init__(template, *values)
        self.message = Message(template, *values)

    @property
    def argument(self) -> str | None:
        """The first argument that the message names."""
        return next(iter(self.message.arguments), None)

    def render(self, names: Names) -> str:
        return self.message.render(names)

    def __str__(self) -> str:
        return str(self.message)
