"""Replies with tool calls, cut at every position."""

from unittest.mock import Mock

import pytest

from omni_pipelines.text.inputs import InputProcessor
from omni_pipelines.text.reply_plan import ReplyPlan
from omni_pipelines.text.settings import Settings
from tests.helpers.checkpoints import make_tokenizer
from tests.helpers.tool_calls import GRIPPED, MOVE, MOVED, TAGS, TEMPLATES, WRITTEN, functions_of, grip, tool


def reader_for(form, tools=(MOVE, grip), tags=(), response_template=None):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(tags), special_tokens=True)
    tokenizer.chat_template = TEMPLATES.get(form, tokenizer.chat_template)
    tokenizer.response_template = response_template
    plan = ReplyPlan(Settings.check({"tools": tools}), InputProcessor(tokenizer), {})
    return tokenizer, lambda starts_in_thought=False: plan.reader(starts_in_thought=starts_in_thought)


def plainly(parts):
    return parts.thought, parts.answer, functions_of(parts.tool_calls)


@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_a_reply_reads_the_same_wherever_its_stream_is_cut(form, opening):
    first, second = WRITTEN[form]
    text = f"{opening}Not {second} yet.\n</think>\n\nOn it.\n\n{first}\n{second}\n"
    expected = (f"Not {second} yet.", "On it.", [MOVED, GRIPPED])
    _, reader = reader_for(form)
    by_character = reader(not opening)
    for cut in range(len(text) + 1):
        in_two = reader(not opening)
        for one in (in_two, by_character):
            so_far = plainly(one.read(text[:cut], is_whole=False))
            assert all(whole[: len(part)] == part for whole, part in zip(expected, so_far, strict=True))
        assert plainly(in_two.read(text)) == expected
    assert plainly(by_character.read(text)) == expected


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_call_that_is_cut_off_anywhere_is_text(form):
    first, second = WRITTEN[form]
    _, reader = reader_for(form)
    for cut in range(len(second)):
        assert plainly(reader().read(f"{first}\n{second[:cut]}")) == ("", second[:cut].rstrip(), [MOVED])
        assert plainly(reader().read(f"So {second[:cut]}")) == ("", f"So {second[:cut]}", [])


@pytest.mark.parametrize(
    ("form", "body"),
    [
        ("json", ""),
        ("json", '{"name": "grip", "arguments": {"hand": }}'),
        ("json", '{"name": "unknown", "arguments": {}}'),
        ("json", '{"name": ["grip"], "arguments": {}}'),
        ("json", '{"name": "grip", "arguments": [1]}'),
        ("json", '{"name": "grip", "hand": "left"}'),
        ("json", '{"name": "grip", "arguments": {"hand": NaN}}'),
        ("json", '{"name": "grip", "arguments": {"hand": "\\ud800"}}'),
        ("json", '"name"'),
        pytest.param("json", "[" * 5000, id="deep"),
        ("xml", "<function=grip>\n<parameter=hand>\nleft\n</function>"),
        ("xml", "<function=grip><parameter=hand>left<parameter=firmly>true</parameter></function>"),
        ("xml", "<function=grip>\n<parameter=hand>\nleft\n</parameter>"),
        ("xml", "<function=grip>left</function>"),
        ("xml", "<function=grip></function><function=move></function>"),
        ("xml", '{"name": "grip", "arguments": {}}'),
    ],
)
def test_a_malformed_call_is_text_and_the_next_is_still_read(form, body):
    malformed = f"<tool_call>\n{body}\n</tool_call>"
    _, reader = reader_for(form)
    assert plainly(reader().read(f"{malformed}\n{WRITTEN[form][1]}")) == ("", malformed, [GRIPPED])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  007\n\ttrue\n", "  007\n\ttrue\n"),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, "-0.5", -0.5),
        ({"type": "boolean"}, "False", False),  # as Nemotron's template writes it
        ({"type": "string", "nullable": True}, "None", None),
        ({"oneOf": [{"type": "null"}, {"type": "integer"}]}, "4", 4),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"anyOf": [{"$ref": "#"}, {"$ref": "#/properties/x"}]}, '{"x": {}}', {"x": {}}),
        ({}, "[1]", [1]),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_xml_value_is_typed_by_its_schema(schema, text, value):
    _, reader = reader_for("xml", [tool("f", {"x": schema})])
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (function,) = functions_of(reader().read(call).tool_calls)
    assert repr(function["arguments"]) == repr({"x": value})


def test_a_tag_that_is_spelled_out_of_ordinary_tokens_makes_no_call():
    tokenizer, reader = reader_for("json", tags=TAGS)
    quoted, called = WRITTEN["json"]
    ids = [token for character in f"é {quoted}" for token in tokenizer.encode(character)] + tokenizer.encode(called)
    assert plainly(reader().read(tokenizer.decode(ids), ids)) == ("", f"é {quoted}", [GRIPPED])


def test_each_token_is_decoded_once_however_many_calls_there_are():
    tokenizer, reader = reader_for("json", tags=TAGS)
    text = "é".join([WRITTEN["json"][1]] * 30)
    ids, one = tokenizer.encode(text), reader()
    spy = one._tag_tokens._tokenizer = Mock(wraps=one.calls.tokenizer)
    assert functions_of(one.read(text, ids).tool_calls) == [GRIPPED] * 30
    assert sum(len(call.args[0]) for call in spy.decode.call_args_list) <= len(ids)


def test_a_tokenizers_own_response_template_reads_another_format():
    call = {"open_pattern": r"\[(?P<name>\w+)\]", "close": "[end]", "content": "kv-lines", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    _, reader = reader_for(None, response_template={"start_anchor": "assistant\n", "fields": fields})
    parts = reader().read("((Hm)) Yes. [grip]hand: left\nfirmly: true[end][grip]hand: le")
    assert plainly(parts) == ("Hm", "Yes. [grip]hand: le", [GRIPPED])


@pytest.mark.parametrize("closing", [{}, {"close": "<|im_end|>"}])
def test_a_call_may_open_with_a_special_token_and_close_with_the_end_token(closing):
    call = {"open_pattern": r"<\|call\|>", "content": "kv-lines", **closing}
    call["transform"] = {"function": {"name": "grip", "arguments": "{content}"}}
    template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call}}
    tokenizer, reader = reader_for(None, tags=["<|call|>"], response_template=template)
    ids = tokenizer.encode("<|call|>hand: left\nfirmly: true<|im_end|>")
    text = InputProcessor(tokenizer).raw.tokenizer.decode(ids[:-1])
    assert plainly(reader().read(text, ids)) == ("", "", [GRIPPED])
    assert plainly(reader().read(text, ids[:-1])) == ("", text, [])
