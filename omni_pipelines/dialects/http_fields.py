"""Decides, for every route, whether a field of a request is used, refused or ignored."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter

from omni_pipelines.dialects.columns import misspelling_of, near_miss
from omni_pipelines.dialects.http_dialect import FILE, STRICT, Dialect
from omni_pipelines.dialects.http_values import coerced, is_json, json_object, plain
from omni_pipelines.dialects.tables import spelling_of
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError

Pair = tuple[str, Any]  # a field's name and its value, which for an upload is its bytes
PathOf = Callable[[str, Any], Path]  # stores or finds the file that a field of this name gives
NESTS = ("extra_body", "extra_params", "extra_args", "video_params")  # Their keys count as fields.
WARNING_HEADER = "X-Omni-Warning"
_MAY_BE_EMPTY = ("prompt", "negative_prompt", "input", "content", "text")  # Elsewhere "" is a form's unfilled field.
_MOST_IGNORED = 64
_MOST_NAMED = 8
_LONGEST_SALT = 1024
_LONGEST_NAME = 60  # A longer one is cut, for messages and for the search for a near miss.


class Fields(dict[str, Any]):
    """The fields that a route uses, under our names.

    Any other field is an error if it may have been meant to change the result. The rest are ignored, and named in
    the reply's warning header unless the dialect knows them to be harmless.
    """

    def __init__(
        self, given: Iterable[Pair], known: Collection[str], dialect: Dialect, ignored: list[str] | None = None
    ) -> None:
        super().__init__()
        self._known, self._dialect = known, dialect
        self._ignored = [] if ignored is None else ignored
        self.client_names: dict[str, str] = {}
        self.warnings: list[str] = []
        for name, value in given:
            if value is not None and name not in dialect.harmless:
                self._sort(name, value)

    def nested(self, name: str, value: Any, known: Collection[str], dialect: Dialect = STRICT) -> "Fields":
        """The keys of an object in the field `name`, by the same rules."""
        return Fields(json_object(value, name).items(), known, dialect, self._ignored)

    def add(self, name: str, value: Any, client_name: str) -> None:
        """A setting may come twice, or under two names, if the values agree."""
        if name not in self:
            self[name], self.client_names[name] = value, client_name
        elif plain(self[name]) != plain(value):
            earlier = self.client_names[name]
            if earlier == client_name:
                raise ArgumentError("`{}` is given twice, with different values.", client_name)
            raise ArgumentError("`{}` and `{}` disagree. Give one of them.", client_name, earlier)

    def take(self, name: str, kind: TypeAdapter[Any], default: Any = None) -> Any:
        return coerced(self.client_names[name], kind, self.pop(name)) if name in self else default

    @property
    def headers(self) -> dict[str, str]:
        warnings = list(self.warnings)
        if self._ignored:
            names = ", ".join(map(quote, self._ignored[:_MOST_NAMED]))
            others = len(self._ignored) - _MOST_NAMED
            warnings.append(f"These fields were ignored: {names}{f' and {others} more' if others > 0 else ''}.")
        return {WARNING_HEADER: " ".join(warnings)} if warnings else {}

    def _sort(self, client_name: str, value: Any) -> None:
        name = self._dialect.aliases.get(client_name, client_name)
        if name in self._known:
            if value != "" or name in _MAY_BE_EMPTY:
                self.add(name, value, client_name)
        elif name in self._dialect.fixed:
            _require_one_of(client_name, value, self._dialect.fixed[name])
        else:
            self._ignore(client_name[:_LONGEST_NAME], value)

    def _ignore(self, name: str, value: Any) -> None:
        if _holds_a_file(value):
            raise ArgumentError("`{}` is not a field here, so its file would not be used.", name)
        if isinstance(value, Mapping) and (inner := next((key for key in value if self._is_used(key)), None)):
            raise ArgumentError("`{}` is not a field here. Send `{}` beside it, not inside it.", name, inner)
        if name in self._ignored and self._dialect.ignores_unknown:
            return
        if meant := self._meant_by(name):
            raise ArgumentError("`{}` is not a field here. Did you mean `{}`?", name, meant)
        if not self._dialect.ignores_unknown:
            raise ArgumentError("`{}` is not supported here. The keys are {}.", name, ", ".join(sorted(self._known)))
        if len(self._ignored) == _MOST_IGNORED:
            raise ValueError(f"The request has more than {_MOST_IGNORED} unknown fields.")
        self._ignored.append(name)

    def _is_used(self, name: str) -> bool:
        return self._dialect.aliases.get(name, name) in self._known

    def _meant_by(self, name: str) -> str | None:
        """The field of which `name` is a misspelling, an abbreviation or another program's name."""
        spelling = spelling_of(name)
        names = sorted({*self._known, *self._dialect.aliases, *NESTS})
        if meant := misspelling_of(spelling, names):
            return meant
        if (column := near_miss(spelling)) and self._is_used(column):
            return column
        if meant := next((full for full in names if _abbreviates(spelling, full)), None):
            return meant
        # A single word, such as `task`, is near too many others, such as `tags`.
        return misspelling_of(spelling, (fixed for fixed in self._dialect.fixed if "_" in fixed))


def take_salt(fields: Fields, caller: str) -> str:
    """The `cache_salt` of a call. A client's own divides that caller's cached prefixes further."""
    own = fields.pop("cache_salt", "")
    if not isinstance(own, str) or len(own) > _LONGEST_SALT:
        raise ArgumentError("`cache_salt` should be text of at most {:,} characters.", _LONGEST_SALT)
    return f"{caller}:{own}"


def file_source(name: str, source: Any) -> Any:
    """Clients put a file in a list of one, and its URL in an object such as `{"image_url": ...}`."""
    if isinstance(source, list) and len(source) == 1:
        (source,) = source
    if isinstance(source, list) or not is_json(source):
        return source
    reference = json_object(source, name)
    if "file_id" in reference:
        raise ArgumentError("`{}` has a file_id, and this server stores no files. Upload it, or use a data: URL.", name)
    return Fields(reference.items(), ("url",), FILE).get("url")


def _require_one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if plain(value) in (*allowed, "", [], {}):
        return
    if not allowed:
        raise ArgumentError("`{}` is not supported by this server. Leave it out.", name)
    choices = " or ".join(str(choice).lower() for choice in allowed)
    raise ArgumentError("`{}` can only be {} here (got {}).", name, choices, shown(value))


def _holds_a_file(value: Any) -> bool:
    if isinstance(value, list | Mapping):
        return any(map(_holds_a_file, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:") and ";base64," in value)


def _abbreviates(short: str, full: str) -> bool:
    """As `temp` does `temperature`, and `rep_penalty` does `repetition_penalty`."""
    short_words, full_words = short.split("_"), full.split("_")
    if len(short) < 4 or len(short_words) != len(full_words):
        return False
    return all(word.startswith(start) for start, word in zip(short_words, full_words, strict=True))
