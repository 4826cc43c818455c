"""Makes a video longer, in chunks that each start from the last frames of what came before."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_models.vae.wan import encode_video
from omni_pipelines.cosmos3.conditioning.audio import (
    audio_segment,
    encode_audio,
    require_audio,
    sample_rate_of,
    samples_per_latent,
    source_audio,
)
from omni_pipelines.cosmos3.conditioning.frames import vision_segment
from omni_pipelines.cosmos3.conditioning.prompts import prompt_branches, text_guidance
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.decoding import FrameSink, Rendered, decode_audio
from omni_pipelines.cosmos3.modes.video_plan import VideoPlan
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.media.audio import carries_audio
from omni_pipelines.media.fit import as_vae_input, fit, stretch
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.tiers import warn_if_untrained
from omni_pipelines.spec.video_requests import VideoRequest

_ENCODED_PEAK = 0.95  # The audio encoder scales its input to this.
_LEVEL_SECONDS = 8  # A video of the usual length is scaled as a whole, so this much audio sets a chunk's level.
_SILENT_PEAK = 1e-3


def plan_extension(request: VideoRequest, checkpoint: Checkpoint, video: VideoReader) -> VideoPlan:
    """As few chunks as `num_frames` allows, all of one length, so that they share their text."""
    assert request.extend_by is not None
    stride = checkpoint.temporal_stride
    overlap = checkpoint.frames_in(request.kept_latent_frames[-1] + 1)
    most_new = (request.num_frames - overlap) // stride * stride
    if most_new < 1:
        raise ArgumentError(
            "`num_frames` should be at least {}: a chunk starts with {} old ones.", overlap + stride, overlap
        )
    count = math.ceil(request.extend_by / most_new)
    length = overlap + math.ceil(request.extend_by / count / stride) * stride
    warn_if_untrained(request, checkpoint, request.height, request.width, length)

    old_frames = video.length(at_most=limit("clip_frames") + 1)
    total = old_frames + request.extend_by
    if old_frames < overlap:
        raise ArgumentError(
            "`video` has {} frames, but `condition_frame_indexes_vision` needs {}.", old_frames, overlap
        )
    require_within("clip_frames", total, Message("With `extend_by`, the video"))
    return VideoPlan(
        request=request,
        checkpoint=checkpoint,
        workload=Workload(request.width, request.height, length, request.batch),
        total_frames=total,
        chunks=math.ceil(request.extend_by / (length - overlap)),
        videos=[video],
        overlap=overlap,
    )


def render_extended(plan: VideoPlan, context: CallContext) -> Rendered:
    request = plan.request
    length, overlap, total = plan.workload.frames, plan.overlap, plan.total_frames
    done = total - (request.extend_by or 0)
    with context.timed("prepare"):
        require_audio(request, context)
        request.require_room_for_result(plan.output_pixels)
        audio = _AudioTrack(request, context, done, total)
        branches = prompt_branches(request, context.tokenizer, request.prompt_metadata(length), segments=())

    with FrameSink(request, context, audio.samples, audio.rate) as sink:
        tails = [_copy_original(plan, sink, sample) for sample in range(request.batch)]
        while done < total and not context.steering.interrupt:
            start = done - overlap
            with context.timed("prepare"):
                given = torch.cat([encode_video(context.vae, tail) for tail in tails])
                noise = context.noise.draw(context.latent_shape(length, request.height, request.width))
                vision = vision_segment(context.checkpoint, request.model_fps, noise, given)
                segments = (vision, *audio.segments(start, done, length))
                positive, negative = (replace(branch, segments=segments) for branch in branches)
                guidance = [text_guidance(request, context.safety_checker, negative)]
            latents, *audio_latents = context.denoise(request, positive, guidance)

            end = min(total, start + length)
            tails = sink.add_chunk(latents, range(overlap, end - start), overlap)
            if audio_latents:
                audio.write(decode_audio(context, *audio_latents), start, done, end)
            done = end
            if context.steering.interrupt and done < total:
                context.stats.changes["stopped_after"] = context.stats.steps
    return Rendered(sink.frames, done, audio.samples, sample_rate=audio.rate)


def _copy_original(plan: VideoPlan, sink: FrameSink, sample: int) -> Tensor:
    """Adds the input video to the result, and returns its last frames as the VAE takes them."""
    request, last_frames = plan.request, deque[Tensor](maxlen=plan.overlap)
    model_size = (request.height, request.width)
    output_size = request.output_size or model_size

    def frames() -> Iterator[Tensor]:
        for frame in plan.videos[0].frames():
            last_frames.append(fit(frame, *output_size))
            yield last_frames[-1][None] / 127.5 - 1

    sink.add(sample, frames())
    return as_vae_input(stretch(frame, *model_size) for frame in last_frames)


class _AudioTrack:
    """The result's audio, filled in place. Positions are computed from frame numbers, so that they cannot drift."""

    def __init__(self, request: VideoRequest, context: CallContext, length: int, total: int) -> None:
        self.request, self.context = request, context
        self.rate = sample_rate_of(context)
        self.samples: Tensor | None = None  # [batch, 2, samples]
        self._gains: Tensor | float = 1.0

        (source,) = request.video
        if request.enable_sound or carries_audio(source):
            self.samples = torch.zeros(request.batch, 2, self._at(total))
            self.samples[..., : self._at(length)] = source_audio(request, source, self.rate, length)

    def _at(self, frame: int) -> int:
        return round(frame / self.request.fps * self.rate)

    def segments(self, start: int, seam: int, length: int) -> list[Segment]:
        """For the chunk from frame `start`. It goes on from the audio before `seam`, if there is an encoder."""
        if self.samples is None or not self.request.enable_sound:
            return []
        hop = samples_per_latent(self.context)
        lead_in = min(self._at(start), _LEVEL_SECONDS * self.rate) // hop  # in latents
        before = self.samples[..., self._at(start) - lead_in * hop : self._at(seam)]
        peaks = before.abs().amax((1, 2), keepdim=True)
        is_audible = peaks > _SILENT_PEAK
        given, self._gains = None, 1.0
        if self.context.sound_tokenizer.encoder is not None and is_audible.any():
            given = encode_audio(self.context, list(before * is_audible))[:, :, lead_in:]
            self._gains = torch.where(is_audible, peaks / _ENCODED_PEAK, 1)
        overlap = self._at(seam) - self._at(start)
        return [audio_segment(self.request, self.context, length, given, overlap)]

    def write(self, decoded: Tensor, start: int, seam: int, end: int) -> None:
        assert self.samples is not None
        offset = self._at(start)
        new = (decoded.float().cpu() * self._gains)[..., self._at(seam) - offset : self._at(end) - offset]
        self.samples[..., self._at(seam) : self._at(seam) + new.shape[-1]] = new.clamp(-1, 1)
