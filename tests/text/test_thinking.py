"""Templates that open a thought, with a model that is steered to write given tokens."""

import json

import pytest

from omni_pipelines import TextPipeline, Upsampler
from omni_pipelines.apps.cli import main
from omni_pipelines.text.replies import ReplyReader
from tests.helpers.checkpoints import CHAT_TEMPLATE

OPENS_ALWAYS = CHAT_TEMPLATE + "{{ '<think>\\n' }}"
OPENS_UNLESS_TOLD = CHAT_TEMPLATE + "{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}"
CHAT = [{"role": "user", "content": "What opens with\n<think>"}]
DIGIT = {"enum": [7]}


@pytest.fixture
def thinker(llm_folder):
    def load(template, wants, *, special_tags=False):
        """At each step the model prefers the next token of `wants`, and then its end token."""
        llm = TextPipeline.from_pretrained(llm_folder("qwen3"), max_new_tokens=30)
        llm.tokenizer.add_tokens(["</think>"], special_tokens=special_tags)
        llm.tokenizer.chat_template = template
        wanted = iter(llm.tokenizer.encode(wants))

        def steer(_module, _inputs, logits):
            logits[:, next(wanted, llm.tokenizer.eos_token_id)] = 100

        llm.model.lm_head.register_forward_hook(steer)
        return llm

    return load


@pytest.mark.parametrize(
    ("template", "ending"), [(OPENS_ALWAYS, "<think>\n\n</think>\n\n"), (OPENS_UNLESS_TOLD, "<think></think>")]
)
def test_a_schema_turns_thinking_off(thinker, template, ending):
    llm = thinker(template, "Hm")
    ids, output = llm.encode(CHAT, json_schema=DIGIT), llm(CHAT, json_schema=DIGIT)
    assert llm.tokenizer.decode(ids).endswith(f"assistant\n{ending}")
    assert (output.texts, output.answers, output.prompt_tokens) == (["7"], ["7"], [len(ids)])


@pytest.mark.parametrize(("template", "opening"), [(OPENS_ALWAYS, ""), (CHAT_TEMPLATE, "<think>")])
def test_with_thinking_on_the_schema_starts_after_the_thought(thinker, template, opening):
    llm = thinker(template, f"{opening}3 + 4</think>eight")
    output = llm(CHAT, json_schema=DIGIT, chat_template_kwargs={"enable_thinking": True})
    assert (output.thoughts, output.answers, output.finish_reasons) == (["3 + 4"], ["7"], ["stop"])


def test_a_text_that_ends_in_a_thought_cannot_stop_before_its_json(thinker):
    llm = thinker(CHAT_TEMPLATE, "so<|im_end|></think>")
    output = llm("Assistant: <think>\n", json_schema=DIGIT)
    assert output.thoughts[0].startswith("so") and output.answers == ["7"]


@pytest.mark.parametrize("special_tags", [False, True])
def test_the_thought_and_the_answer_come_apart(thinker, special_tags):
    llm, updates = thinker(OPENS_ALWAYS, "a < b\n</think>\n\nYes.", special_tags=special_tags), []
    output = llm(CHAT, on_update=updates.append)
    assert (output.texts, output.thoughts, output.answers) == (["a < b\n</think>\n\nYes."], ["a < b"], ["Yes."])
    assert ["".join(update.thought for update in updates), "".join(x.answer for x in updates)] == ["a < b", "Yes."]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_command_dims_a_thought_only_on_a_terminal(thinker, monkeypatch, capsys, is_terminal):
    llm = thinker(OPENS_ALWAYS, "a < b\n</think>\n\nYes.")
    monkeypatch.setattr(TextPipeline, "from_pretrained", lambda *_, **__: llm)
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    assert main(["chat", "Is it?"]) == 0
    shown = capsys.readouterr().out.replace("\x1b[22m\x1b[2m", "")
    assert shown == ("\x1b[2ma < b\x1b[22m\n\nYes.\n" if is_terminal else "a < b\n</think>\n\nYes.\n")


def test_a_tag_that_the_user_typed_opens_no_thought(thinker):
    assert thinker(CHAT_TEMPLATE, "A tag.")(CHAT).answers == ["A tag."]


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ("\n<think> a <b\n</think> c </think>", "a <b", "c </think>"),
        ("<thin ice", "", "<thin ice"),
        ("<think>cut </thi", "cut </thi", ""),
        (" plain <think> tag ", "", " plain <think> tag "),
        ("<think></think><think>a", "", "<think>a"),
    ],
)
def test_streamed_parts_only_grow(text, thought, answer):
    reader = ReplyReader()
    for end in range(len(text) + 1):
        part = reader.read(text[:end], is_whole=False)
        assert thought.startswith(part.thought) and answer.startswith(part.answer)
    assert reader.read(text) == ReplyReader().read(text) == (thought, answer, ())


@pytest.mark.parametrize("template", [OPENS_ALWAYS, OPENS_UNLESS_TOLD])
def test_the_upsampler_turns_thinking_off(thinker, template):
    caption = json.dumps({"subjects": ["a"]})
    assert Upsampler(thinker(template, caption), "{prompt}")(["a"], seeds=[0]) == [caption]


@pytest.mark.parametrize(("wants", "message"), [("Let me see. " * 30, "cut off"), ("Let me see.", "no caption")])
def test_an_unfinished_thought_is_no_caption(thinker, wants, message):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    with pytest.raises(ValueError, match=message):
        Upsampler(thinker(OPENS_ALWAYS, wants), "{prompt}", plain_text=True, **thinks)(["a"], seeds=[0])
