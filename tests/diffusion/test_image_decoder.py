"""Small images of separate calls are decoded together, and each call gets what it would get alone."""

from contextlib import nullcontext

import pytest
import torch

from omni_models.vae.wan import decode_images
from omni_pipelines.diffusion import image_decoder
from omni_pipelines.diffusion.engine import Engine
from tests.helpers.checkpoints import assert_close
from tests.helpers.engine import decoded_at_once


@pytest.fixture
def vae(ours):
    return ours("mini").vae


@pytest.fixture
def batches(monkeypatch):
    sizes = []

    def counted(vae, latents):
        sizes.append(len(latents))
        return decode_images(vae, latents)

    monkeypatch.setattr(image_decoder, "decode_images", counted)
    return sizes


def latents_of(batch, side=4):
    return torch.randn(batch, 8, 1, side, side)


def test_images_of_one_size_are_one_batch_and_share_no_memory(vae, batches):
    all_latents = [latents_of(1), latents_of(2), latents_of(1, side=6), latents_of(1)]
    results = decoded_at_once(vae, all_latents)
    assert sorted(batches) == [1, 4]
    for pixels, latents in zip(results, all_latents, strict=True):
        assert_close(pixels, decode_images(vae, latents), 1e-5)
        assert pixels.untyped_storage().nbytes() == pixels.nbytes


def test_only_the_call_at_fault_fails(vae, batches):
    good = latents_of(1)
    pixels, error = decoded_at_once(vae, [good, latents_of(1) * torch.nan])
    assert batches == [2, 1, 1]
    assert isinstance(error, FloatingPointError)
    assert_close(pixels, decode_images(vae, good), 1e-5)


def test_a_call_in_inference_mode_is_decoded_apart(vae, batches):
    plain, inference = decoded_at_once(vae, [latents_of(1), latents_of(1)], [nullcontext, torch.inference_mode])
    assert batches == [1, 1]
    assert inference.is_inference() and not plain.is_inference()


def test_without_pass_sharing_no_decode_is_shared(vae, batches):
    engine = Engine()
    engine.decode_images(vae, latents_of(1))
    engine.scheduler.max_tokens = 0
    engine.decode_images(vae, latents_of(2))
    assert batches == [1]
