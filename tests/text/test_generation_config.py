"""Each key of `generation_config.json` is applied as transformers applies it, or refused."""

import shutil

import pytest
import torch
import transformers

from omni_pipelines import CheckpointError, TextPipeline
from tests.helpers.checkpoints import edit_json, load
from tests.helpers.llms import greedy, load_llm, random_ids, stock_llm

(PROMPT,) = random_ids(70)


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


def test_a_hub_cache_that_may_lack_the_generation_config_is_an_error(llm_folder, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(llm_folder("qwen2"), repository / "snapshots" / commit, ignore=shutil.ignore_patterns("gen*"))
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        TextPipeline.from_pretrained("someone/tiny", cache_dir=tmp_path, revision=commit, local_files_only=True)


def test_the_checkpoints_generation_config_is_the_default(llm_folder, copy_of):
    folder, copy, (prompt,) = llm_folder("qwen3"), copy_of("qwen3"), random_ids(30)
    edit_json(copy / "generation_config.json", repetition_penalty=3.0)
    assert (
        load_llm(copy)(prompt, max_new_tokens=60).token_ids
        == [greedy(copy, prompt, 60)]
        != [greedy(folder, prompt, 60)]
    )
