"""Loads and encodes conditioning audio, and builds the audio segment."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import Cosmos3AVAEAudioTokenizer
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.media.audio import carries_audio, read_audio
from omni_pipelines.media.read import read_video
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.inputs import USUAL_SAMPLE_RATE
from omni_pipelines.spec.video_requests import AudioRequest, VideoRequest

_MOST_SPEED_CHANGE = 16


def require_audio(request: AudioRequest, context: CallContext) -> None:
    if not request.enable_sound:
        return
    has_audio = getattr(request, "audio", None) is not None
    if not context.transformer.spec.sound_gen:
        missing = Message("audio head. Cosmos3-Nano and -Super have one")
    elif context.sound_tokenizer is None:
        missing = Message("`sound_tokenizer`. Cosmos3-Nano and -Super have one")
    elif has_audio and context.sound_tokenizer.encoder is None:
        missing = Message("audio encoder: its `sound_tokenizer` only decodes. `enable_sound` needs none")
    else:
        return
    raise ArgumentError("`{}` cannot work: this pipeline has no {}.", "audio" if has_audio else "enable_sound", missing)


def sample_rate_of(context: CallContext) -> int:
    """A model without audio still passes that of its input on."""
    tokenizer = context.sound_tokenizer
    return USUAL_SAMPLE_RATE if tokenizer is None else tokenizer.config.sampling_rate


def audio_length(request: AudioRequest, context: CallContext, num_frames: int) -> int:
    return int(num_frames / request.fps * context.sound_tokenizer.config.sampling_rate)


def samples_per_latent(context: CallContext) -> int:
    config = context.sound_tokenizer.config
    return config.hop_size or math.prod(config.dec_strides)


def audio_segment(
    request: AudioRequest,
    context: CallContext,
    num_frames: int,
    given: Tensor | None = None,
    given_samples: int = 0,
) -> Segment:
    """The latents that `given_samples` fill wholly are taken from `given`, which `encode_audio` made."""
    spec, hop = context.transformer.spec, samples_per_latent(context)
    length = max(1, math.ceil(audio_length(request, context, num_frames) / hop))
    latents = context.noise.draw((spec.sound_dim or 0, length), request.sound_latents, "sound_latents")[..., None, None]
    clean = 0
    if given is not None:
        clean = given_samples // hop
        latents = torch.cat([given[:, :, :clean], latents[:, :, clean:]], 2)
    return Segment(latents, "audio", rate=spec.sound_latent_fps, stride=1, clean_frames=frozenset(range(clean)))


def encode_audio(context: CallContext, tracks: Sequence[Tensor]) -> Tensor:
    """From each [2, samples] to [tracks, channels, latents, 1, 1]. The encoder scales its whole input to one peak."""
    encoded = [_encode_audio(context.sound_tokenizer, samples[None]) for samples in tracks]
    return torch.cat(encoded).to(context.device, torch.float32)[..., None, None]


@apply_forward_hook  # Under model offload, the tokenizer's device is right only after this hook has fetched it.
def _encode_audio(tokenizer: Cosmos3AVAEAudioTokenizer, samples: Tensor) -> Tensor:
    return tokenizer.encode(samples.to(tokenizer.device), force_pad=True).latent_dist.mode()


def source_audio(request: VideoRequest, source: Any, rate: int, num_frames: int) -> Tensor:
    """[2, samples] of a `video`, or silence. At another `fps` it changes its speed with the frames, to stay in step."""
    length = round(num_frames / request.fps * rate)
    if not carries_audio(source):
        return torch.zeros(2, length)
    own_fps = read_video(source).fps or request.fps
    if max(own_fps / request.fps, request.fps / own_fps) > _MOST_SPEED_CHANGE:
        raise ArgumentError(
            "`fps` {:g} is too far from the {:g} of `video` for its audio to follow.", request.fps, own_fps
        )
    return read_audio(source, round(rate * own_fps / request.fps), length, "video")
