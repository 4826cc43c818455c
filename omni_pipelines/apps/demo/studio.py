"""The demo's back end: it checks what visitors ask for, and runs renders that can be watched and stopped."""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.demo.preview import INTERVAL, Previewer
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.cosmos3.provenance import model_changes
from omni_pipelines.diffusion.scheduler import DEFAULT_MAX_TOKENS
from omni_pipelines.diffusion.step_caches.config import FewerSteps, read_step_cache
from omni_pipelines.media.read import read_video
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.recipes import DEFAULT_RECIPE, find_recipe
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.tiers import edit_size, size_like, tier_size, untrained_aspects

_SMALL_RENDERS = 8  # that run at once


class Progress(NamedTuple):
    status: str
    previews: list[Image.Image] | None = None


@dataclass(eq=False)
class _Render:
    visitor: str
    mode: str
    previewer: Previewer
    stop: threading.Event = field(default_factory=threading.Event)
    latest: Progress | None = None

    def on_step(self, pipeline: Cosmos3Pipeline, step: int, _: Any, tensors: dict[str, Any]) -> None:
        # A safety checker has to see an image before the visitor does, so with one there are no previews.
        previews = self.previewer(tensors["denoised"]) if pipeline.safety_checker is None else None
        is_last = step + 1 == pipeline.num_timesteps
        status = "Decoding" if is_last else f"Step {step + 1} of {pipeline.num_timesteps}"
        if not previews:
            previews = self.latest.previews if self.latest else None
        self.latest = Progress(status, previews)

    def run(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        self.latest = Progress("Expanding the prompt" if arguments["upsample"] else "Starting")
        watch = {"callback_on_step_end": self.on_step, "callback_on_step_end_tensor_inputs": ["denoised"]}
        if "mask_image" in arguments:  # Without a size, the pipeline pastes the redrawn part into the image as it is.
            arguments = arguments | {"height": None, "width": None}
        return pipeline(**arguments, **watch, session=self.visitor, cancel=self.stop)


class _Lane:
    """Renders in order of arrival, of which the first `width` run."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.threads = ThreadPoolExecutor(width)
        self.renders: list[_Render] = []

    @property
    def waiting(self) -> int:
        return max(0, len(self.renders) - self.width)

    def status_of(self, render: _Render) -> Progress:
        ahead = self.renders.index(render) - self.width + 1
        return render.latest or Progress(f"Waiting for {ahead} before you" if ahead > 0 else "Starting")


class DemoBackend:
    """Small renders run together, and the engine lets them share passes. Large ones take turns, for their memory."""

    def __init__(self, pipeline: Cosmos3Pipeline, limits: DemoLimits, step_cache: Any, upsample: Any = True) -> None:
        self.upsample = upsample
        self.limits = limits
        self.sessions = pipeline.sessions
        self.transformer = pipeline.transformer
        self.checkpoint = pipeline.checkpoint
        self.step_cache = read_step_cache(step_cache, pipeline.transformer.spec.num_hidden_layers)
        self.pipelines: dict[str, Any] = {}
        self.defaults: dict[str, dict[str, Any]] = {}
        for mode in ("image", "video"):
            own = pipeline_class(mode).from_pipe(pipeline)
            own.set_progress_bar_config(disable=True)
            with suppress(ValueError):  # A checkpoint without this mode gets no tab for it.
                self.defaults[mode] = self._within_limits(own.default_arguments())
                self.pipelines[mode] = own
        if "image" in self.pipelines:
            self.defaults["edit"], self.pipelines["edit"] = self.defaults["image"], self.pipelines["image"]
        self._small, self._large = _Lane(_SMALL_RENDERS), _Lane(1)
        self._lock = threading.Lock()

    def checked(self, mode: str, given: dict[str, Any], *, cached: bool = False) -> dict[str, Any]:
        """The call's arguments, or a `ValueError`. What the page leaves empty takes the value that it started with."""
        filled = {name: value for name, value in given.items() if value is not None and not _is_blank(value)}
        if "prompt" not in filled:
            raise ValueError("Type a prompt first.")
        sized = ("width", "height", "num_frames", "num_inference_steps")
        arguments = {name: self.defaults[mode][name] for name in sized if name in self.defaults[mode]} | filled
        # The visitor can only switch upsampling on or off, and never names the model that does it.
        arguments["upsample"] = self.upsample if arguments.get("upsample") else False
        arguments["step_cache"] = self.step_cache if cached else False
        if cached and isinstance(self.step_cache, FewerSteps):
            arguments["num_inference_steps"] = self.step_cache.num_inference_steps
        self.limits.check(arguments)  # These come first, because they are tighter than the package's own.
        resolve(self.pipelines[mode]._request_class, arguments, self.checkpoint)
        return arguments

    def size_within_limit(self, height: int, width: int) -> tuple[int, int]:
        """For an image that is edited: its own size, or the largest of its shape that the limit allows."""
        scale = min(1.0, math.sqrt(self.limits.max_pixels / (height * width)))
        stride = self.checkpoint.spatial_stride
        rows, columns = (max(1, int(side * scale / stride + 1e-9)) for side in (height, width))
        return rows * stride, columns * stride

    def inpainting_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the pipeline redraws a painted part."""
        return size_like(self.checkpoint, height, width, is_video=False)

    def instruction_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that the model follows instructions at, if the limit allows it."""
        usual = edit_size(height, width)
        return usual if math.prod(usual) <= self.limits.max_pixels else (height, width)

    def edit_sampling(self, is_instruction: bool) -> tuple[int, float]:
        """The usual steps and guidance, which are others for an instruction."""
        usual = dict(self.defaults["edit"])
        if is_instruction:
            usual |= find_recipe(DEFAULT_RECIPE).defaults["edit"]
        return min(usual["num_inference_steps"], self.limits.max_steps), usual["guidance_scale"]

    def extending(self, video: Path, settings: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that add one chunk to a video of ours. Its size and rate replace those on the page."""
        added = arguments["num_frames"] - self.checkpoint.temporal_stride - 1
        if added < 1:
            raise ArgumentError(
                "To extend a video, `num_frames` should be above {}.", self.checkpoint.temporal_stride + 1
            )
        self.limits.check_extended(read_video(video).length() + added)
        followed = {name: settings[name] for name in ("height", "width", "fps")}
        return arguments | followed | {"video": video, "extend_by": added}

    def model_record(self, mode: str) -> dict[str, Any]:
        """What a file that the page saves would record of the model."""
        pipeline = self.pipelines[mode]
        published = pipeline._published
        return model_changes(published, self.transformer, pipeline.vae, pipeline.scheduler) | {
            "model": pipeline.name_or_path,
            "model_digest": published.weights and published.weights.digest,
            "attention_backend": self.transformer.approximate_attention,
        }

    def cautions(self, mode: str, arguments: dict[str, Any]) -> list[str]:
        size = (arguments["height"], arguments["width"], arguments.get("num_frames", 1))
        aspects = untrained_aspects(mode, self.checkpoint, *size, has_image=arguments.get("image") is not None)
        return [f"This model is not made for {aspect.replace('`', '')}. Expect a poor result." for aspect in aspects]

    def render(self, visitor: str, mode: str, arguments: dict[str, Any]) -> Iterator[Any]:
        """Yields `Progress`, and at last the output or an `InterruptedError`. Closing it stops the render."""
        pipeline = self.pipelines[mode]
        render = _Render(visitor, mode, Previewer(pipeline.vae))
        lane = self._small if self._can_share_passes(arguments) else self._large
        with self._lock:
            has_to_wait = len(lane.renders) >= lane.width
            if has_to_wait and self._small.waiting + self._large.waiting >= self.limits.queue_size:
                raise ValueError("The queue is full. Try again in a moment.")
            lane.renders.append(render)
            future = lane.threads.submit(render.run, pipeline, arguments)
        try:
            shown = None
            while not future.done():
                if render.stop.is_set():
                    raise InterruptedError
                latest = lane.status_of(render)
                if shown is None or latest.status != shown.status:
                    is_new = shown is None or latest.previews is not shown.previews
                    yield latest if is_new else Progress(latest.status)
                    shown = latest
                wait([future], INTERVAL)
            yield future.result()
        finally:
            render.stop.set()
            lane.renders.remove(render)

    def stop(self, visitor: str, mode: str) -> None:
        for render in (*self._small.renders, *self._large.renders):
            if (render.visitor, render.mode) == (visitor, mode):
                render.stop.set()

    def leave(self, visitor: str) -> None:
        for mode in self.pipelines:
            self.stop(visitor, mode)
        self.sessions.release(visitor)

    def _can_share_passes(self, arguments: dict[str, Any]) -> bool:
        frames, height, width = self.checkpoint.latent_grid(
            arguments.get("num_frames", 1), arguments["height"], arguments["width"]
        )
        tokens_per_sample = frames * height * width // self.transformer.spec.latent_patch_size**2
        rows = 2 * arguments.get("num_images_per_prompt", 1)  # with guidance
        return rows * tokens_per_sample <= DEFAULT_MAX_TOKENS // 2

    def _within_limits(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The page must not start with values that it would refuse."""
        limits, shape = self.limits, (defaults["height"], defaults["width"])
        sizes = [shape, tier_size(480, *shape), tier_size(256, *shape), (limits.largest_square,) * 2]
        height, width = next(size for size in sizes if size[0] * size[1] <= limits.max_pixels)
        changed = {"height": height, "width": width}
        changed["num_inference_steps"] = min(defaults["num_inference_steps"], limits.max_steps)
        if "num_frames" in defaults:
            changed["num_frames"] = min(defaults["num_frames"], limits.most_frames(self.checkpoint))
        return defaults | changed


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()
