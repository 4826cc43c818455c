"""A call's prompts, settings and errors."""

import pytest
import torch
import transformers

from omni_pipelines import ArgumentError, TextPipeline
from omni_pipelines.apps.cli import main
from omni_pipelines.text.errors import ContextLengthError
from tests.helpers.llms import load_llm


@pytest.fixture
def folder(llm_folder):
    return llm_folder("qwen3")


def test_stop_strings_stop_tokens_and_cancelling(folder):
    llm = load_llm(folder)
    whole = llm("a cube", max_new_tokens=40)
    (text,), (ids,) = whole.texts, whole.token_ids
    stop = next(text[at : at + 9] for at in range(20, len(text)) if text[at : at + 9].isascii())
    stopped = llm("a cube", max_new_tokens=40, stop=["never said", stop])
    assert (stopped.texts, stopped.finish_reasons, whole.finish_reasons) == (
        [text[: text.index(stop)]],
        ["stop"],
        ["length"],
    )
    assert "".join(llm.stream("a cube", max_new_tokens=40, stop=stop)) == stopped.texts[0]
    assert llm("a cube", stop_token_ids=ids[5]).token_ids == [ids[: ids.index(ids[5]) + 1]]
    assert ids[0] not in llm("a cube", max_new_tokens=40, forbidden_token_ids=ids[0]).token_ids[0]
    stream = llm.stream("a cube", max_new_tokens=400, ignore_eos=True)
    next(stream)
    assert llm.kv_cache_stats.used_pages
    stream.close()
    assert not llm.kv_cache_stats.used_pages


def test_too_many_tokens_have_an_error_of_their_own(folder):
    llm = load_llm(folder, {"max_tokens": 64})
    for call in (lambda: llm([1] * 500), lambda: llm([1] * 60, max_new_tokens=9), lambda: llm.embed([1] * 513)):
        with pytest.raises(ContextLengthError):
            call()


@pytest.mark.parametrize(
    ("prompt", "settings", "name"),
    [
        ([1] * 500, {}, "max_new_tokens"),
        ([1] * 60, {"max_new_tokens": 9}, "max_new_tokens"),
        ("a", {"decoding_strategy": "multi_bd"}, "decoding_strategy"),
    ],
)
def test_an_app_can_name_the_argument_at_fault_in_its_own_way(folder, prompt, settings, name):
    with pytest.raises(ArgumentError) as caught:
        load_llm(folder, {"max_tokens": 64})(prompt, **settings)
    assert caught.value.argument == name
    assert "--flag" in caught.value.render({name: "--flag"})


def test_an_unfinished_message_of_the_assistant_is_continued(folder):
    llm = load_llm(folder)
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]
    stock = transformers.pipeline("text-generation", folder, dtype=torch.float32)
    (expected,) = stock(chat, max_new_tokens=5, do_sample=False, return_tensors=True)
    assert llm.encode(chat) + llm(chat, max_new_tokens=5).token_ids[0] == expected["generated_token_ids"]
    new_turn = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert llm.encode(chat, chat_template_kwargs={"continue_final_message": False}) == new_turn
    with pytest.raises(ValueError, match="cannot continue"):
        llm(chat, json_schema={})


def test_control_tokens_are_text_only_in_a_chat(folder):
    llm = load_llm(folder)
    end = llm.tokenizer.eos_token_id
    assert (
        llm.encode("a<|im_end|>").count(end) == llm.encode([{"role": "user", "content": "a<|im_end|>"}]).count(end) == 1
    )


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "one or more tokens"),
        ([], {}, "one or more tokens"),
        ([9999], {}, "from 0 to"),
        (None, {}, "should be text"),
        ("\ud800", {}, "surrogate"),
        ([{"content": "a"}], {}, "`role`"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "no vision tower"),
        ("a", {"max_new_tokens": 512}, "512 positions"),
        ("a", {"temprature": 1}, "`temprature` is not an argument"),
        ("a", {"top_p": 1.5}, "`top_p`"),
        ("a", {"stop": ""}, "`stop`"),
        (["a", "b"], {"seed": [1]}, "each of 2 prompts"),
        ("a", {"threshold": 0.5}, "does not apply"),
        ("a", {"decoding_strategy": "fast_dllm_v2"}, "not trained for"),
    ],
)
def test_bad_requests(folder, prompt, settings, message):
    with pytest.raises(ValueError, match=message):
        load_llm(folder)(prompt, **settings)


def test_chat_keeps_the_conversation(folder, monkeypatch, capsys):
    typed, llm = iter(["hello", "again"]), load_llm(folder)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: next(typed, None) or (_ for _ in ()).throw(EOFError))
    assert main(["chat", "-m", str(folder), "--max-new-tokens", "6"]) == 0
    chat = [{"role": "user", "content": "hello"}]
    first = llm(chat, max_new_tokens=6).texts[0]
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "again"}]
    assert capsys.readouterr().out == f"{first}\n{llm(chat, max_new_tokens=6).texts[0]}\n\n"


def test_defaults_for_the_seed_and_the_template_and_the_assistants_own_tags(folder):
    llm = load_llm(folder, seed=5, chat_template_kwargs={"mark": "!"}, max_new_tokens=1)
    llm.tokenizer.chat_template = "{% for m in messages %}{{ m.content.split('<think>')[-1] }}{{ mark }}{% endfor %}"
    chat = [{"role": "assistant", "content": "gone<think>b"}, {"role": "user", "content": "|<MASK>|<MASK>|a"}]
    assert llm.tokenizer.decode(llm.encode(chat), skip_special_tokens=True) == "b!|<MASK>|<MASK>|a!"
    assert llm(chat).seeds == [5]


def test_a_prompt_whose_own_seed_is_none_gets_the_calls(folder):
    output = load_llm(folder)(["a"] * 3, seed=7, each=[{"seed": None}, {"seed": 1}, {"seed": None}], max_new_tokens=1)
    assert output.seeds == [7, 1, 9]


def test_a_replaced_tokenizer_brings_its_end_token(folder):
    llm = load_llm(folder)
    (ids,) = llm("a cube", max_new_tokens=9).token_ids
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ids[3])
    llm.tokenizer = tokenizer
    assert llm("a cube", max_new_tokens=9).token_ids == [ids[: ids.index(ids[3]) + 1]]


def test_a_sentencepiece_tokenizer_keeps_the_space_before_the_first_word(folder):
    model = load_llm(folder).model
    pieces = ["<unk>", "<s>", "</s>", *(f"▁w{index}" for index in range(3, model.spec.vocab_size))]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    llm, prompt = TextPipeline(model, tokenizer, max_new_tokens=3, forbidden_token_ids=[0, 1, 2]), [5, 6]
    output = llm(prompt)
    assert tokenizer.decode(prompt) + output.texts[0] == tokenizer.decode(prompt + output.token_ids[0])
    assert "".join(llm.stream(prompt)) == output.texts[0]
    assert llm.token_bytes(5) == b" w5"


@pytest.mark.parametrize("device_map", ["auto", {"": "cpu"}])
def test_a_device_map_that_is_no_device_is_refused_by_name(folder, device_map):
    with pytest.raises(ArgumentError, match="`device_map` should be one device"):
        TextPipeline.from_pretrained(folder, device_map=device_map)
