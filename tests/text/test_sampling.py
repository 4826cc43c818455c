"""The sampler against transformers' logits processors."""

from collections import Counter

import torch
import transformers

from omni_pipelines.text.sampling import Sampler
from omni_pipelines.text.settings import Settings
from tests.helpers.llms import greedy, load_llm, random_ids


def test_sampling_follows_transformers_distribution():
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0)) * 2
    scores = logits
    for warper in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.85),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0]
    drawn = Sampler(Settings(temperature=0.7, top_k=9, top_p=0.85), [])(logits.repeat(20_000, 1), [])
    counts = Counter(drawn[:, 0].long().tolist())
    assert counts.keys() == set(expected.nonzero().flatten().tolist())
    assert all(abs(count / 20_000 - expected[token]) < 0.012 for token, count in counts.items())
    assert torch.allclose(drawn[:, 1], expected[drawn[:, 0].long()], atol=1e-5)


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(1))
    kept = transformers.MinPLogitsWarper(0.3)(None, logits).isfinite()
    drawn = Sampler(Settings(temperature=1, min_p=0.3), [])(logits.repeat(2000, 1), [])
    assert set(drawn[:, 0].long().tolist()) == set(kept.nonzero()[:, 1].tolist())


def test_a_top_p_of_zero_is_greedy(llm_folder):
    folder, (prompt,) = llm_folder("qwen3"), random_ids(7)
    assert load_llm(folder)(prompt, temperature=3, top_p=0, max_new_tokens=9).token_ids == [greedy(folder, prompt, 9)]


def test_presence_and_frequency_count_only_what_was_written():
    logits = torch.zeros(1, 4)
    Sampler(Settings(presence_penalty=1, frequency_penalty=0.25), [0])(logits, [1, 2, 2])
    assert logits.tolist() == [[0, -1.25, -1.5, 0]]
