"""Turns a clip's noise and given frames into the segments that the transformer reads."""

import math
import warnings
from collections.abc import Iterable

from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.diffusion.sampling import Noise
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import SoundRequest


def frames_on_grid(checkpoint: Checkpoint, count: int, subject: str, *, round_up: bool) -> int:
    """The VAE takes one frame, and then a whole number of steps in time. `subject` is what asked for `count`."""
    stride = checkpoint.temporal_stride
    rounding = math.ceil if round_up else math.floor
    rounded = rounding((count - 1) / stride) * stride + 1
    if rounded != count:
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
    if not components.transformer.spec.sound_gen:
        missing = "sound head"
    elif components.sound_tokenizer is None:
        missing = "sound tokenizer"
    else:
        return
    raise ValueError(f"`enable_sound` cannot work: this pipeline has no {missing}. Cosmos3-Nano and -Super have sound.")


def sound_segments(request: SoundRequest, components: Components, noise: Noise, num_frames: int) -> list[Segment]:
    """Noise that lasts as long as the clip, if sound was asked for."""
    if not request.enable_sound:
        return []
    spec, config = components.transformer.spec, components.sound_tokenizer.config
    samples = int(num_frames / request.fps * config.sampling_rate)
    samples_per_latent = config.hop_size or math.prod(config.dec_strides)
    length = max(1, math.ceil(samples / samples_per_latent))
    latents = noise.draw((spec.sound_dim or 0, length), request.sound_latents, "sound_latents")
    return [Segment(latents[..., None, None], "sound", rate=spec.sound_latent_fps, stride=1)]
