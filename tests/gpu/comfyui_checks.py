"""The ComfyUI nodes on CUDA, under a stand-in for ComfyUI."""

import gc

import numpy as np
import pytest
import torch

from omni_pipelines.apps import previews
from tests.gpu import IS_PRETEND
from tests.helpers.checkpoints import load, write_adapter
from tests.helpers.comfy import comfyui, saved_pixels
from tests.helpers.deep import LAYERS, SMALL, budget_for, write_deep

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")

SETTINGS = {name: SMALL[name] for name in ("use_system_prompt", "add_resolution_template")}
WIDGETS = {name: value for name, value in SMALL.items() if name not in (*SETTINGS, "output_type")}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_small_card_streams_with_previews_and_a_lora_and_is_emptied_on_request(tmp_path, monkeypatch, quantize):
    monkeypatch.setattr(previews, "INTERVAL", 0)
    deep = tmp_path / "cosmos3/deep"
    deep.mkdir(parents=True)
    write_deep(deep)
    write_adapter(tmp_path / "loras", deep, ["add_q_proj"])
    (adapter,) = tmp_path.glob("loras/*.safetensors")
    resident = load(
        deep, device_map="cuda", dtype=torch.float32, lora={str(adapter): 1}, low_memory=True, quantize=quantize
    )
    expected = np.stack(resident(**SMALL | {"output_type": "pil"}).images)
    del resident
    gc.collect()
    before = torch.cuda.memory_allocated()

    with comfyui(tmp_path, "cuda:0") as comfy:
        comfy.args.preview_method, comfy.total_memory = "auto", budget_for(deep, SMALL, 3, quantize=quantize)
        model = comfy.run("Lora", model=comfy.run("Loader", name="deep", dtype="float32", quantize=quantize or "none"))
        image = comfy.run("Image", model=model, settings=SETTINGS, **WIDGETS)
        assert not image.is_cuda and np.array_equal(saved_pixels(image), expected)
        assert comfy.updates[0][2] is not None
        assert model.patcher._pipeline.placement.resident_layers < LAYERS
        assert 0 < model.patcher.loaded_size() < model.patcher.size

        comfy.unload_all_models()
        workspace = 0 if IS_PRETEND else 2**26  # cuBLAS keeps one for each stream.
        assert torch.cuda.memory_allocated() <= before + workspace
