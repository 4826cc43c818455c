import numpy as np
import torch

from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.previews import Previewer
from tests.helpers.checkpoints import assert_close


def test_a_preview_from_midway_looks_like_the_image(mini):
    guesses = []
    watch = {"callback_on_step_end_tensor_inputs": ["denoised"], "seed": 0, "num_inference_steps": 10}
    watch["callback_on_step_end"] = lambda pipe, step, timestep, tensors: guesses.append(tensors["denoised"])
    image = mini("a red cube on a black table", **watch).images[0]
    previewer = Previewer(mini)
    previewer.due = 0
    assert abs(np.asarray(previewer(guesses[4])[0]).astype(int) - np.asarray(image)).mean() < 8
    assert_close(guesses[-1], mini("a red cube on a black table", output_type="latent", **watch).images)


def test_an_offloaded_model_gets_no_previews(mini, monkeypatch):
    monkeypatch.setattr(Cosmos3ImagePipeline, "is_offloaded", True)
    previewer = Previewer(mini)
    previewer.due = 0
    assert previewer(torch.zeros_like(mini.noise(0))) is None
