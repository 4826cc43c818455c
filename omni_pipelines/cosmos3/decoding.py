"""From a video's finished latents to its output. Frames are gathered, or streamed to files as they are decoded."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from diffusers import Cosmos3AVAEAudioTokenizer
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_models.vae.wan import decode_video
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.outputs import (
    ActionOutput,
    VideoOutput,
    audio_of,
    common_fields,
    require_finite_audio,
    saved_record,
)
from omni_pipelines.cosmos3.safety import check_frames
from omni_pipelines.media.actions import write_actions
from omni_pipelines.media.files import numbered
from omni_pipelines.media.fit import interpolated
from omni_pipelines.media.pixels import to_bytes, to_output
from omni_pipelines.media.write_video import AddFrames, video_writer
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.video_requests import FramesRequest


class Rendered(NamedTuple):
    """A mode's decoded result, before it takes the form of our outputs or of diffusers'."""

    frames: Any
    num_frames: int
    audio: Tensor | None = None  # It fills its last latent, and so is a little longer than the video.
    actions: Tensor | None = None
    sample_rate: int | None = None  # If left out, the audio tokenizer's.


class FrameSink(ExitStack):
    """Takes each sample's frames in order. The files of `save_to` appear only if the `with` block succeeds."""

    def __init__(
        self,
        request: FramesRequest,
        context: CallContext,
        audio: Tensor | None = None,
        sample_rate: int | None = None,
    ) -> None:
        """A file's audio is read only when that is closed, so `audio` on the CPU may be filled until then."""
        super().__init__()
        self.sample_rate = sample_rate or _sample_rate(context, audio)
        self.request, self.context, self.audio = request, context, audio
        self.paths = numbered(request.save_to, request.batch) if request.save_to else []
        self.gathered: list[list[Any]] = [[] for _ in range(request.batch)]
        self.writers: dict[int, AddFrames] = {}

    def add(self, sample: int, chunks: Iterable[Tensor]) -> None:
        """Each chunk is [frames, 3, height, width] in -1..1."""
        checked = map(self._checked, self._at_output_size(chunks))
        with self.context.timed("decode"):
            if self.paths:
                self._write(sample, checked)
            elif self.request.output_type == "pil":
                self.gathered[sample] += [frame for pixels in checked for frame in to_output(pixels, "pil")]
            elif self.request.output_type == "np":
                self.gathered[sample] += [pixels.cpu() for pixels in checked]
            else:
                self.gathered[sample] += checked

    def add_chunk(self, latents: Tensor, wanted: range, overlap: int) -> list[Tensor]:
        """Decodes and adds each sample's `wanted` frames. Returns its last ones, with which its next chunk starts."""
        next_pixels = []
        for sample, video in enumerate(latents):
            last_frames: deque[Tensor] = deque(maxlen=overlap)
            frames = _remembering(last_frames, chain.from_iterable(_decoded(self.context, video)))
            self.add(sample, (frame[None] for frame in islice(frames, wanted.start, wanted.stop)))
            if last_frames:
                next_pixels.append(torch.stack(list(last_frames), 1)[None])
        return next_pixels

    @property
    def frames(self) -> Any:
        """The `frames` of the output."""
        if self.paths:
            return self.paths
        if self.request.output_type == "pil":
            return self.gathered
        every_frame = torch.cat([chunk.to(chunks[-1].device) for chunks in self.gathered for chunk in chunks])
        frames = to_output(every_frame, self.request.output_type)
        return frames.reshape(self.request.batch, -1, *frames.shape[1:])

    def _at_output_size(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        size = self.request.output_size
        for chunk in chunks:
            if size is None or chunk.shape[2:] == size:
                yield chunk
            else:  # A frame at a time, since the output may be many times larger.
                yield from (interpolated(frame, *size).clamp(-1, 1) for frame in chunk.split(1))

    def _checked(self, chunk: Tensor) -> Tensor:
        self.request.stop_if_cancelled()
        return check_frames(self.context.safety_checker, chunk * 0.5 + 0.5)

    def _write(self, sample: int, chunks: Iterable[Tensor]) -> None:
        """A thread encodes each chunk while the next one is decoded. At most one is pending, so memory stays flat."""
        with ThreadPoolExecutor(1, "omni-encoder") as encoder:
            pending = None
            for pixels in chunks:
                frames = to_bytes(pixels)
                if pending is not None:
                    pending.result()
                pending = encoder.submit(self._writer(sample), frames)
            if pending is not None:
                pending.result()

    def _writer(self, sample: int) -> AddFrames:
        if sample not in self.writers:
            audio = audio_of(self.audio, sample, self.sample_rate)
            metadata = self._metadata(sample) if self.request.save_metadata else None
            writer = video_writer(self.paths[sample], self.request.fps, audio, metadata)
            self.writers[sample] = self.enter_context(writer)
        return self.writers[sample]

    def _metadata(self, sample: int) -> str | None:
        return saved_record(self.request.kind, common_fields(self.request, self.context), sample)


def _decoded(context: CallContext, video: Tensor) -> Iterator[Tensor]:
    """It starts within the decode phase, which decides on tiles."""
    yield from decode_video(context.vae, video, tiled=context.room.tiled)


def _remembering(last_frames: deque[Tensor], frames: Iterable[Tensor]) -> Iterator[Tensor]:
    for frame in frames:
        last_frames.append(frame)
        yield frame


def decode_frames(request: FramesRequest, context: CallContext, denoised: Rendered) -> Rendered:
    """Decodes the `frames`, which are latents so far. Any past `num_frames` only filled the last latent."""
    if request.output_type == "latent":
        return denoised
    with FrameSink(request, context, denoised.audio, denoised.sample_rate) as sink:
        for sample, video in enumerate(denoised.frames):
            sink.add(sample, _first_frames(_decoded(context, video), denoised.num_frames))
    return denoised._replace(frames=sink.frames)


def _first_frames(chunks: Iterable[Tensor], count: int) -> Iterator[Tensor]:
    for chunk in chunks:
        if count > 0:
            yield chunk[:count]
        count -= len(chunk)


def decode_audio(context: CallContext, latents: Tensor) -> Tensor:
    """Returns [batch, channels, samples] in -1..1."""
    with context.timed("decode"):
        audio = _decode_audio(context.sound_tokenizer, latents[..., 0, 0])
    require_finite_audio(audio)
    return audio


@apply_forward_hook  # Under model offload, the tokenizer's device is right only after this hook has fetched it.
def _decode_audio(tokenizer: Cosmos3AVAEAudioTokenizer, latents: Tensor) -> Tensor:
    return tokenizer.decode(latents.to(tokenizer.device, tokenizer.dtype))


def video_output(request: FramesRequest, context: CallContext, rendered: Rendered) -> Any:
    frames, num_frames, audio, actions, sample_rate = rendered
    sample_rate = None if audio is None else sample_rate or _sample_rate(context, audio)
    if audio is not None and sample_rate:
        audio = audio[..., : round(num_frames / request.fps * sample_rate)]
    if request.save_to:
        write_actions(actions, [path.with_suffix(ACTIONS_SUFFIX) for path in frames])
    if not request.return_dict:
        return (frames, audio, actions) if request.kind == "action" else (frames, audio)

    fields = common_fields(request, context)
    fields |= {
        "fps": request.fps,
        "sample_rate": sample_rate,
        "pipeline": request.kind,
        "output_type": "file" if request.save_to else request.output_type,
    }
    if request.kind == "action":
        return ActionOutput(frames, audio, actions=actions, **fields)
    return VideoOutput(frames, audio, **fields)


def _sample_rate(context: CallContext, audio: Tensor | None) -> int | None:
    return None if audio is None else context.sound_tokenizer.config.sampling_rate
