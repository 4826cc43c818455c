"""Turns a clip's noise and given frames into the segments that the transformer reads."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.diffusion.sampling import Noise
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import SoundRequest
from omni_pipelines.spec.inputs import USUAL_SAMPLE_RATE


def frames_on_grid(checkpoint: Checkpoint, count: int, subject: str, *, round_up: bool) -> int:
    """Rounds the length of a result, and says so. `subject` is what asked for `count`."""
    rounded = checkpoint.whole_frames(count, round_up=round_up)
    if rounded != count:
        stride = checkpoint.temporal_stride
        message = f"{subject} asks for {count} frames, but clips have {stride}k+1, so {rounded} are made."
        warnings.warn(message, stacklevel=2)
    return rounded


def vision_segment(
    checkpoint: Checkpoint,
    fps: float,
    noise: Tensor,
    given: Tensor | None = None,
    kept_frames: Iterable[int] | None = None,
) -> Segment:
    """The noise, with some frames taken from `given`, which is the clip's first latents. By default all of them are."""
    latents, clean = noise, []
    if given is not None:
        clean = sorted(range(given.shape[2]) if kept_frames is None else kept_frames)
        latents = noise.clone()
        latents[:, :, clean] = given[:, :, clean].to(noise)
    stride = checkpoint.temporal_stride
    return Segment(latents, "vision", rate=fps / stride, stride=stride, clean_frames=frozenset(clean))


def require_sound(request: SoundRequest, components: Components) -> None:
    if not request.enable_sound:
        return
    has_audio = getattr(request, "audio", None) is not None
    if not components.transformer.spec.sound_gen:
        missing = "sound head. Cosmos3-Nano and -Super have sound"
    elif components.sound_tokenizer is None:
        missing = "sound tokenizer. Cosmos3-Nano and -Super have sound"
    elif has_audio and components.sound_tokenizer.encoder is None:
        missing = "sound encoder: its `sound_tokenizer` only decodes. `enable_sound` makes new sound without one"
    else:
        return
    raise ValueError(f"`{'audio' if has_audio else 'enable_sound'}` cannot work: this pipeline has no {missing}.")


def sound_segments(request: SoundRequest, components: Components, noise: Noise, num_frames: int) -> list[Segment]:
    """Noise that lasts as long as the clip, if sound was asked for."""
    return [sound_segment(request, components, noise, num_frames)] if request.enable_sound else []


def sample_rate_of(components: Components) -> int:
    """A model without audio still passes that of its input on."""
    tokenizer = components.sound_tokenizer
    return USUAL_SAMPLE_RATE if tokenizer is None else tokenizer.config.sampling_rate


def sound_length(request: SoundRequest, components: Components, num_frames: int) -> int:
    return int(num_frames / request.fps * components.sound_tokenizer.config.sampling_rate)


def samples_per_latent(components: Components) -> int:
    config = components.sound_tokenizer.config
    return config.hop_size or math.prod(config.dec_strides)


def sound_segment(
    request: SoundRequest,
    components: Components,
    noise: Noise,
    num_frames: int,
    given: Tensor | None = None,
    given_samples: int = 0,
) -> Segment:
    """The latents that `given_samples` fill wholly are taken from `given`, which `encode_sound` made."""
    spec, hop = components.transformer.spec, samples_per_latent(components)
    length = max(1, math.ceil(sound_length(request, components, num_frames) / hop))
    latents = noise.draw((spec.sound_dim or 0, length), request.sound_latents, "sound_latents")[..., None, None]
    clean = 0
    if given is not None:
        clean = given_samples // hop
        latents = torch.cat([given[:, :, :clean], latents[:, :, clean:]], 2)
    return Segment(latents, "sound", rate=spec.sound_latent_fps, stride=1, clean_frames=frozenset(range(clean)))


def encode_sound(components: Components, sounds: Sequence[Tensor]) -> Tensor:
    """From each [2, samples] to [sounds, channels, latents, 1, 1]. The encoder scales its whole input to one peak."""
    encoded = [_encode_sound(components.sound_tokenizer, sound[None]) for sound in sounds]
    return torch.cat(encoded).to(components.device, torch.float32)[..., None, None]


@apply_forward_hook  # Under model offload, the tokenizer's device is right only after this hook has fetched it.
def _encode_sound(tokenizer: Any, sound: Tensor) -> Tensor:
    return tokenizer.encode(sound.to(tokenizer.device), force_pad=True).latent_dist.mode()
