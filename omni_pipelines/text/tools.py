"""The tools that a chat offers to the model: checked, and in the one form that chat templates read."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from types import NoneType
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from omni_pipelines.spec.limits import limit, require_shallow, require_within

Json = dict[str, Any]
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")  # Templates write a name without quoting it.
_TOO_LARGE = "is too large: it"
# In the order in which a value's text is tried, so that "1" is a number.
_TYPES = {
    dict: "object",
    list: "array",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    str: "string",
}


def checked_tools(tools: object) -> list[Json]:
    """Copies of the form {"type": "function", "function": {...}}, from those, bare schemas or Python functions."""
    if not isinstance(tools, list | tuple):
        raise ValueError("should be a list of schemas or functions")
    require_within("tools", len(tools), _TOO_LARGE)
    schemas = [_schema_of(tool) for tool in tools]
    require_shallow(schemas, _TOO_LARGE)
    schemas = _copy_as_json(schemas)

    names = [schema["function"]["name"] for schema in schemas]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"has two tools named {repeated[0]}")
    unions = _Unions()
    for schema in schemas:
        unions.of_parameters(schema["function"])  # Their limit is on all tools together.
    return schemas


def _copy_as_json(schemas: list[Json]) -> list[Json]:
    """Stops at the limit, since a value that holds one list many times is far longer as text."""
    most = limit("tool_characters")
    pieces = json.JSONEncoder(allow_nan=False, ensure_ascii=False).iterencode(schemas)
    try:
        characters = next((total for total in accumulate(map(len, pieces)) if total > most), 0)
    except TypeError as error:
        raise ValueError(f"should hold only JSON values: {error}") from None
    require_within("tool_characters", characters, _TOO_LARGE)
    return json.loads(json.dumps(schemas))


def checked_choice(choice: object) -> object:
    """A named tool as {"name": ...}, from that or from OpenAI's form."""
    if choice in ("auto", "none", "required"):
        return choice
    named = choice.get("function", choice) if isinstance(choice, dict) else None
    if not isinstance(named, dict) or not isinstance(named.get("name"), str):
        raise ValueError('should be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')
    return {"name": named["name"]}


def _schema_of(tool: object) -> Json:
    if callable(tool):
        try:
            tool = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(f"has a function that lacks type hints or a docstring: {error}") from None
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise ValueError('should have only tools of the type "function"')
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError("should give each tool a name of up to 128 letters, digits, dots, dashes and underscores")
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    if not _is_object_schema(function.get("parameters", {})):
        raise ValueError(f"should give the parameters of {name} as the JSON schema of an object")
    return {"type": "function", "function": function}


def _is_object_schema(schema: object) -> bool:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return False
    return isinstance(schema.get("properties", {}), dict) and isinstance(schema.get("required", []), list)


def parameter_forms(function: Json) -> dict[str, list[Json]]:
    """For each parameter, the schemas that its value may match. Each has one `type`, and perhaps a `const`."""
    return _Unions().of_parameters(function)


def with_plain_types(function: Json) -> Json:
    """A tool that has only its parameters' types. transformers casts by those, and follows no `$ref` or `enum`."""
    properties = {}
    for name, forms in parameter_forms(function).items():
        types = [form["type"] for form in forms]
        properties[name] = {"type": [kind for kind in _TYPES.values() if kind in types]}
    return {"name": function["name"], "parameters": {"properties": properties}}


class _Unions:
    """Follows references and takes unions apart. Those multiply, so the work is counted before it is done."""

    def __init__(self) -> None:
        self._keywords = 0

    def of_parameters(self, function: Json) -> dict[str, list[Json]]:
        root = function.get("parameters", {})
        return {name: list(self._forms(schema, root)) for name, schema in root.get("properties", {}).items()}

    def _forms(self, schema: object, root: Json) -> Iterator[Json]:
        pending, followed = [schema], set()
        while pending:
            given = pending.pop()
            form = dict(given) if isinstance(given, dict) else {}
            self._count(form, 1)
            if form.pop("nullable", False):  # as transformers writes an optional parameter
                yield {"type": "null"}
            if (target := _referred(form.get("$ref"), root)) is not None:
                if (reference := form.pop("$ref")) not in followed:
                    followed.add(reference)
                    pending.append(target | form)
            elif choices := _take_choices(form):
                self._count(form, len(choices))
                pending += [form | choice for choice in choices if isinstance(choice, dict)]
            else:
                yield from self._typed(form)

    def _typed(self, form: Json) -> list[Json]:
        values = [form["const"]] if "const" in form else form.get("enum")
        if isinstance(values, list):
            self._count({}, len(values))
            return [{"type": _TYPES[type(value)], "const": value} for value in values]
        declared = form.get("type", list(_TYPES.values()))
        types = declared if isinstance(declared, list) else [declared]
        self._count(form, len(types))
        return [form | {"type": kind} for kind in types]

    def _count(self, form: Json, copies: int) -> None:
        self._keywords += (1 + len(form)) * copies
        require_within("tool_keywords", self._keywords, _TOO_LARGE)


def _take_choices(form: Json) -> list[Any]:
    """Removes a union from the schema. An `allOf` of one counts too, since pydantic 1 wraps a reference in it."""
    for key in ("anyOf", "oneOf", "allOf"):
        choices = form.get(key)
        if isinstance(choices, list) and (key != "allOf" or len(choices) == 1):
            return form.pop(key)
    return []


def _referred(reference: object, root: Json) -> Json | None:
    """The part of the tool's parameters that a `$ref` points to, if there is one."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for key in reference.split("/", limit("nesting"))[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
