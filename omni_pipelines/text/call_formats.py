"""How models write tool calls, as fields of transformers' response templates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from transformers.utils.chat_parsing import parse_response

from omni_pipelines.spec.limits import require_shallow
from omni_pipelines.text.tools import Json

CallFormat = Literal["json", "xml"]
OPEN, CLOSE = "<tool_call>", "</tool_call>"
TAGS = {"open": OPEN, "close": CLOSE}

# transformers skips what is no whole parameter, which would leave half a call. So the opening looks ahead to the end.
_WHOLE_PARAMETERS = r"(?:\s*<parameter=[^>\n]+>(?:(?!</parameter>|<parameter=).)*+</parameter>)*+"
_XML_ENDING = rf"\s*</function>\s*{CLOSE}"
FIELDS: dict[CallFormat, Json] = {
    # Qwen2.5, Qwen3 and Cosmos3 Nano: <tool_call>{"name": "move", "arguments": {"x": 1}}</tool_call>
    "json": TAGS | {"content": "json", "transform": {"function": "{content}"}},
    # Qwen3.5 and Cosmos3 Edge: <tool_call><function=move><parameter=x>1</parameter></function></tool_call>
    "xml": {
        "open_pattern": rf"\A{OPEN}\s*<function=(?P<name>[^>\n]+)>(?={_WHOLE_PARAMETERS}{_XML_ENDING})",
        "close": CLOSE,
        "content": "xml-inline",
        # Only the line breaks beside the tags go, so that code keeps its indentation.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
}

# A chat template shows its format in how it writes this chat.
_SAMPLE_CALL = {"name": "sample", "arguments": {"key": "value"}}
_SAMPLE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "sample", "description": "A sample.", "parameters": _SAMPLE_PARAMETERS},
}
SAMPLE_CHAT: list[Json] = [
    {"role": "user", "content": "Call it."},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _SAMPLE_CALL}]},
]


def format_of(rendered_sample: str) -> CallFormat | None:
    call = OPEN + rendered_sample.rpartition(OPEN)[2]
    return next((name for name, field in FIELDS.items() if parse_calls(call, field) == [_SAMPLE_CALL]), None)


def template_of(fields: Mapping[str, Json]) -> Json:
    """A response template for a reply alone, without its prompt."""
    return {"start_anchor_pattern": r"\A", "fields": dict(fields)}


def parse_calls(text: str, field: Json, tools: Sequence[Json] = ()) -> list[Json]:
    """The name and the arguments of each call between one pair of tags, or nothing if any of them is malformed."""
    try:
        parsed = parse_response(text, template_of({"calls": field | {"repeats": True}}), prefix="", tools=list(tools))
        (found,) = parsed["calls"]
        calls = found if isinstance(found, list) else [found]
        return [_checked_call(call["function"]) for call in calls]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []


def _checked_call(function: Any) -> Json:
    name = function["name"]
    arguments = function["arguments"] if len(function) > 1 else {}  # A call may be a name alone.
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("A call has a name and an object of arguments.")
    require_shallow(arguments)
    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # Python reads NaN and half characters too.
    return {"name": name, "arguments": arguments}
