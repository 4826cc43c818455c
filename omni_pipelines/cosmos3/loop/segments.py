"""Turns a call's noise and conditions into the segments that the transformer reads."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_models import Segment
from omni_pipelines.cosmos3.inputs.clip_requests import ClipRequest, SoundRequest
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.call import Call


def frames_on_grid(call: Call[Request], count: int, asker: str, *, up: bool | None = None) -> int:
    """The VAE takes one frame, and then a whole number of steps in time."""
    stride = call.pipeline.vae.config.scale_factor_temporal
    rounding = math.ceil if (call.recipe.rounds_frames_up if up is None else up) else math.floor
    rounded = rounding((count - 1) / stride) * stride + 1
    if rounded != count:
        warnings.warn(
            f"{asker} asks for {count} frames, but clips have {stride}k+1, so {rounded} are made.", stacklevel=2
        )
    return rounded


def vision_segment(
    call: Call[ClipRequest], start: Tensor, given: Tensor | None = None, clean_frames: Iterable[int] | None = None
) -> Segment:
    """`start` with `clean_frames` (all that there are, by default) taken from `given`, the clip's first latents."""
    clean = [] if given is None else sorted(range(given.shape[2]) if clean_frames is None else clean_frames)
    if given is not None:
        start = start.clone()
        start[:, :, clean] = given[:, :, clean].to(start)
    stride = call.pipeline.vae.config.scale_factor_temporal
    return Segment(start, "vision", call.request.fps / stride, stride, frozenset(clean))


def sound_segments(call: Call[SoundRequest], num_frames: int) -> list[Segment]:
    """Noise that lasts as long as the clip, if sound was asked for."""
    request, spec, tokenizer = call.request, call.pipeline.transformer.spec, call.pipeline.sound_tokenizer
    if not request.enable_sound:
        return []
    samples = int(num_frames / request.fps * tokenizer.config.sampling_rate)
    hop = tokenizer.config.hop_size or math.prod(tokenizer.config.dec_strides)
    noise = call.noise((spec.sound_dim, max(1, math.ceil(samples / hop))), request.sound_latents, "sound_latents")
    return [Segment(noise[..., None, None], "sound", spec.sound_latent_fps, stride=1)]


def require_sound(call: Call[SoundRequest]) -> None:
    pipeline = call.pipeline
    if call.request.enable_sound and (pipeline.sound_tokenizer is None or not pipeline.transformer.spec.sound_gen):
        missing = "sound tokenizer" if pipeline.transformer.spec.sound_gen else "sound head"
        raise ValueError(
            f"`enable_sound` cannot work: this pipeline has no {missing}. Cosmos3-Nano and -Super have sound."
        )


def decode_sound(call: Call[SoundRequest], latents: Tensor) -> Tensor:
    """[batch, channels, samples] in -1..1."""
    with call.timed("decode"):
        return _decode_sound(call.pipeline.sound_tokenizer, latents[..., 0, 0])


@apply_forward_hook  # under model offload, its device is right only once it has been fetched
def _decode_sound(tokenizer: Any, latents: Tensor) -> Tensor:
    return tokenizer.decode(latents.to(tokenizer.device, tokenizer.dtype))
