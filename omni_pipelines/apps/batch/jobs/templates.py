"""Fills a row's templates. It works on the cells as they were written."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from omni_pipelines.dialects import cells
from omni_pipelines.dialects.columns import SETTING_WORDS, TEMPLATES, column_of, header_of, label_name
from omni_pipelines.dialects.tables import is_note
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_shallow, require_within
from omni_pipelines.spec.prompts import json_object

# {colour}, {Camera angle} or {number:04}. No JSON matches this, so a caption's own braces need no escaping.
_FIELD = re.compile(r"\{([^\W\d][\w -]*)(?::(0?\d{0,2}(?:\.\d)?[df]?))?\}")
_SEED_FIELD = re.compile(r"\{seed(?::(0?\d{0,2})d?)?\}", re.IGNORECASE)
_BRACES = re.compile(r"[{}][^{}]{0,40}\}?")


def own_templates(row: Mapping[Any, Any]) -> dict[str, Any]:
    found = {name: row.get(header_of(name, row)) for name in TEMPLATES}
    return {name: template for name, template in found.items() if not cells.is_empty(template)}


def templated_columns(templates: Mapping[str, Any]) -> frozenset[str]:
    """The names that the templates use. A file's name often shows a setting, so there `{cfg}` does not count."""
    used: set[str] = set()
    for name, template in templates.items():
        columns = _columns_in(template, name)
        used |= columns - SETTING_WORDS if name == "name_template" else columns
    return frozenset(used)


def filled(row: Mapping[Any, Any], default_templates: Mapping[str, Any]) -> tuple[Mapping[Any, Any], bool]:
    """The row with each template's result in the template's place, and whether its `name` still awaits the seed."""
    own = own_templates(row)
    if not default_templates and not own:
        return row, False

    template_headers = {header_of(name, row) for name in TEMPLATES}
    result = {header: value for header, value in row.items() if header not in template_headers}
    values = _values_by_column(result)
    awaits_seed = False
    for template_name, column in TEMPLATES.items():
        template = own.get(template_name, default_templates.get(template_name))
        if template is None:
            continue
        used = _columns_in(template, template_name)
        if not cells.is_empty(result.get(header_of(column, result))) and column not in used:
            if template_name not in own:
                continue  # A job's own value beats a default template.
            raise ArgumentError(
                "Give `{}` or `{}`, not both, unless the template uses {{{}}}.", column, template_name, column
            )
        awaits_seed = column == "name" and "seed" in used
        filler = _Filler(template_name, values)
        values[column] = filler.name(template) if column == "name" else filler.prompt(template)
        result.pop(header_of(column, result), None)
        result[column] = values[column]
    return result, awaits_seed


def with_seed(name: str, seed: int) -> str:
    return _SEED_FIELD.sub(lambda field: format(seed, field[1] or ""), name)


def _columns_in(template: Any, template_name: str) -> set[str]:
    require_shallow(template, Message("`{}`", template_name))
    text = str(template)
    require_within("prompt_characters", len(text), Message("`{}`", template_name))
    return {column_of(field[1]) for field in _FIELD.finditer(text)}


def _values_by_column(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Where names clash, `label:count` beats `count`, which beats the note `#count`."""
    headers = sorted(row, key=lambda header: (bool(label_name(header)), not is_note(header)))
    given = [header for header in headers if not cells.is_empty(row[header])]
    return {column_of(label_name(header) or str(header)): row[header] for header in given}


class _Filler:
    """Fills one template. It counts the characters as it goes, so that a result past the limit is never built."""

    def __init__(self, template_name: str, values: Mapping[str, Any]) -> None:
        self.template_name = template_name
        self.values = values
        self.characters = 0

    def prompt(self, template: Any) -> Any:
        """In a JSON caption each string is filled by itself, so that a value with quotes leaves the JSON valid."""
        caption = json_object(template) if isinstance(template, str) else None
        return self._in_strings(caption or template, lambda text: self._fill(text, self._text_of))

    def name(self, template: Any) -> str:
        """Only the template's own slashes make folders. The seed is filled in later, once each sample has one."""

        def text_of(field: re.Match[str]) -> str:
            return field[0] if _SEED_FIELD.fullmatch(field[0]) else self._text_of(field).replace("/", "_")

        if isinstance(template, Mapping | list | tuple | bool):
            raise ArgumentError("`name_template` should be text. In YAML, put it in quotes.")
        return self._fill(cells.word(template), text_of)

    def _fill(self, text: str, text_of: Callable[[re.Match[str]], str]) -> str:
        skeleton = _FIELD.sub("0", text)
        # A caption such as {"count": {n}} becomes JSON only once it is filled. Its own braces are no placeholders.
        self._in_strings(json_object(skeleton) or skeleton, self._without_braces)
        return _FIELD.sub(text_of, text)

    def _without_braces(self, text: str) -> str:
        if stray := _BRACES.search(text):
            raise ArgumentError(
                "`{}` has braces that cannot be filled, near {!r}. A placeholder is {{column}} or {{column:03}}. For "
                "a brace as text, put it in a column's value.",
                self.template_name,
                stray[0],
            )
        return text

    def _in_strings(self, value: Any, change: Callable[[str], str]) -> Any:
        if isinstance(value, Mapping):
            self._require_quoted(value)
            return {self._in_strings(key, change): self._in_strings(item, change) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._in_strings(item, change) for item in value]
        return change(value) if isinstance(value, str) else value

    def _require_quoted(self, mapping: Mapping[Any, Any]) -> None:
        """YAML reads a bare {colour} as a mapping with one empty key."""
        if len(mapping) != 1:
            return
        ((key, item),) = mapping.items()
        if item is None and column_of(str(key)) in self.values:
            raise ArgumentError("In `{}`, {{{}}} was read as a mapping. Put it in quotes.", self.template_name, key)

    def _text_of(self, field: re.Match[str]) -> str:
        name, form = field.groups()
        if column_of(name) not in self.values:
            known = ", ".join(self.values) or "none"
            raise ArgumentError(
                "`{}` uses {{{}}}, which this job has no value for. It has {}.", self.template_name, name, known
            )
        value = self.values[column_of(name)]
        try:
            text = _as_number(value, form) if form else _as_text(value)
        except ValueError as error:
            raise ArgumentError("In `{}`, {} {} (got {}).", self.template_name, field[0], error, shown(value)) from None
        self.characters += len(text)
        require_within("prompt_characters", self.characters, Message("`{}`, filled,", self.template_name))
        return text


def _as_number(value: Any, form: str) -> str:
    has_decimals = "." in form or "f" in form
    return format(cells.real(value) if has_decimals else cells.whole(value), form)


def _as_text(value: Any) -> str:
    value = cells.plain_data(value)
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(cells.label(value), ensure_ascii=False)
    is_whole_float = isinstance(value, float) and value.is_integer()  # pandas makes 3.0 of 3 beside an empty cell.
    return str(int(value) if is_whole_float else value).strip()
