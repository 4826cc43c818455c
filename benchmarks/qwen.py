"""The rows for Qwen's experts, images and hybrid layers, on random checkpoints that transformers writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from benchmarks.captions import caption_of_length
from benchmarks.comparison import compare
from benchmarks.models import TOKENIZER
from benchmarks.text import GREEDY, many_requests, our_tokens, padded_tokens
from omni_pipelines import TextPipeline
from omni_pipelines.apps.comparison import Comparison, timed

_DECODER: dict[str, Any] = {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3072}
_DECODER |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 49_160}
_MARKS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_MARKS |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}


def experts(repeats: int) -> bool:
    """Qwen3-30B-A3B's 8 of 128 experts, at half its widths."""
    torch.manual_seed(0)
    sparse = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 384, "norm_topk_prob": True}
    theirs = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**_DECODER, **sparse)).eval()
    rng = Random(0)
    prompts = [rng.choices(range(100, 49_000), k=rng.randint(20, 500)) for _ in range(16)]
    with TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        here = partial(our_tokens, TextPipeline.from_pretrained(folder), prompts)
        there = partial(padded_tokens, theirs, prompts)
        here([2] * 16), there([2] * 16)
        answers: list[Tensor] = []

        def kept(side: Any) -> Tensor:
            answers.append(side([64] * 16))
            return answers[-1]

        result = compare(partial(kept, here), partial(kept, there), repeats)
    # Among 20,000 routings, rounding can decide a tie between two experts the other way. That answer then differs.
    equal = int((answers[0] == answers[1]).view(16, 64).all(1).sum())
    print(f"{replace(result, peer='padded generate')}; {equal} of 16 answers are equal")
    return equal >= 14


def write_vision_model(folder: str | Path) -> None:
    """A Qwen3-VL with a tower of Nano's width and four of its blocks."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(_MARKS.values()), special_tokens=True)
    marks = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(text) for name, text in _MARKS.items()}
    tower = {"depth": 4, "deepstack_visual_indexes": [0, 1, 2], "out_hidden_size": _DECODER["hidden_size"]}
    config = transformers.Qwen3VLConfig(text_config=_DECODER, vision_config=tower, **marks)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_tool_caller(folder: str | Path) -> None:
    """A Qwen3.5 so narrow that the work around its forward passes shows, with a template that writes calls."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 192, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_DECODER | sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def image_chat(repeats: int) -> bool:
    """The first token of a question on an 832×480 image."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 832, 3), np.uint8))

    with TemporaryDirectory() as folder:
        write_vision_model(folder)
        llm = TextPipeline.from_pretrained(folder)

        def ask(question: str) -> Tensor:
            content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
            return torch.tensor(llm([{"role": "user", "content": content}], max_new_tokens=1, **GREEDY).token_ids)

        second = partial(ask, "Which colours does it have, and where in the frame are they?")
        return _warm_against_cold(llm, partial(ask, "Describe the image."), second, repeats)


def _warm_against_cold(
    llm: TextPipeline, first: Callable[[], Tensor], second: Callable[[], Tensor], repeats: int
) -> bool:
    """Times `second` after `first`, and with an empty cache."""
    warm, cold, same = [], [], True
    for _ in range(1 + repeats):
        llm.clear_cache()
        expected, cold_seconds = timed(second)
        llm.clear_cache()
        first()
        actual, warm_seconds = timed(second)
        warm.append(warm_seconds)
        cold.append(cold_seconds)
        same &= torch.equal(actual, expected)
    print(Comparison(warm[1:], cold[1:], float(not same), peer="cold"))
    return same


@contextmanager
def _hybrid_pair() -> Iterator[tuple[TextPipeline, Any]]:
    """A Qwen3.5 with the 9B's head sizes and a quarter of its widths, heads and layers."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    theirs = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_DECODER | sizes)).eval()
    with TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        yield TextPipeline.from_pretrained(folder), theirs


def hybrid_many(repeats: int) -> bool:
    prompts, counts = many_requests()
    with _hybrid_pair() as (llm, theirs):
        here, there = partial(our_tokens, llm), partial(padded_tokens, theirs)
        here(prompts[:2], [2, 2]), there(prompts[:2], [2, 2])
        result = compare(partial(here, prompts, counts), partial(there, prompts, counts), repeats)
    print(replace(result, peer="padded generate"))
    return result.error == 0


def hybrid_chat(repeats: int) -> bool:
    """The first token of a second turn. The first turn has 2,000 tokens, and its answer is not what the model wrote."""
    with _hybrid_pair() as (llm, _):

        def ask(chat: list[dict[str, str]]) -> Tensor:
            return torch.tensor(llm(chat, max_new_tokens=1, **GREEDY).token_ids)

        first = [{"role": "user", "content": caption_of_length(llm.tokenizer, 2000)}]
        answer = {"role": "assistant", "content": "It describes a scene in great detail, one object after another."}
        second = [*first, answer, {"role": "user", "content": "Which colours does it have, and where are they?"}]
        return _warm_against_cold(llm, partial(ask, first), partial(ask, second), repeats)


ROWS = {"experts": experts, "picture-chat": image_chat, "hybrid-many": hybrid_many, "hybrid-chat": hybrid_chat}
