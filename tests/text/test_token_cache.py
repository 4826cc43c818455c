"""The tokenization cache gives exactly the tokenizer's ids."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from omni_pipelines import Cosmos3ImagePipeline, InputProcessor, TextPipeline, TokenizationCacheConfig
from tests.helpers.checkpoints import make_tokenizer
from tests.helpers.llms import SMOLLM

EVERY_CUT = TokenizationCacheConfig(piece_characters=1, max_entries=500)
TRICKY = [
    "hel",
    "lo",
    "a ",
    " b",
    "we'",
    "ll",
    "==",
    "\n",
    "\r",
    "\n  ",
    "\t",
    "cafe",
    "\u0301",
    "\u1100",
    "\u1161",
    "12",
    "345",
]
TRICKY += [
    "<|endof",
    "text|>",
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_",
    "</s>",
    "[SEP]",
    "<mask>",
    "👩‍",
    "🚀",
    " ",
    "The cat sat",
]
TEXTS = st.lists(st.sampled_from(TRICKY) | st.text(max_size=5), max_size=25).map("".join)


@cache
def processor(name):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM if name == "qwen's rule" else name)
    if name == "qwen's rule":
        backend = tokenizer.backend_tokenizer
        steps = [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(steps)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    return InputProcessor(tokenizer, EVERY_CUT)


CUTS = {  # before added tokens, and between words
    SMOLLM: (True, True),
    "qwen's rule": (True, True),
    "openai-community/gpt2": (None, True),
    "google-t5/t5-small": (None, False),
    "google-bert/bert-base-uncased": (True, False),
    "FacebookAI/roberta-base": (None, None),
}


@pytest.mark.parametrize("name", CUTS)
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(start=TEXTS, more=TEXTS)
@example(start="some words Hi\n" + " " * 4200, more="\n")
def test_cached_equals_plain(name, start, more):
    inputs = processor(name)
    for text in (start, start + more, more + start):
        for special in (False, True):
            assert inputs.encode(text, add_special_tokens=special) == inputs.tokenizer.encode(
                text, add_special_tokens=special
            )


@pytest.mark.parametrize("name", CUTS)
def test_the_cuts_that_are_proved(name):
    splitter = processor(name).raw
    assert all(
        wanted in (None, bool(found))
        for wanted, found in zip(CUTS[name], (splitter.added, splitter.at_words), strict=True)
    )


def test_a_longer_chat_tokenizes_only_its_new_turn():
    plain, cached = (InputProcessor(make_tokenizer(), switch) for switch in (False, True))
    chat = [{"role": "user", "content": " ".join(f"word {n} <|im_end|>" for n in range(900))}]
    cached.encode_chat(chat)
    before = cached.stats
    chat.append({"role": "assistant", "content": "an answer"})
    (ids := cached.encode_chat(chat)).append(-1)  # the caller's own copy
    assert ids[:-1] == cached.encode_chat(chat) == plain.encode_chat(chat)
    assert before.misses > 10 and cached.stats.misses == before.misses + 1 and plain.stats is None


def test_special_tokens_and_truncation_bypass_it():
    tokenizer = make_tokenizer()
    start = ("<|im_start|>", tokenizer.convert_tokens_to_ids("<|im_start|>"))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    inputs, text = InputProcessor(tokenizer, EVERY_CUT), "a red cube on a table"
    for special in (False, True, False, True):
        assert inputs.encode(text, add_special_tokens=special) == tokenizer.encode(text, add_special_tokens=special)
    assert inputs.encode(text, max_length=3) == tokenizer.encode(text, max_length=3, truncation=True)
    assert inputs.stats.bypassed == 3 and inputs.stats.hits


def test_a_token_that_strips_spaces_makes_it_tokenize_in_full():
    tokenizer = make_tokenizer()
    inputs = InputProcessor(tokenizer, EVERY_CUT)
    inputs.encode("a <x> b")
    tokenizer.add_tokens([AddedToken("<x>", lstrip=True, rstrip=True)])
    inputs = inputs.current(tokenizer)
    assert inputs.encode("a <x> b") == tokenizer.encode("a <x> b") and inputs.stats.bypassed == 1


def test_it_is_bounded_under_threads():
    tokenizer = make_tokenizer()
    inputs = InputProcessor(tokenizer, TokenizationCacheConfig(max_entries=30, max_characters=400, piece_characters=8))
    texts = [" ".join(f"{n % 50} cubes and {k} cones" for k in range(9)) for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(inputs.encode, texts)) == list(map(tokenizer.encode, texts))
    assert (
        0 < inputs.stats.entries <= 30
        and inputs.stats.characters == sum(len(key[1]) for key in inputs.cache._ids) <= 400
    )


def test_only_equal_salts_share_pieces(llm_folder):
    llm = TextPipeline.from_pretrained(llm_folder("qwen3"), enable_tokenization_cache=True, max_new_tokens=1)
    hits = []
    for salt in ("ann", "bob", None, "ann"):
        llm("a secret", cache_salt=salt)
        hits.append(llm.tokenization_stats.hits)
    assert hits == [0, 0, 0, 1]


def test_a_subclass_has_to_opt_in():
    with pytest.warns(UserWarning, match="does not support"):
        assert type("Own", (InputProcessor,), {})(make_tokenizer(), True).stats is None
    assert type("Own", (InputProcessor,), {"supports_tokenization_cache": True})(make_tokenizer(), True).stats


def test_the_switch_on_a_cosmos3_pipeline(ours, folder_of):
    pipe = Cosmos3ImagePipeline.from_pretrained(folder_of("nano"), enable_tokenization_cache=True)
    small = {"prompt": "a cube " * 300, "width": 32, "height": 32, "num_inference_steps": 1, "seed": 0}
    assert pipe(**small).images == pipe(**small).images == ours("nano")(**small).images
    assert pipe.tokenization_stats.hits >= pipe.tokenization_stats.misses > 2
