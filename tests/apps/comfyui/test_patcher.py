import gc
import weakref

import pytest
import torch

from omni_pipelines import DoesNotFitError

SMALL = {"prompt": "a cube", "num_inference_steps": 2, "height": 32, "width": 48}


def test_weights_load_at_first_use_and_are_freed_when_comfyui_asks(comfy, nano):
    assert nano.patcher.loaded_size() == 0
    expected = comfy.run("Image", model=nano, **SMALL)
    transformer = weakref.ref(nano.patcher._pipeline.transformer)
    comfy.run("Image", model=nano, **SMALL | {"height": 128, "width": 128})
    assert nano.patcher._pipeline.transformer is transformer()
    (weights, small), (weights_again, large) = comfy.rooms
    assert weights > 0 and weights_again == 0 and large > small

    gc.disable()
    try:
        nano.patcher._pipeline.cycle = nano.patcher._pipeline  # as an exception's traceback may leave
        comfy.unload_all_models()
        assert transformer() is None and nano.patcher.loaded_size() == 0
    finally:
        gc.enable()
    assert torch.equal(comfy.run("Image", model=nano, **SMALL), expected)


def test_reserved_memory_is_not_used(comfy, nano):
    comfy.reserved_memory = comfy.total_memory - 2.0**20  # --reserve-vram makes it a float.
    with pytest.raises(DoesNotFitError):
        comfy.run("Image", model=nano, **SMALL)
