"""The `text` and `dllm` rows. Each returns whether both sides gave the same tokens."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import llama_cpp
from benchmarks.captions import caption_of_length
from benchmarks.comparison import compare
from benchmarks.models import TOKENIZER as SMOLLM
from mini.evaluate_text import held_out_prompts
from omni_pipelines import TextPipeline
from omni_pipelines.apps.comparison import Comparison, timed

GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


@cache
def _pair() -> tuple[TextPipeline, Any]:
    theirs = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    theirs.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # and no token ends it
    theirs.config.eos_token_id = None
    return TextPipeline.from_pretrained(SMOLLM, dtype=torch.float32, enable_tokenization_cache=True), theirs


def _ids(length: int, start: int = 0) -> list[int]:
    llm = _pair()[0]
    return llm.encode(caption_of_length(llm.tokenizer, start + length + 50))[start : start + length]


def _flat(rows: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([token for row in rows for token in row])


def our_tokens(llm: TextPipeline, prompts: list[list[int]], counts: list[int], *, cold: bool = True) -> Tensor:
    if cold:
        llm.clear_cache()
    return _flat(llm(prompts, each=[{"max_new_tokens": count} for count in counts], **GREEDY).token_ids)


def padded_tokens(model: Any, prompts: list[list[int]], counts: list[int]) -> Tensor:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= width - torch.tensor(list(map(len, prompts)))[:, None]
    rows = model.generate(ids, attention_mask=mask.long(), max_new_tokens=max(counts), pad_token_id=0)
    return _flat([row[:count] for row, count in zip(rows[:, width:].tolist(), counts, strict=True)])


def _ours(prompts: list[list[int]], counts: list[int], *, cold: bool = True) -> Tensor:
    return our_tokens(_pair()[0], prompts, counts, cold=cold)


def _padded(prompts: list[list[int]], counts: list[int]) -> Tensor:
    return padded_tokens(_pair()[1], prompts, counts)


def _continuous(prompts: list[list[int]], counts: list[int]) -> Tensor:
    """The manager behind `generate_batch`, which unlike that function lets each request have its own length."""
    model, settings = _pair()[1], GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(num_blocks=512, page_size=32, max_batch_tokens=512)
    with model.continuous_batching_context_manager(
        generation_config=settings, continuous_batching_config=sizes
    ) as manager:
        names = [
            manager.add_request(prompt, max_new_tokens=count) for prompt, count in zip(prompts, counts, strict=True)
        ]
        results = {(result := manager.get_result(timeout=3600)).request_id: result.generated_tokens for _ in names}
    return _flat([results[name] for name in names])


def _report(result: Comparison, peer: str, more: str = "") -> bool:
    print(f"{replace(result, peer=peer)}{more}")
    return result.error == 0


def one(repeats: int) -> bool:
    prompts, llm = [_ids(32)], _pair()[0]
    here, there = partial(our_tokens, llm, prompts, [128]), partial(_padded, prompts, [128])
    here(), _padded(prompts, [4])
    agrees = _report(compare(here, there, repeats), "generate")
    _against_llama_cpp(llm, repeats)
    return agrees


def one_in_bfloat16(repeats: int) -> bool:
    """Rounding soon leads to other tokens, so the check is of the first token's likeliest 20 against float32."""
    llm = TextPipeline.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    ours, exact = (one(_ids(32), max_new_tokens=1, logprobs=20, **GREEDY).logprobs for one in (llm, _pair()[0]))
    assert ours and exact and ours[0] and exact[0]
    our_tokens(llm, [_ids(32)], [128])
    _against_llama_cpp(llm, repeats)
    return len(ours[0][0].top.keys() & exact[0][0].top.keys()) >= 17


def _against_llama_cpp(llm: TextPipeline, repeats: int) -> None:
    """In turns with llama.cpp in float32."""
    here = partial(our_tokens, llm, [_ids(32)], [128])
    if not llama_cpp.is_installed():
        print(f"  ours {timed(here)[1]:.3g} s; llama-bench is not on the PATH")
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        llama_cpp.write_gguf(_pair()[0].model, path)
        pairs = [(timed(here)[1], llama_cpp.seconds_for(path, 32, 128)) for _ in range(repeats)]
    ours, theirs = map(list, zip(*pairs, strict=True))
    times = str(Comparison(ours, theirs, math.nan, "llama.cpp")).partition(", relative error")[0]
    print(f"  {times}")


def many_requests() -> tuple[list[list[int]], list[int]]:
    """The prompts, and how many tokens each one asks for."""
    rng = Random(0)
    prompts = [_ids(rng.randint(20, 500), start=37 * n) for n in range(32)]
    return prompts, [rng.randint(16, 128) for _ in prompts]


def many(repeats: int) -> bool:
    prompts, counts = many_requests()
    agree = True
    for name, peer in (("padded generate", _padded), ("generate_batch", _continuous)):
        _ours(prompts[:2], [2, 2]), peer(prompts[:2], [2, 2])
        agree &= _report(compare(partial(_ours, prompts, counts), partial(peer, prompts, counts), repeats), name)
    return agree


def prefix(repeats: int) -> bool:
    """The cold call leaves the prefix in the cache. The warm one continues it with 20 tokens of its own."""
    opening, same = _ids(2000), True
    warm: list[float] = []
    cold: list[float] = []
    for turn in range(1 + repeats):
        first, second = (opening + _ids(20, start=100 + 41 * turn + shift) for shift in (0, 20))
        expected, cold_seconds = timed(partial(_ours, [second], [1]))
        _ours([first], [1])
        actual, warm_seconds = timed(partial(_ours, [second], [1], cold=False))
        warm, cold, same = [*warm, warm_seconds], [*cold, cold_seconds], same and torch.equal(actual, expected)
    return _report(Comparison(warm[1:], cold[1:], float(not same)), "cold")


def tokenize(repeats: int) -> bool:
    llm, words = _pair()[0], caption_of_length(_pair()[0].tokenizer, 240)
    chat = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}: {words}"} for n in range(140 + 5 * repeats)]
    texts = [llm.tokenizer.apply_chat_template(chat[:turns], tokenize=False) for turns in range(139, len(chat))]
    count = len(llm.encode(texts[0], add_special_tokens=False))

    def in_turn(encode: Callable[..., list[int]]) -> Callable[[], Tensor]:
        waiting = iter(texts[1:])
        return lambda: torch.tensor(encode(next(waiting), add_special_tokens=False)[-300:])

    result = compare(in_turn(llm.encode), in_turn(llm.tokenizer.encode), 5 * repeats)
    same = llm.encode(texts[-1], add_special_tokens=False) == llm.tokenizer.encode(texts[-1], add_special_tokens=False)
    return _report(result, "the plain tokenizer", f"; {count:,} tokens") and same


def dllm(repeats: int) -> bool:
    """A threshold may change the text, so the error is the share of 20 descriptions that differ."""
    llm, texts = TextPipeline.from_pretrained("mini-text"), {}
    chats = [[{"role": "user", "content": prompt}] for prompt, _ in islice(held_out_prompts(), 20)]

    def one_by_one(threshold: float) -> Tensor:
        llm.clear_cache()
        texts[threshold] = [llm(chat, threshold=threshold, max_new_tokens=96).texts[0] for chat in chats]
        return torch.ones(1)

    one_by_one(0.9)
    result = compare(partial(one_by_one, 0.9), partial(one_by_one, 1.0), repeats)
    differing = statistics.mean(a != b for a, b in zip(*texts.values(), strict=True))
    _report(replace(result, error=differing), "one token per pass")
    return differing < 0.5


ROWS: dict[str, Callable[[int], bool]] = {"text-one": one, "text-one-bf16": one_in_bfloat16}
ROWS |= {"text-many": many, "text-prefix": prefix, "text-tokenize": tokenize, "dllm": dllm}
