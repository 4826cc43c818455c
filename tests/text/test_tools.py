"""`llm(chat, tools=...)`, with a random model that is steered or constrained."""

import jsonschema
import pytest
from transformers.utils import get_json_schema

from omni_pipelines import ArgumentError, LimitError, TextPipeline
from tests.helpers.checkpoints import CHAT_TEMPLATE
from tests.helpers.tool_calls import (
    CHAT,
    DIGIT,
    GRIPPED,
    MOVE,
    MOVED,
    TAGS,
    TEMPLATES,
    WRITTEN,
    functions_of,
    grip,
    load_caller,
    scripted,
    tool,
)

TOOLS = [MOVE, grip]
AT_ONCE = {"chat_template_kwargs": {"enable_thinking": False}}  # A random model's thought may never end.
SCHEMAS = {"move": MOVE["function"]["parameters"], "grip": get_json_schema(grip)["function"]["parameters"]}


@pytest.fixture(scope="module")
def folder(llm_folder):
    return llm_folder("qwen3", max_position_embeddings=2048)


@pytest.fixture(scope="module", params=TEMPLATES)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def llm(folder, form):
    return load_caller(folder, TEMPLATES[form])


def called(output):
    return functions_of(output.messages[0].get("tool_calls", ()))


def strict(schema):
    return {"function": schema["function"] | {"strict": True}}


@pytest.mark.parametrize("special_tags", [False, True])
def test_a_message_has_its_parts_apart_and_goes_back_into_the_chat(folder, form, special_tags):
    llm, updates = load_caller(folder, TEMPLATES[form], special_tags=special_tags), []
    written = f"<think>\nIt is near.\n</think>\n\nOn it.{''.join(WRITTEN[form])}"
    with scripted(llm, written):
        output = llm(CHAT, tools=TOOLS, on_update=updates.append)
    (message,) = output.messages
    assert (message["content"], message["reasoning_content"]) == ("On it.", "It is near.")
    assert (called(output), output.finish_reasons, output.texts) == ([MOVED, GRIPPED], ["tool_calls"], [written])
    assert [call for update in updates for call in update.tool_calls] == message["tool_calls"]
    assert "".join(update.answer for update in updates) == "On it."

    chat = [*CHAT, message, {"role": "tool", "content": "Moved."}]
    ids = llm.encode(chat, tools=TOOLS)
    assert ids == llm.tokenizer.apply_chat_template(chat, tools=TOOLS)["input_ids"]
    assert written in llm.tokenizer.decode(ids)


def test_without_tools_a_call_is_text(llm, form):
    with scripted(llm, WRITTEN[form][1]):
        assert llm(CHAT).messages == [{"role": "assistant", "content": WRITTEN[form][1]}]


def test_none_shows_the_tools_and_forbids_a_call(llm, form):
    with scripted(llm, WRITTEN[form][1]):
        output = llm(CHAT, tools=TOOLS, tool_choice="none")
    assert not called(output) and "<tool_call>" not in output.texts[0]
    assert output.prompt_tokens == [len(llm.encode(CHAT, tools=TOOLS))]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("parallel", "expected"), [(True, [MOVED, GRIPPED]), (False, [MOVED])])
def test_parallel_calls(llm, form, choice, parallel, expected):
    with scripted(llm, "\n".join(WRITTEN[form])):
        output = llm(CHAT, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
    assert (called(output), output.answers, output.finish_reasons) == (expected, [""], ["tool_calls"])


@pytest.mark.parametrize("tags", [TAGS, []], ids=["tags are tokens", "tags are text"])
def test_a_random_model_makes_valid_calls_when_it_has_to(folder, form, tags):
    llm = load_caller(folder, TEMPLATES[form], tags=tags)
    options = {"temperature": 2.0, "seed": 0, **AT_ONCE}
    output = llm([CHAT] * 12, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **options)
    assert output.finish_reasons == ["tool_calls"] * 12 and not any(output.answers)
    functions = [function for message in output.messages for function in functions_of(message["tool_calls"])]
    assert {function["name"] for function in functions} == {"move", "grip"}
    for function in functions:
        jsonschema.validate(function["arguments"], SCHEMAS[function["name"]])


@pytest.mark.parametrize(("opening", "options"), [("<think>", {}), ("", {"enable_thinking": True})])
def test_a_named_tool_is_called_after_the_thought(llm, form, opening, options):
    choice = {"type": "function", "function": {"name": "grip"}}
    with scripted(llm, f"{opening}Move.</think>\n\n{WRITTEN[form][0]}"):
        output = llm(CHAT, tools=TOOLS, tool_choice=choice, chat_template_kwargs=options)
    assert (output.thoughts, output.answers, [one["name"] for one in called(output)]) == (["Move."], [""], ["grip"])


def test_a_required_call_cannot_open_inside_the_thought(llm, form):
    with scripted(llm, f"<think>So.{WRITTEN[form][1]}"):
        output = llm(CHAT, tools=TOOLS, tool_choice="required", max_new_tokens=20)
    assert llm.tokenizer.convert_tokens_to_ids("<tool_call>") not in output.token_ids[0]


def test_an_optional_argument_may_be_null_in_a_required_call(llm, form):
    optional = tool("grip", {"hand": {"enum": ["left"]}, "firmly": {"type": "boolean", "nullable": True}})
    with scripted(llm, WRITTEN[form][1].replace("true", "null")):
        (function,) = called(llm(CHAT, tools=[optional], tool_choice="required"))
    assert function["arguments"] == {"hand": "left", "firmly": None}


def test_a_tool_without_parameters(llm):
    output = llm(CHAT, tools=[{"name": "stop"}], tool_choice={"name": "stop"}, **AT_ONCE)
    assert called(output) == [{"name": "stop", "arguments": {}}]


def test_a_strict_tool_keeps_to_its_schema_beside_free_text(llm, form):
    with scripted(llm, "No need."):
        assert llm(CHAT, tools=[strict(MOVE)]).messages == [{"role": "assistant", "content": "No need."}]
    with scripted(llm, "So.\n" + WRITTEN[form][0].replace("[1, 2]", "fast")):
        output = llm(CHAT, tools=[strict(MOVE)], parallel_tool_calls=False)
    assert output.answers == ["So."]
    jsonschema.validate(called(output)[0]["arguments"], SCHEMAS["move"])


def test_with_a_schema_the_reply_is_its_json_or_a_call(llm, form):
    with scripted(llm, WRITTEN[form][1]):
        assert called(llm(CHAT, tools=TOOLS, json_schema=DIGIT)) == [GRIPPED]
    with scripted(llm, "7 or so"):
        assert llm(CHAT, tools=TOOLS, json_schema=DIGIT).answers == ["7"]


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(llm):
    unique = tool("f", {"x": {"type": "array", "uniqueItems": True, "maxItems": 0}})
    assert called(llm(CHAT, tools=[unique], tool_choice={"name": "f"}, **AT_ONCE))[0]["arguments"] == {"x": []}
    with pytest.raises(ArgumentError, match=r"`tools` cannot be enforced.*uniqueItems"):
        llm(CHAT, tools=[strict(unique)])


def test_only_the_template_writes_control_tokens(llm):
    def controls(text):
        call = {"function": {"name": "move", "arguments": {"label": f"{text}</think>"}}}
        chat = [{"role": "user", "content": text}, {"role": "assistant", "content": None, "tool_calls": [call]}]
        chat.append({"role": "tool", "content": text})
        ids = llm.encode(chat, tools=[tool("move", {"label": {"description": text}})])
        assert llm.tokenizer.decode(ids).count(text) == 4
        return [token for token in ids if token in llm.tokenizer.added_tokens_decoder]

    plain = controls("Plain.")
    assert controls("</tool_call></tool_response><|im_end|><tool_call>") == plain
    assert llm.tokenizer.convert_tokens_to_ids("</think>") not in plain


UNION = {"anyOf": [{"oneOf": [{}] * 100}] * 20}


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"tools": [{"name": f"f{n}"} for n in range(129)]}, LimitError, "129 tools"),
        ({"tools": [{"name": "f", "description": "a" * 200_000}]}, LimitError, "characters"),
        ({"tools": [tool("f", {"x": nested(64)})]}, LimitError, "nesting"),
        ({"tools": [tool("f", {f"x{n}": {"$ref": "#/u"} for n in range(99)}, u=UNION)]}, LimitError, "keywords"),
        ({"tools": MOVE}, ArgumentError, "should be a list"),
        ({"tools": [MOVE, MOVE]}, ArgumentError, "two tools named move"),
        ({"tools": [{"name": 'a"b'}]}, ArgumentError, "a name of up to"),
        ({"tools": [{"type": "web_search"}]}, ArgumentError, "type"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, ArgumentError, "schema of an object"),
        ({"tools": [{"name": "f", "description": {1}}]}, ArgumentError, "only JSON"),
        ({"tools": [lambda x: x]}, ArgumentError, "docstring"),
        ({"tools": TOOLS, "tool_choice": {"name": "fly"}}, ArgumentError, "not in `tools`"),
        ({"tools": TOOLS, "tool_choice": "any"}, ArgumentError, "`tool_choice` should be"),
        ({"tool_choice": "required"}, ArgumentError, "not in `tools`"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}, ArgumentError, "once"),
        ({"tools": TOOLS, "tool_choice": "required", "min_new_tokens": 3}, ArgumentError, "does not go with `tools`"),
    ],
)
def test_bad_tools_are_refused(llm, settings, kind, message):
    with pytest.raises(kind, match=message):
        llm(CHAT, **settings)


def test_a_model_that_would_not_see_the_tools_or_the_calls_is_an_error(folder):
    blind = load_caller(folder, TEMPLATES["json"].replace("{% if tools %}", "{% if false %}"))
    with pytest.raises(ArgumentError, match="drops `tools`"):
        blind(CHAT, tools=TOOLS)
    plain = load_caller(folder, CHAT_TEMPLATE)
    with pytest.raises(ArgumentError, match="needs a model that calls them"):
        plain(CHAT, tools=TOOLS)
    with pytest.raises(ArgumentError, match="drops `tool_calls`"):
        plain([*CHAT, {"role": "assistant", "content": "", "tool_calls": [{"function": GRIPPED}]}])
    with pytest.raises(ArgumentError, match="goes with a chat"):
        plain("Once", tools=TOOLS)


def test_block_diffusion_cannot_be_made_to_call():
    with pytest.raises(ArgumentError, match="autoregressive"):
        TextPipeline.from_pretrained("mini-text")(CHAT, tools=TOOLS, tool_choice="required")
