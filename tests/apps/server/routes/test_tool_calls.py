"""Tool conversations, through OpenAI's client."""

import json

import jsonschema
import openai
import pytest
from transformers.utils import get_json_schema

from tests.helpers.serving import serving
from tests.helpers.tool_calls import CHAT, GRIPPED, MOVE, MOVED, TEMPLATES, WRITTEN, grip, load_caller, scripted

TOOLS = [MOVE, get_json_schema(grip)]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
RESULT_OF_B = {"role": "tool", "tool_call_id": "b", "content": ""}


@pytest.fixture(scope="module", params=TEMPLATES)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def llm(llm_folder, form):
    return load_caller(llm_folder("qwen3", max_position_embeddings=2048), TEMPLATES[form])


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as running:
        yield running


def complete(client, messages, *, stream, **fields):
    """A stream is put together by the client's own accumulator."""
    asked = {"model": "", "messages": messages, "tools": TOOLS, **fields}
    if not stream:
        return client.openai.chat.completions.create(**asked)
    with client.openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
        return events.until_done().current_completion_snapshot


def functions_of(message):
    calls = message.tool_calls or ()
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_two_rounds_with_a_random_model(client, llm, stream):
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none", "temperature": 1}
    messages, own = list(CHAT), list(CHAT)
    for seed in range(2):
        reply = complete(client, messages, stream=stream, seed=seed, **asked)
        assert reply.usage.prompt_tokens == len(llm.tokenizer.apply_chat_template(own, tools=TOOLS)["input_ids"])
        (choice,) = reply.choices
        (function,) = functions_of(choice.message)
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        jsonschema.validate(function["arguments"], SCHEMAS[function["name"]])

        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Done."}
        messages += [choice.message, result]
        own += [{"role": "assistant", "content": "", "tool_calls": [{"function": function}]}, result]
    with scripted(llm, "I have it."):
        (choice,) = complete(client, messages, stream=stream).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("I have it.", None, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_text_and_parallel_calls(client, llm, form, stream):
    with scripted(llm, "<think>Near.</think>\n\nOn it.\n\n" + "\n".join(WRITTEN[form])):
        (choice,) = complete(client, CHAT, stream=stream).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Near.", "On it.", "tool_calls")
    assert functions_of(message) == [MOVED, GRIPPED] and len({call.id for call in message.tool_calls}) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_runs_out_of_tokens_anywhere_is_text(client, llm, form, stream):
    ids = llm.tokenizer.encode(WRITTEN[form][1])
    for cut in range(1, len(ids)):
        with scripted(llm, ids):
            (choice,) = complete(client, CHAT, stream=stream, max_tokens=cut).choices
        text = llm.tokenizer.decode(ids[:cut])
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "length")


def test_each_choice_numbers_its_own_calls(client):
    named = {"type": "function", "function": {"name": "grip"}}
    reply = complete(client, CHAT, stream=True, n=2, tool_choice=named, reasoning_effort="none")
    assert [[call.index for call in choice.message.tool_calls] for choice in reply.choices] == [[0], [0]]


def asking(*calls):
    return {"role": "assistant", "tool_calls": [{"type": "function", **call} for call in calls]}


def test_results_reach_the_model_in_the_order_of_their_calls(client):
    calls = asking(*({"id": name, "function": {"name": name, "arguments": ""}} for name in SCHEMAS))
    results = [{"role": "tool", "tool_call_id": name, "content": f"The {name} is done."} for name in SCHEMAS]
    chats = [[*CHAT, calls, *results], [*CHAT, calls, *reversed(results)]]
    first, second = (complete(client, chat, stream=False, max_tokens=1) for chat in chats)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    ("later", "fields", "param"),
    [
        ([], {"tool_choice": {"type": "function", "function": {"name": "fly"}}}, "tool_choice"),
        ([], {"tools": [MOVE] * 129}, "tools"),
        ([asking({"id": "a", "function": {"name": "grip", "arguments": '{"hand'}})], {}, "arguments"),
        ([asking({"id": "a", "function": {"arguments": "{}"}})], {}, "tool_calls"),
        ([asking({"id": "a", "function": {"name": "grip"}}), RESULT_OF_B], {}, "tool_call_id"),
    ],
)
def test_a_bad_request_names_its_field(client, later, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, [*CHAT, *later], stream=False, **fields)
    assert refusal.value.param == param
