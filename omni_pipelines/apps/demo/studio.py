"""The demo's back end: limits, a session for each visitor, and renders that can be watched and stopped."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from PIL import Image

from omni_pipelines.apps.demo.preview import INTERVAL, Previewer
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.cosmos3.base import Cosmos3Pipeline
from omni_pipelines.diffusion.step_caches.choices import FewerSteps, read_choice


@dataclass(frozen=True)
class DemoLimits:
    """What one visitor may ask for."""

    max_pixels: int = 1024 * 1088
    max_frames: int = 401
    max_steps: int = 100
    max_images: int = 4
    max_prompt_characters: int = 30_000
    queue_size: int = 16

    def __post_init__(self) -> None:
        for limit in fields(self):
            if getattr(self, limit.name) < 1:
                raise ValueError(f"`{limit.name}` should be at least 1 (got {getattr(self, limit.name)}).")

    def check(self, arguments: dict[str, Any]) -> None:
        asked = {
            "pixels": (arguments["width"] * arguments["height"], self.max_pixels),
            "frames": (arguments.get("num_frames", 1), self.max_frames),
            "steps": (arguments["num_inference_steps"], self.max_steps),
            "images": (arguments.get("num_images_per_prompt", 1), self.max_images),
            "characters in the prompt": (len(arguments["prompt"]), self.max_prompt_characters),
            "characters in the negative prompt": (
                len(arguments.get("negative_prompt", "")),
                self.max_prompt_characters,
            ),
        }
        for name, (amount, limit) in asked.items():
            if amount > limit:
                raise ValueError(f"That is {amount:,} {name}, and this demo allows {limit:,}.")


class Progress(NamedTuple):
    status: str
    previews: list[Image.Image] | None = None


class StoppedError(Exception):
    """Aborts a pipeline call. Unlike an interrupt, it also skips the VAE decode."""


@dataclass(eq=False)
class _Render:
    visitor: str
    previewer: Previewer
    stop: threading.Event = field(default_factory=threading.Event)
    latest: Progress | None = None

    def on_step(self, pipeline: Cosmos3Pipeline, step: int, _: Any, tensors: dict[str, Any]) -> None:
        if self.stop.is_set():
            raise StoppedError
        # A safety checker has to see a picture before the visitor does, so with one there are no previews.
        previews = self.previewer(tensors["denoised"]) if pipeline.safety_checker is None else None
        status = f"Step {step + 1} of {pipeline.num_timesteps}"
        if not previews:
            previews = self.latest.previews if self.latest else None
        self.latest = Progress(status, previews)

    def run(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        if self.stop.is_set():
            raise StoppedError
        return pipeline(**arguments, callback_on_step_end=self.on_step, callback_on_step_end_tensor_inputs=["denoised"])


class Studio:
    def __init__(self, pipeline: Cosmos3Pipeline, limits: DemoLimits, step_cache: Any, upsample: Any = True) -> None:
        self.upsample = upsample
        self.limits = limits
        self.sessions = pipeline.sessions
        self.step_cache = read_choice(step_cache, pipeline.transformer.spec.num_hidden_layers)
        self.pipelines: dict[str, Any] = {}
        self.defaults: dict[str, dict[str, Any]] = {}
        for mode in ("image", "video"):
            own = pipeline_class(mode).from_pipe(pipeline)
            own.set_progress_bar_config(disable=True)
            with suppress(ValueError):  # a checkpoint without this mode gets no tab for it
                self.defaults[mode] = own.default_arguments()
                self.pipelines[mode] = own
        self.worker = ThreadPoolExecutor(1)  # the device takes one render at a time
        self.renders: list[_Render] = []  # the one that runs, then those that wait
        self.lock = threading.Lock()

    def render(self, visitor: str, mode: str, given: dict[str, Any], *, cached: bool) -> Iterator[Any]:
        """Yields `Progress`, and at last the output. Closing it stops the render."""
        pipeline = self.pipelines[mode]
        arguments = {name: value for name, value in given.items() if value is not None and value != ""}
        if not str(arguments.get("prompt", "")).strip():
            raise ValueError("Type a prompt first.")
        if not isinstance(arguments.get("image"), Image.Image | None):  # text would be taken for a path
            raise ValueError("The first frame should be an uploaded picture.")
        # The visitor can only switch upsampling on or off, and never names the model that does it.
        arguments["upsample"] = self.upsample if arguments.get("upsample") else False
        if cached and isinstance(self.step_cache, FewerSteps):
            arguments["num_inference_steps"] = self.step_cache.num_inference_steps
        pipeline.check_arguments(**arguments)
        self.limits.check(self.defaults[mode] | arguments)

        render = _Render(visitor, Previewer(pipeline.vae))
        shown = None
        with self.lock:
            if len(self.renders) > self.limits.queue_size:
                raise ValueError("The queue is full. Try again in a moment.")
            self.renders.append(render)
            own = {"session": visitor, "step_cache": self.step_cache if cached else False}
            future = self.worker.submit(render.run, pipeline, arguments | own)
        try:
            while not wait([future], INTERVAL).done:
                if render.stop.is_set():
                    raise StoppedError
                ahead = self.renders.index(render)
                waiting_status = f"Waiting for {ahead} before you" if ahead else "Starting"
                latest = render.latest or Progress(waiting_status)
                if shown is None or latest.status != shown.status:
                    is_new = shown is None or latest.previews is not shown.previews
                    yield latest if is_new else Progress(latest.status)
                    shown = latest
            yield future.result()
        finally:
            render.stop.set()
            self.renders.remove(render)

    def stop(self, visitor: str) -> None:
        for render in list(self.renders):
            if render.visitor == visitor:
                render.stop.set()

    def leave(self, visitor: str) -> None:
        self.stop(visitor)
        # Queue the release behind the visitor's render, which would otherwise reopen the session.
        self.worker.submit(self.sessions.release, visitor)
