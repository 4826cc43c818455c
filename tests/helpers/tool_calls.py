"""Chat templates for both formats of tool calls, tools to offer, and a model that writes what it is told to."""

from contextlib import contextmanager
from typing import Literal

from omni_pipelines import TextPipeline

TAGS = ["</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_CALLS = {
    "json": """{{ '{"name": "' ~ call.name ~ '", "arguments": ' ~ call.arguments | tojson ~ '}' }}""",
    "xml": (
        "<function={{ call.name }}>\n{% for key, value in call.arguments | items %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
    ),
}
_TURNS = (
    "{% if tools %}<|im_start|>system\nYou can use {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else '' + m.content }}"
    "{% for call in m.tool_calls | map(attribute='function') %}<tool_call>\nCALL\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}"
)
TEMPLATES = {name: _TURNS.replace("CALL", call) for name, call in _CALLS.items()}
CHAT = [{"role": "user", "content": "Pick up the cube."}]


def grip(hand: Literal["left", "right"], firmly: bool):
    """Closes a hand.

    Args:
        hand: Which one.
        firmly: Whether to squeeze.
    """
    raise AssertionError("No tool is ever run.")


def tool(name, properties, required=None, **others):
    parameters = {"type": "object", "properties": properties, "required": required or list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters | others}}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
MOVE = tool(
    "move",
    {"to": {"$ref": "#/$defs/Point"}, "speed": DIGIT, "label": {"type": "string", "maxLength": 5}},
    ["to", "label"],
    **{"$defs": {"Point": {"type": "array", "items": {"$ref": "#/$defs/Digit"}, "maxItems": 2}, "Digit": DIGIT}},
)
MOVED = {"name": "move", "arguments": {"to": [1, 2], "speed": 3, "label": " 12é"}}
GRIPPED = {"name": "grip", "arguments": {"hand": "left", "firmly": True}}
WRITTEN = {
    "json": [
        '<tool_call>\n{"name": "move", "arguments": {"to": [1, 2], "speed": 3, "label": " 12é"}}\n</tool_call>',
        '<tool_call>\n{"name": "grip", "arguments": {"hand": "left", "firmly": true}}\n</tool_call>',
    ],
    "xml": [
        "<tool_call>\n<function=move>\n<parameter=to>\n[1, 2]\n</parameter>\n<parameter=speed>\n3\n</parameter>\n"
        "<parameter=label>\n 12é\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=grip>\n<parameter=hand>\nleft\n</parameter>\n<parameter=firmly>\ntrue\n</parameter>\n"
        "</function>\n</tool_call>",
    ],
}


def load_caller(folder, template, *, tags=TAGS, special_tags=False):
    llm = TextPipeline.from_pretrained(folder, max_new_tokens=300)
    llm.tokenizer.add_tokens(tags, special_tokens=special_tags)
    llm.tokenizer.chat_template = template
    return llm


@contextmanager
def scripted(llm, script):
    """At each step the model prefers the next token of `script`, which is text or ids, and then its end token."""
    wanted = iter(llm.tokenizer.encode(script) if isinstance(script, str) else script)

    def steer(_module, _inputs, logits):
        logits[:, next(wanted, llm.tokenizer.eos_token_id)] = 100

    with llm.model.lm_head.register_forward_hook(steer):
        yield


def functions_of(calls):
    return [call["function"] for call in calls]
