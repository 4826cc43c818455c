"""A pipeline's way between pixels and latents, for users who mix or interpolate those."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_models.vae.wan import decode_images, decode_video, encode_video
from omni_pipelines.cosmos3.conditioning.frames import frames_on_grid
from omni_pipelines.cosmos3.outputs import ImageOutput, VideoOutput
from omni_pipelines.cosmos3.safety import check_frames
from omni_pipelines.diffusion.noise import Noise
from omni_pipelines.media.fit import as_vae_input, fit
from omni_pipelines.media.pixels import to_output
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.inputs import images_in, is_image, videos_in
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.spec.requests import ImageRequest, Request
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.video_requests import VideoRequest


class LatentMethods:
    """Latents are float32 [batch, channels, frames, height, width], as `output_type="latent"` gives them."""

    transformer: Any
    vae: Any
    safety_checker: Any
    name_or_path: Any
    _execution_device: Any

    @property
    def checkpoint(self) -> Checkpoint:
        raise NotImplementedError

    @property
    def _request_class(self) -> type[Request] | None:
        """None for the class that serves several modes."""
        return None

    def encode(self, media: Any, *, height: int | None = None, width: int | None = None) -> Tensor:
        """The latents of images or videos. A list of images is a batch for an image pipeline, and else a video.

        Args:
            height: With `width`, the size to scale and crop to. If left out, the input's own, rounded down.
        """
        checkpoint = self.checkpoint
        stride, clips = checkpoint.spatial_stride, self._videos_in(media)
        shapes = {(*clip.size, clip.length(at_most=limit("frames") + 1)) for clip in clips}
        if len({shape[2:] if height and width else shape for shape in shapes}) != 1:
            raise ArgumentError("`media` should have one size and one length. `height` and `width` give it one size.")
        own_height, own_width, length = shapes.pop()
        require_within("frames", length, Message("`media`"))
        size = {"height": height or max(stride, own_height // stride * stride)}
        size["width"] = width or max(stride, own_width // stride * stride)
        request = resolve(ImageRequest, {"prompt": [""] * len(clips), **size}, checkpoint.for_any_mode())
        request.require_room(request.height, request.width, length)
        count = frames_on_grid(checkpoint, length, "`media`", round_up=False)

        def encoded(clip: VideoReader) -> Tensor:
            frames = (fit(frame, request.height, request.width) for frame in islice(clip.frames(), count))
            return encode_video(self.vae, as_vae_input(frames))

        with self.transformer.weights_lock.using():
            return torch.cat([encoded(clip) for clip in clips])

    def decode(self, latents: Tensor, *, output_type: str = "pil", fps: float | None = None) -> Any:
        """An `ImageOutput` for latents of one frame, and otherwise a `VideoOutput` at `fps` or the usual rate."""
        channels = self.transformer.spec.latent_channel
        if not isinstance(latents, Tensor) or latents.ndim != 5 or latents.shape[1] != channels or not latents.numel():
            got = list(latents.shape) if isinstance(latents, Tensor) else type(latents).__name__
            raise ArgumentError(
                "`latents` should be a tensor [batch, {}, frames, height, width] (got {}).", channels, got
            )
        if output_type not in ("pil", "np", "pt"):
            raise ArgumentError("`output_type` should be 'pil', 'np' or 'pt' (got {!r}).", output_type)
        is_video, checkpoint = latents.shape[2] > 1, self.checkpoint
        if fps is not None and not is_video:
            raise ArgumentError("`fps` goes with the latents of a video, and these have one frame.")
        height, width = (side * checkpoint.spatial_stride for side in latents.shape[3:])
        frames = (latents.shape[2] - 1) * checkpoint.temporal_stride + 1
        arguments = {"prompt": [""] * len(latents), "negative_prompt": "", "fps": fps, "num_frames": frames}
        request = resolve(VideoRequest, arguments | {"height": height, "width": width}, checkpoint.for_any_mode())

        with self.transformer.weights_lock.using():
            if is_video:
                samples = [torch.cat(list(decode_video(self.vae, clip))) for clip in latents]
            else:
                samples = list(decode_images(self.vae, latents).split(1))
            pixels = to_output(
                torch.cat([check_frames(self.safety_checker, x * 0.5 + 0.5) for x in samples]), output_type
            )
        if not is_video:
            return ImageOutput(pixels, model=self.name_or_path)
        if output_type == "pil":
            clips = [pixels[start : start + frames] for start in range(0, len(pixels), frames)]
        else:
            clips = pixels.reshape(len(latents), frames, *pixels.shape[1:])
        return VideoOutput(clips, fps=request.fps, model=self.name_or_path, output_type=output_type)

    def noise(
        self, seed: Any, *, height: int | None = None, width: int | None = None, num_frames: int | None = None
    ) -> Tensor:
        """The noise that a seed, or each of a list, starts from. Pass it, or a mix of several, as `latents`."""
        request_class = self._request_class
        if request_class is not ImageRequest and request_class is not VideoRequest:
            raise NotImplementedError("`noise` is for Cosmos3ImagePipeline and Cosmos3VideoPipeline.")
        if seed is None:
            raise ArgumentError("`seed` is required.")
        count = len(seed) if np.ndim(seed) else 1
        arguments = {"prompt": [""] * count, "negative_prompt": "", "seed": seed, "num_frames": num_frames}
        checkpoint = self.checkpoint
        request: Any = resolve(request_class, arguments | {"height": height, "width": width}, checkpoint)
        frames = getattr(request, "num_frames", 1)
        frames = frames_on_grid(checkpoint, frames, "`num_frames`", round_up=request.rules.rounds_frames_up)
        shape = (self.transformer.spec.latent_channel, *checkpoint.latent_grid(frames, request.height, request.width))
        return Noise(request, self._execution_device, None).draw(shape)

    def _videos_in(self, media: Any) -> list[VideoReader]:
        is_list = isinstance(media, list | tuple)
        if is_list and not media:
            raise ArgumentError("`media` is empty.")
        if is_image(media[0] if is_list else media) and (not is_list or self._request_class is ImageRequest):
            return [FramesInMemory([read_image(picture, "media")]) for picture in images_in(media)]
        return [read_video(clip, "media") for clip in videos_in(media)]
