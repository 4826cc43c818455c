"""Takes decoded frames as they come, and either gathers them for the output or streams them to files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from omni_models.wan_vae import decode_clip
from omni_pipelines.cosmos3.inputs.clip_requests import ClipRequest
from omni_pipelines.cosmos3.loop.call import Call
from omni_pipelines.cosmos3.results.outputs import ActionOutput, Rendered, VideoOutput, sound_of, write_actions
from omni_pipelines.cosmos3.results.safety import check_frames
from omni_pipelines.media.files import ACTIONS_SUFFIX, numbered
from omni_pipelines.media.metadata import metadata_json
from omni_pipelines.media.pixels import to_bytes, to_output
from omni_pipelines.media.write_video import AddFrames, video_writer


class Delivery(ExitStack):
    """The files of `save_to` appear only if the block that fills them succeeds."""

    def __init__(self, call: Call[ClipRequest], audio: Tensor | None = None) -> None:
        super().__init__()
        self.call, self.audio = call, audio
        self.paths = numbered(call.request.save_to, call.request.batch) if call.request.save_to else []
        self.gathered: list[list[Any]] = [[] for _ in range(call.request.batch)]
        self.writers: dict[int, AddFrames] = {}

    def add(self, sample: int, chunks: Iterable[Tensor]) -> None:
        """Chunks of [frames, 3, height, width] in -1..1, in order."""
        checked = (check_frames(self.call.pipeline.safety_checker, chunk * 0.5 + 0.5) for chunk in chunks)
        with self.call.timed("decode"):
            if self.paths:
                self._write(sample, checked)
            elif self.call.request.output_type == "pil":
                self.gathered[sample] += [frame for pixels in checked for frame in to_output(pixels, "pil")]
            else:
                self.gathered[sample] += checked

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

    @property
    def frames(self) -> Any:
        if self.paths or self.call.request.output_type == "pil":
            return self.paths or self.gathered
        every_frame = torch.cat([chunk for chunks in self.gathered for chunk in chunks])
        frames = to_output(every_frame, self.call.request.output_type)
        return frames.reshape(len(self.gathered), -1, *frames.shape[1:])

    def _writer(self, sample: int) -> AddFrames:
        if sample not in self.writers:
            request, record = self.call.request, self.call.record()
            sound = sound_of(self.audio, sample, _sample_rate(self.call, self.audio))
            settings, attention = record["settings"][sample], self.call.stats.approximate_attention
            metadata = metadata_json(request.kind, record["model"], settings, record["cache"], attention)
            writer = video_writer(self.paths[sample], request.fps, sound, metadata if request.save_metadata else None)
            self.writers[sample] = self.enter_context(writer)
        return self.writers[sample]


def deliver(call: Call[ClipRequest], latents: Tensor, audio: Tensor | None) -> Any:
    """The `frames` of an output, from finished latents."""
    if call.request.output_type == "latent":
        return latents
    with Delivery(call, audio) as delivery:
        for sample, clip in enumerate(latents):
            delivery.add(sample, decode_clip(call.pipeline.vae, clip))
    return delivery.frames


def clip_output(call: Call[ClipRequest], rendered: Rendered) -> Any:
    """The end of a call."""
    request, (frames, num_frames, audio, actions) = call.request, rendered
    call.pipeline.maybe_free_model_hooks()
    if audio is not None and (rate := _sample_rate(call, audio)):
        audio = audio[..., : round(num_frames / request.fps * rate)]
    if request.save_to:
        write_actions(actions, [path.with_suffix(ACTIONS_SUFFIX) for path in frames])
    if not request.return_dict:
        return (frames, audio, actions) if request.kind == "action" else (frames, audio)
    output_type = "file" if request.save_to else request.output_type
    facts: dict[str, Any] = call.record() | {"fps": request.fps, "sample_rate": _sample_rate(call, audio)}
    facts |= {"pipeline": request.kind, "output_type": output_type}
    if request.kind == "action":
        return ActionOutput(frames, audio, actions=actions, **facts)
    return VideoOutput(frames, audio, **facts)


def _sample_rate(call: Call[ClipRequest], audio: Tensor | None) -> int | None:
    return None if audio is None else call.pipeline.sound_tokenizer.config.sampling_rate
