"""What diffusers' own tests ask of every pipeline, for each of ours."""

import inspect

import diffusers
import pytest
import torch

from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
)
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.media import smooth_frames

SIZE, FRAMES = {"height": 32, "width": 32}, smooth_frames(5, 32, 32)
INPUTS = {
    Cosmos3ImagePipeline: SIZE,
    Cosmos3VideoPipeline: SIZE | {"num_frames": 5},
    Cosmos3TransferPipeline: SIZE | {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5},
    Cosmos3ActionPipeline: {"image": FRAMES[0], "domain_name": "av", "chunk_size": 4},
    Cosmos3OmniPipeline: SIZE | {"num_frames": 5},
}


@pytest.fixture(params=INPUTS, ids=lambda kind: kind.__name__)
def pipe(request, folder_of):
    return quiet(request.param.from_pretrained(folder_of("nano")))


def run(pipe, **changes):
    usual = {"negative_prompt": "dark", "num_inference_steps": 3, "generator": seeded(), "output_type": "pt"}
    return quiet(pipe)("a cube", **usual | INPUTS[type(pipe)] | changes)


def test_save_load_components_and_from_pipe(pipe, tmp_path):
    kind, expected = type(pipe), run(pipe)[0]
    assert isinstance(pipe, diffusers.DiffusionPipeline)
    assert set(pipe.components) <= set(inspect.signature(kind.__init__).parameters)
    pipe.save_pretrained(tmp_path, safe_serialization=True)
    loaded = kind.from_pretrained(tmp_path)
    assert all((loaded.components[name] is None) == (part is None) for name, part in pipe.components.items())
    rebuilt = kind(**pipe.components, enable_safety_checker=False)
    for other in (loaded, rebuilt, kind.from_pipe(Cosmos3ImagePipeline.from_pipe(pipe))):
        assert_close(run(other)[0], expected, 1e-6)


def test_a_tuple_equals_the_output_which_is_a_dict_too(pipe):
    output, plain = run(pipe), run(pipe, return_dict=False)
    assert type(plain) is tuple and output[next(iter(output))] is output[0]
    assert_close(plain[0], output[0], 1e-6)


def test_callback_tensors(pipe):
    def on_step(view, step, timestep, tensors):
        assert list(tensors) == view._callback_tensor_inputs and view.guidance_scale == 2
        return tensors | ({"latents": torch.zeros_like(tensors["latents"])} if step == view.num_timesteps - 1 else {})

    hooks = {"callback_on_step_end": on_step, "callback_on_step_end_tensor_inputs": pipe._callback_tensor_inputs}
    assert not run(pipe, **hooks, guidance_scale=2, output_type="latent")[0].any()


def test_a_swapped_scheduler_is_used_and_left_as_it_was(pipe):
    before = run(pipe, output_type="latent")[0]
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    assert_differs(run(pipe, output_type="latent")[0], before)
    assert pipe.scheduler.step_index is None and type(pipe.components["scheduler"]) is type(pipe.scheduler)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_to_half_precision_and_another_device(pipe, dtype):
    expected = run(pipe)[0]
    assert pipe.to("cpu", dtype) is pipe and pipe.dtype == pipe.vae.dtype == pipe.sound_tokenizer.dtype == dtype
    assert_close(run(pipe)[0].float(), expected, 0.15)
    assert pipe.to("meta").device.type == pipe.vae.device.type == "meta"


def test_a_session_stands_in_for_prompt_embeds(folder_of):
    pipe = Cosmos3ImagePipeline.from_pretrained(folder_of("nano"))
    with pytest.raises(TypeError, match="prompt_embeds"):
        run(pipe, prompt_embeds=torch.zeros(1, 4, 64))
    first, again = (run(pipe, session="mine") for _ in range(2))
    assert again.stats.text_tokens_computed == 0 and torch.equal(first.images, again.images)
