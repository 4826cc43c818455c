"""Makes a clip longer, in chunks that each start from the last frames of what came before."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_models.vae.wan import encode_clip
from omni_pipelines.cosmos3.branches import prompt_branches, text_guide
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.cosmos3.delivery import Delivery, Rendered, decode_sound
from omni_pipelines.cosmos3.given import kept_latent_frames, source_audio
from omni_pipelines.cosmos3.segments import (
    encode_sound,
    require_sound,
    sample_rate_of,
    samples_per_latent,
    sound_segment,
    vision_segment,
)
from omni_pipelines.diffusion.run import Run
from omni_pipelines.diffusion.sampling import Sampling
from omni_pipelines.media.clip import Clip
from omni_pipelines.media.fit import as_vae_input, fit, stretch
from omni_pipelines.media.read import read_video
from omni_pipelines.media.sound import has_sound
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import VideoRequest
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.prompts import Shot
from omni_pipelines.spec.tiers import warn_if_untrained

_ENCODED_PEAK = 0.95  # The sound encoder scales its input to this.
_LEVEL_SECONDS = 8  # A clip of the usual length is scaled as a whole, so this much sound sets a chunk's level.
_SILENT_PEAK = 1e-3


class Chunking(NamedTuple):
    """In frames."""

    length: int
    overlap: int  # that a chunk takes from what came before


def plan_chunks(request: VideoRequest, checkpoint: Checkpoint) -> Chunking:
    """As few chunks as `num_frames` allows, all of one length, so that they share their text."""
    assert request.extend_by is not None
    stride = checkpoint.temporal_stride
    overlap = kept_latent_frames(request)[-1] * stride + 1
    most_new = (request.num_frames - overlap) // stride * stride
    if most_new < 1:
        raise ValueError(f"`num_frames` should be at least {overlap + stride}: a chunk starts with {overlap} old ones.")
    count = math.ceil(request.extend_by / most_new)
    length = overlap + math.ceil(request.extend_by / count / stride) * stride
    warn_if_untrained(request, checkpoint, request.height, request.width, length)
    return Chunking(length, overlap)


def render_extended(request: VideoRequest, components: Components, sampling: Sampling) -> Rendered:
    with sampling.timed("prepare"):
        require_sound(request, components)
        length, overlap = plan_chunks(request, components.checkpoint)
        clip = read_video(request.video[0])
        done = clip.length(at_most=limit("clip_frames") + 1)
        total = done + (request.extend_by or 0)
        _check_lengths(request, done, total, overlap)
        sound = _SoundTrack(request, components, done, total)
        templates = (request.add_resolution_template, request.add_duration_template)
        shot = Shot(request.height, request.width, length, request.model_fps, *templates)
        branches = prompt_branches(request, components.tokenizer, shot, segments=())

    with Delivery(request, components, sampling, sound.samples, sound.rate) as delivery:
        tails = [_deliver_original(delivery, sample, clip, overlap) for sample in range(request.batch)]
        while done < total and not sampling.steering.interrupt:
            start = done - overlap
            with sampling.timed("prepare"):
                given = torch.cat([encode_clip(components.vae, tail) for tail in tails])
                noise = sampling.noise.draw(components.latent_shape(length, request.height, request.width))
                picture = vision_segment(components.checkpoint, request.model_fps, noise, given)
                segments = (picture, *sound.segments(sampling, start, done, length))
                positive, negative = (replace(branch, segments=segments) for branch in branches)
                guides = [text_guide(request, components.safety_checker, negative)]
                run = Run(request, sampling, components.transformer, positive, guides)
            latents, *sound_latents = components.denoise(run)

            end = min(total, start + length)
            tails = delivery.add_chunk(latents, range(overlap, end - start), overlap)
            if sound_latents:
                sound.write(decode_sound(components, sampling, *sound_latents), start, done, end)
            done = end
            if sampling.steering.interrupt and done < total:
                sampling.stats.changes["stopped_after"] = sampling.stats.steps
    return Rendered(delivery.frames, done, sound.samples, sample_rate=sound.rate)


def _check_lengths(request: VideoRequest, length: int, total: int, overlap: int) -> None:
    if length < overlap:
        raise ValueError(f"`video` has {length} frames, but `condition_frame_indexes_vision` needs {overlap}.")
    require_within("clip_frames", total, "With `extend_by`, the clip")
    if request.save_to is None:
        pixels = request.batch * total * request.output_pixels
        require_within("call_pixels", pixels, "Without `save_to`, the result")


def _deliver_original(delivery: Delivery, sample: int, clip: Clip, overlap: int) -> Tensor:
    """Passes the clip on as it is, and returns its last frames as the VAE takes them."""
    request, last_frames = delivery.request, deque[Tensor](maxlen=overlap)
    assert isinstance(request, VideoRequest)
    model_size = (request.height, request.width)
    output_size = request.output_size or model_size

    def frames() -> Iterator[Tensor]:
        for frame in clip.frames():
            last_frames.append(fit(frame, *output_size))
            yield last_frames[-1][None] / 127.5 - 1

    delivery.add(sample, frames())
    return as_vae_input(stretch(frame, *model_size) for frame in last_frames)


class _SoundTrack:
    """The whole result's sound, which is filled in place. Each place follows from a frame's number, so none drifts."""

    def __init__(self, request: VideoRequest, components: Components, length: int, total: int) -> None:
        self.request, self.components = request, components
        self.rate = sample_rate_of(components)
        self.samples: Tensor | None = None  # [batch, 2, samples]
        self._gains: Tensor | float = 1.0

        (source,) = request.video
        if request.enable_sound or has_sound(source):
            self.samples = torch.zeros(request.batch, 2, self._at(total))
            self.samples[..., : self._at(length)] = source_audio(request, source, self.rate, length)

    def _at(self, frame: int) -> int:
        return round(frame / self.request.fps * self.rate)

    def segments(self, sampling: Sampling, start: int, seam: int, length: int) -> list[Segment]:
        """For the chunk from frame `start`. It goes on from the sound before `seam`, if there is an encoder."""
        if self.samples is None or not self.request.enable_sound:
            return []
        hop = samples_per_latent(self.components)
        lead_in = min(self._at(start), _LEVEL_SECONDS * self.rate) // hop  # in latents
        before = self.samples[..., self._at(start) - lead_in * hop : self._at(seam)]
        peaks = before.abs().amax((1, 2), keepdim=True)
        is_audible = peaks > _SILENT_PEAK
        given, self._gains = None, 1.0
        if self.components.sound_tokenizer.encoder is not None and is_audible.any():
            given = encode_sound(self.components, list(before * is_audible))[:, :, lead_in:]
            self._gains = torch.where(is_audible, peaks / _ENCODED_PEAK, 1)
        overlap = self._at(seam) - self._at(start)
        return [sound_segment(self.request, self.components, sampling.noise, length, given, overlap)]

    def write(self, decoded: Tensor, start: int, seam: int, end: int) -> None:
        assert self.samples is not None
        offset = self._at(start)
        new = (decoded.float().cpu() * self._gains)[..., self._at(seam) - offset : self._at(end) - offset]
        self.samples[..., self._at(seam) : self._at(seam) + new.shape[-1]] = new.clamp(-1, 1)
