"""Mixtures of experts against transformers, and what each architecture asks of the engine."""

import pytest
import torch

from omni_pipelines import CheckpointError, TextPipeline
from tests.helpers.llms import (
    SEEING,
    assert_logits_match,
    in_every_state,
    oracle_logits,
    random_ids,
    rewritten,
    stock_llm,
)

GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 20}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen2-moe", "qwen3-moe", "dllm", *SEEING])
def test_every_family_reuses_a_prefix_by_default(llm_folder, family):
    llm, (prompt,) = TextPipeline.from_pretrained(llm_folder(family)), random_ids(33)
    assert [llm(prompt, max_new_tokens=1).reused_tokens for _ in ("cold", "warm")] == [[0], [32]]


@pytest.mark.parametrize("family", ["qwen2-moe", "qwen3-moe"])
def test_experts_equal_transformers(llm_folder, family, monkeypatch):
    folder, prompts = llm_folder(family), random_ids(33, 1, 12)
    expected = [oracle_logits(stock_llm(folder), {"input_ids": torch.tensor([ids])}, 6) for ids in prompts]

    def check(llm):
        for steps, logits in zip(llm(prompts, **GREEDY).logprobs, expected, strict=True):
            assert_logits_match(steps, logits)

    check(TextPipeline.from_pretrained(folder).compile(backend="aot_eager"))
    in_every_state(folder, check, monkeypatch)


@pytest.mark.parametrize("width", [24, 32, 64], ids=["oblong", "square gate_up", "square down"])
def test_stacked_experts_load_in_both_orientations(llm_folder, width, tmp_path):
    folder, (prompt,) = llm_folder("qwen3-vl-moe", moe_intermediate_size=width), random_ids(9)
    flipped = rewritten(folder, tmp_path / "a", lambda ws: {k: x.mT if ".experts." in k else x for k, x in ws.items()})
    outputs = [TextPipeline.from_pretrained(one)(prompt, **GREEDY).logprobs for one in (folder, flipped)]
    for step, same in zip(outputs[0][0], outputs[1][0], strict=True):
        assert step.top == pytest.approx(same.top, abs=1e-5)
    if width == 24:  # transformers tells the two apart by each stack's own shape.
        assert_logits_match(outputs[0][0], oracle_logits(stock_llm(folder), {"input_ids": torch.tensor([prompt])}, 6))


def test_a_missing_expert_is_named(llm_folder, tmp_path):
    def without_one(weights):
        return {key: x for key, x in weights.items() if "experts.3.up_proj" not in key}

    with pytest.raises(CheckpointError, match=r"missing .*experts\.gate_up_proj"):
        TextPipeline.from_pretrained(rewritten(llm_folder("qwen3-moe"), tmp_path / "a", without_one))
