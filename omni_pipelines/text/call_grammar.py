"""The grammar of a reply that calls tools, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator

from tokenizers import Tokenizer

from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within
from omni_pipelines.text.call_formats import CLOSE, OPEN, CallFormat
from omni_pipelines.text.schema import SPACING
from omni_pipelines.text.settings import Settings
from omni_pipelines.text.tools import Json, parameter_forms

_END_OF_VALUE = r'"\n</parameter>\n"'
_HAS_XML_TAG = rf"/(?s:.*)(<\/parameter>|<parameter=|<\{CLOSE[1:]})(?s:.*)/"
_UNCHECKED_IN_XML = ("pattern", "format", "allOf", "not")  # of a string, which is written there without quotes


def call_grammar(settings: Settings, call_format: CallFormat, tokenizer: Tokenizer) -> str:
    opening, closing = _tag(OPEN, tokenizer), _tag(CLOSE, tokenizer)
    names = [f"tool_{index}" for index in range(len(settings.callable_functions))]
    rules = [
        f"start: {_reply(settings, tokenizer)}",
        r'calls: call ("\n" call)* "\n"?' if settings.allows_several_calls else "calls: call",
        rf'call: {opening} "\n" ({" | ".join(names)}) "\n" {closing}',
        r"GAP: /\n{1,2}/",  # after a thought
        "TEXT: /(?s:.+)/",
    ]
    rules_of = _json_rules if call_format == "json" else _xml_rules
    characters = 0
    for name, function in zip(names, settings.callable_functions, strict=True):
        for rule in rules_of(name, function):
            characters += len(rule)
            require_within("tool_grammar", characters, Message("The grammar of `tools`"))
            rules.append(rule)
    return "\n".join(rules)


def _reply(settings: Settings, tokenizer: Tokenizer) -> str:
    if settings.tool_choice != "auto":
        return "GAP? calls"
    if settings.json_schema is not None:
        return f"GAP? (calls | {_json(json.loads(settings.json_schema), is_strict=True)})"
    if tokenizer.token_to_id(OPEN) is None:  # Free text could spell it, and so get around the schema.
        raise ArgumentError("`tools` cannot be strict beside free text, since this model has no token for {}.", OPEN)
    return "TEXT? calls?"


def _tag(tag: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.token_to_id(tag)
    return _literal(tag) if token is None else f"<[{token}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Json, *, is_strict: bool) -> str:
    """Unless a tool is strict, a keyword that cannot be enforced is left to the model."""
    options = SPACING | {"lenient": not is_strict}
    schema = json.loads(json.dumps(schema), object_hook=_with_null_if_nullable)
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _with_null_if_nullable(schema: Json) -> Json:
    """transformers writes `int | None` with OpenAPI's `nullable`, which is no keyword of JSON Schema."""
    if schema.get("nullable") is not True:
        return schema
    return {"anyOf": [{key: value for key, value in schema.items() if key != "nullable"}, {"type": "null"}]}


def _json_rules(rule: str, function: Json) -> Iterator[str]:
    schema = {"type": "object"} | function.get("parameters", {})
    if "properties" in schema or not function.get("parameters"):
        schema.setdefault("additionalProperties", False)  # A function takes no arguments but those that it lists.
    start = _literal(f'{{"name": "{function["name"]}", "arguments": ')
    yield f'{rule}: {start} {_json(schema, is_strict=bool(function.get("strict")))} "}}"'


def _xml_rules(rule: str, function: Json) -> Iterator[str]:
    """The parameters come in the schema's order."""
    root = function.get("parameters", {})
    forms_of = parameter_forms(function)
    required = root.get("required", [])
    is_listed = all(isinstance(name, str) and name in forms_of for name in required)
    if not is_listed or root.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        raise ArgumentError("`tools` should list each parameter of {} in its properties.", function["name"])

    parts = [_literal(f"<function={function['name']}>\n")]
    for index, (name, forms) in enumerate(forms_of.items()):
        if not name or not forms or ">" in name or "\n" in name:
            raise ArgumentError("`tools` has a parameter that this model cannot write: {!r:.60}.", name)
        values = [f"{rule}_{index}_{choice}" for choice in range(len(forms))]
        for value, form in zip(values, forms, strict=True):
            yield _xml_value(value, form, function)
        start = _literal(f"<parameter={name}>\n")
        parts.append(f"({start} ({' | '.join(values)})){'' if name in required else '?'}")
    yield f'{rule}: {" ".join(parts)} "</function>"'


def _xml_value(rule: str, form: Json, function: Json) -> str:
    is_strict = bool(function.get("strict"))
    if form["type"] != "string":
        return f"{rule}: {_json(_standalone(form, function['parameters']), is_strict=is_strict)} {_END_OF_VALUE}"
    if "const" in form:
        return f"{rule}[lazy]: {_literal(form['const'])} {_END_OF_VALUE}"
    if is_strict and (keywords := [key for key in _UNCHECKED_IN_XML if key in form]):
        raise ArgumentError("`tools` cannot be strict about a string's {} in this model's calls.", keywords[0])
    shortest, longest = form.get("minLength", 0), form.get("maxLength")
    if type(shortest) is not int or type(longest) not in (int, type(None)):
        raise ArgumentError("`tools` should give minLength and maxLength as whole numbers.")
    length = f"{{{shortest},{'' if longest is None else longest}}}"
    return f"{rule}[lazy]: (/(?s:.{length})/ & ~{_HAS_XML_TAG}) {_END_OF_VALUE}"


def _standalone(form: Json, root: Json) -> Json:
    """A part of a schema, with a copy of the whole if it refers to that."""
    if '"$ref": "#' not in json.dumps(form):
        return form
    text = json.dumps(form | {"$defs": {"root": root}})
    return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
