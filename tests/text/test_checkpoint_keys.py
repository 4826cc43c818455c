"""Each file or key of a language model that changes its results is applied as transformers applies it, or refused."""

import json
import shutil

import pytest
import torch
import transformers

from omni_pipelines import CheckpointError, TextPipeline
from tests.helpers.checkpoints import edit_json, load
from tests.helpers.llms import assert_logits_match, greedy, oracle_logits, random_ids, stock_llm

(PROMPT,) = random_ids(70)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture
def copy_of(llm_folder, tmp_path):
    return lambda family: shutil.copytree(llm_folder(family), tmp_path / family)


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


@pytest.mark.parametrize("key", ["no_repeat_ngram_size", "suppress_tokens", "min_new_tokens", "max_new_tokens"])
def test_generation_keys(llm_folder, copy_of, key):
    plain = greedy(llm_folder("qwen2"), PROMPT, 60)
    keys = {
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
        "suppress_tokens": {"suppress_tokens": plain[:2]},
        "min_new_tokens": {"min_new_tokens": 5, "eos_token_id": plain[1]},
        "max_new_tokens": {"max_new_tokens": 3},
    }
    edit_json((folder := copy_of("qwen2")) / "generation_config.json", **{"max_new_tokens": 60} | keys[key])
    expected = stock_llm(folder).generate(torch.tensor([PROMPT]), pad_token_id=0)[0, len(PROMPT) :].tolist()
    llm = TextPipeline.from_pretrained(folder)
    assert llm(PROMPT).token_ids == [expected] != [plain]
    assert llm(PROMPT, json_schema={"const": 1}).texts == ["1"]


def test_without_a_generation_config_the_models_config_counts(copy_of):
    (folder := copy_of("qwen2")).joinpath("generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=4.0)
    assert transformers.GenerationConfig.from_pretrained(folder, "config.json").repetition_penalty == 4
    assert TextPipeline.from_pretrained(folder)(PROMPT, max_new_tokens=40).token_ids == [greedy(folder, PROMPT, 40)]


@pytest.mark.parametrize("keys", [{"num_beams": 4}, {"typical_p": 0.5}, {"sequence_bias": [[[5], 2.0]]}])
def test_a_generation_key_that_we_lack_is_refused(copy_of, keys):
    edit_json((folder := copy_of("qwen2")) / "generation_config.json", **keys)
    with pytest.raises(CheckpointError, match=f"`{min(keys)}`"):
        TextPipeline.from_pretrained(folder)
    assert TextPipeline.from_pretrained(folder, generation_config={})(PROMPT, max_new_tokens=1).token_ids


def test_a_loaded_cosmos3s_reasoner_has_its_generation_config(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    assert len(TextPipeline.from_pipe(load(folder))([1, 2], ignore_eos=True).token_ids[0]) == 3


def test_an_adapter_beside_the_weights_is_refused(copy_of):
    (folder := copy_of("qwen2")).joinpath("adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="Merge the adapter"):
        TextPipeline.from_pretrained(folder)


def test_a_hub_cache_that_may_lack_the_generation_config_is_an_error(llm_folder, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(llm_folder("qwen2"), repository / "snapshots" / commit, ignore=shutil.ignore_patterns("gen*"))
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        TextPipeline.from_pretrained("someone/tiny", cache_dir=tmp_path, revision=commit, local_files_only=True)
