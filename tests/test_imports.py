"""Importing does nothing but import, and each part imports only what it needs."""

import json
import subprocess
import sys

import pytest

import omni_pipelines

# One new process uses ever more of the package, because each would spend ten seconds on torch and diffusers.
PROGRAM = """
import gc, json, sys, traceback
facts = {"side effects": []}

import omni_pipelines.apps.cli
from omni_pipelines.spec import modes, resolve
resolve.resolve(modes.MODES["video"], {"prompt": "a"})
facts["after the command"] = list(sys.modules)
assert "omni_models.runtime.import_noise" in sys.modules  # before any exported name imports diffusers

def watched(function):
    def call(*arguments, **options):
        importers = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
        if (importer := next(importers).f_globals["__name__"]).startswith("omni_"):
            facts["side effects"].append(f"{importer} calls {function.__name__}")
        return function(*arguments, **options)
    return call

import torch
gc.disable, torch.empty = watched(gc.disable), watched(torch.empty)
from omni_pipelines import TextPipeline
TextPipeline.from_pretrained("mini-text")("a", max_new_tokens=2)
facts["after text"] = list(sys.modules)

from omni_pipelines import Cosmos3ImagePipeline
print("imported", file=sys.stderr)
pipe = Cosmos3ImagePipeline.from_pretrained("mini")
pipe("a cube", height=32, width=32, num_inference_steps=6, step_cache="seacache")
facts["after an image"] = list(sys.modules)

import cache_dit
config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.9)
cache_dit.enable_cache(pipe, config)
facts["skipped"] = pipe("a cube", height=32, width=32, num_inference_steps=6).stats.passes_skipped
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]) | {"stderr": result.stderr}


def test_resolving_a_request_and_building_the_command_need_no_torch(facts):
    assert "torch" not in facts["after the command"]


def test_writing_text_needs_no_diffusers(facts):
    assert "diffusers" not in facts["after text"]


def test_importing_allocates_nothing_and_leaves_the_garbage_collector_alone(facts):
    assert facts["side effects"] == []


def test_importing_prints_nothing(facts):
    assert facts["stderr"].startswith("imported")


def test_cache_dit_is_imported_only_by_the_program_and_then_knows_the_pipeline(facts):
    assert "cache_dit" not in facts["after an image"]
    assert facts["skipped"] > 0


def test_every_public_name_resolves():
    assert [getattr(omni_pipelines, name).__name__ for name in omni_pipelines.__all__] == omni_pipelines.__all__
