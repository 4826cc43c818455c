"""Each file or key of a language model that changes its results is applied as transformers applies it, or refused."""

import json

import pytest
import torch

from omni_pipelines import CheckpointError, TextPipeline
from tests.helpers.checkpoints import edit_json
from tests.helpers.llms import (
    assert_logits_match,
    load_llm,
    oracle_logits,
    random_ids,
    stock_llm,
)

(PROMPT,) = random_ids(70)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


def assert_equals_transformers(folder):
    llm = TextPipeline.from_pretrained(folder)
    steps = llm(PROMPT, max_new_tokens=4, ignore_eos=True, logprobs=20).logprobs[0]
    assert_logits_match(steps, oracle_logits(stock_llm(folder), {"input_ids": torch.tensor([PROMPT])}, 4))
    return llm


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 2, "truncate": False},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn(copy_of, changes):
    edit_json((folder := copy_of("qwen3")) / "config.json", rope_parameters=YARN | changes)
    assert_equals_transformers(folder)


def test_yarn_that_is_added_by_hand_wins_and_extends_the_positions(copy_of):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json((folder := copy_of("qwen2")) / "config.json", rope_scaling=scaling)
    assert assert_equals_transformers(folder).max_positions == 2048


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl"])
def test_omitted_keys_have_the_familys_defaults(copy_of, family):
    path = (folder := copy_of(family)) / "config.json"
    text = json.loads(path.read_text())["text_config"]
    del text["rope_parameters"]["rope_theta"], text["rms_norm_eps"]
    edit_json(path, text_config=text)
    assert (
        assert_equals_transformers(folder).model.spec.rms_norm_eps == stock_llm(folder).config.text_config.rms_norm_eps
    )


@pytest.mark.parametrize("family", ["llama", "qwen3-vl"])
def test_a_head_of_its_own_is_used_despite_the_tied_flag(copy_of, family):
    edit_json((folder := copy_of(family)) / "config.json", tie_word_embeddings=True)
    model = assert_equals_transformers(folder).model
    assert not torch.equal(model.lm_head.weight, model.embed_tokens.weight)


def test_an_adapter_beside_the_weights_is_refused(copy_of):
    (folder := copy_of("qwen2")).joinpath("adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="Merge the adapter"):
        TextPipeline.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "supported architectures are"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4}}, "RoPE scaling 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, "`factor` above 0"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "other.safetensors"}, "`transformers_weights`"),
        ({"use_sliding_window": True}, "sliding"),
        ({"intermediate_size": 32}, "misshapen"),
    ],
)
def test_unsupported_checkpoints(copy_of, changes, message):
    edit_json((folder := copy_of("qwen3")) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load_llm(folder)
