"""A text pipeline goes on rightly after Ctrl-C, a full disk or pickling."""

import pickle

import pytest

from omni_pipelines import (
    KVCacheConfig,
    TextPipeline,
)
from tests.helpers.caps import files_capped
from tests.helpers.interrupts import interrupt_everywhere

LONG = "a cone and a cube " * 12


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("family", "files", "points"),
    [
        ("qwen3", ["omni_pipelines/", "omni_models/"], 40),
        ("qwen3", ["/text/engine.py", "/weights_lock.py", "/threading.py"], 50),
        ("qwen3.5", ["/kv/hybrid.py", "/kv/state_pool.py", "/delta_net.py"], 20),
    ],
    ids=["any", "locks", "states"],
)
def test_ctrl_c_anywhere_in_a_text(llm_folder, family, files, points):
    llm, settings = TextPipeline.from_pretrained(llm_folder(family)), {"max_new_tokens": 3, "temperature": 0}
    expected = llm([LONG, "b"], **settings).token_ids

    def check(_):
        assert not llm._engine._lock._holds and not llm._engine._lock._queued  # The next call would wait for ever.
        assert llm([LONG, "b"], **settings).token_ids == expected and llm.kv_cache_stats.used_pages == 0

    interrupt_everywhere(lambda number: llm([f"{LONG}{number}", "b"], **settings), check, files, points)


def test_a_full_disk_costs_the_kv_cache_only_its_disk_tier(llm_folder, tmp_path):
    def answers(**tiers):
        llm = TextPipeline.from_pretrained(llm_folder("qwen3"), kv_cache_config=KVCacheConfig(max_tokens=160, **tiers))
        prompts = [list(range(start, start + 70)) for start in (1, 81, 161, 241, 1, 81)]
        return [llm(prompt, max_new_tokens=4, temperature=0).token_ids for prompt in prompts]

    expected = answers()
    with files_capped(40_000), pytest.warns(UserWarning, match="disk tier cannot grow"):
        assert answers(disk_cache_size=2**24, disk_cache_path=tmp_path) == expected


def test_a_text_pipeline_pickles(llm_folder):
    llm = TextPipeline.from_pretrained(llm_folder("qwen3"), enable_tokenization_cache=True, temperature=0)
    expected = llm(LONG, max_new_tokens=4).token_ids
    assert pickle.loads(pickle.dumps(llm))(LONG, max_new_tokens=4).token_ids == expected
