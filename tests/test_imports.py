"""Importing does nothing but import, and each part imports only what it needs. Each case is a new process."""

import subprocess
import sys

import pytest


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def modules_after(program):
    return run(f"{program}\nimport sys; print(*sys.modules)").split()


def test_resolving_a_request_and_building_the_command_need_no_torch():
    program = """
import omni_pipelines.apps.cli
from omni_pipelines.spec import modes, resolve
resolve.resolve(modes.MODES["video"], {"prompt": "a"})
"""
    assert "torch" not in modules_after(program)


def test_writing_text_needs_no_diffusers():
    program = "from omni_pipelines import TextPipeline as T; T.from_pretrained('mini-text')('a', max_new_tokens=2)"
    assert "diffusers" not in modules_after(program)


def test_importing_allocates_nothing_and_leaves_the_garbage_collector_alone():
    program = """
import gc, torch, diffusers.pipelines.cosmos.pipeline_cosmos3_omni
calls, empty = [], torch.empty
gc.disable = lambda: calls.append("gc.disable")
torch.empty = lambda *size, **options: calls.append(size) or empty(*size, **options)
from omni_pipelines import Cosmos3ImagePipeline, TextPipeline
print(calls)
"""
    assert run(program) == "[]"


def test_cache_dit_is_imported_only_by_the_program_and_then_knows_the_pipeline():
    pytest.importorskip("cache_dit")
    program = """
import sys
from omni_pipelines import Cosmos3ImagePipeline
pipe = Cosmos3ImagePipeline.from_pretrained("mini")
pipe("a cube", height=32, width=32, step_cache="seacache")
assert "cache_dit" not in sys.modules
import cache_dit
config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.9)
cache_dit.enable_cache(pipe, config)
print(pipe("a cube", height=32, width=32).stats.passes_skipped)
"""
    assert int(run(program)) > 0
