"""The demo's back end: it plans what visitors ask for, and submits renders that can be watched and stopped."""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from omni_pipelines import (
    CallFuture,
    Cosmos3ImagePipeline,
    Cosmos3Pipeline,
    Cosmos3VideoPipeline,
    ImageOutput,
    Plan,
    VideoOutput,
    step_cache_settings,
)
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.previews import INTERVAL, Previewer
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.recipes import DEFAULT_RECIPE, find_recipe
from omni_pipelines.spec.tiers import edit_size, tier_size

Pipeline = Cosmos3ImagePipeline | Cosmos3VideoPipeline
Output = ImageOutput | VideoOutput

_PIPELINES: dict[str, type[Pipeline]] = {"image": Cosmos3ImagePipeline, "video": Cosmos3VideoPipeline}
_ANY_PROMPTS = {"prompt": "any", "negative_prompt": ""}  # for a plan that is only looked at


class Progress(NamedTuple):
    status: str
    previews: list[Image.Image] | None = None


class _Render(NamedTuple):
    visitor: str
    mode: str
    future: CallFuture

    @property
    def is_waiting(self) -> bool:
        return not (self.future.running() or self.future.done())


class DemoBackend:
    """A mode is a tab of the page: "image", "video" or "edit". The engine decides which renders run together."""

    def __init__(self, pipeline: Cosmos3Pipeline, limits: DemoLimits, step_cache: Any, upsample: Any = True) -> None:
        self.upsample = upsample
        self.limits = limits
        self.sessions = pipeline.sessions
        self.transformer = pipeline.transformer
        self.checkpoint = pipeline.checkpoint
        self.pipelines = _pipelines_by_mode(pipeline)
        self.defaults = {mode: self._within_limits(pipe.default_arguments()) for mode, pipe in self.pipelines.items()}

        if (record := step_cache_settings(step_cache, pipeline)) is None:
            raise ArgumentError("`step_cache` should name what the page's switch turns on, such as 'seacache'.")
        self.cache_record = record  # as saved files hold it
        self.cached_modes = [record["plan"]["mode"]] if "plan" in record else list(self.pipelines)
        self._step_cache = self._checked_step_cache(step_cache)
        self._renders: list[_Render] = []  # in order of arrival
        self._lock = threading.Lock()

    def _checked_step_cache(self, step_cache: Any) -> Any:
        mode = self.cached_modes[0]
        if mode not in self.pipelines:
            raise ArgumentError("The step plan in `step_cache` is for {}, which the demo does not make.", mode)
        plan = self.pipelines[mode].plan(**_ANY_PROMPTS, step_cache=step_cache)
        if "plan" in self.cache_record and plan.request.num_inference_steps > self.limits.max_steps:
            raise ArgumentError("The step plan in `step_cache` is for more steps than this demo allows.")
        return plan.step_cache

    # Planning

    def arguments(self, mode: str, given: Mapping[str, Any], *, cached: bool = False) -> dict[str, Any]:
        """The call's arguments. What the page leaves empty takes the value that it started with."""
        filled = {name: value for name, value in given.items() if not _is_blank(value)}
        if "prompt" not in filled:
            raise ValueError("Type a prompt first.")
        defaults = self.defaults[mode]
        usual: dict[str, Any] = {name: defaults[name] for name in ("width", "height", "num_frames") if name in defaults}
        usual["num_inference_steps"] = self.usual_steps(mode, cached=cached)
        arguments = usual | filled
        # The visitor can only switch upsampling on or off, and never names the model that does it.
        arguments["upsample"] = self.upsample if arguments.get("upsample") else False
        arguments["step_cache"] = self._step_cache if cached else False
        return arguments

    def plan(self, mode: str, arguments: dict[str, Any], visitor: str | None = None) -> Plan[Any]:
        """The plan of a render that is within the limits, or a `ValueError`."""
        self.limits.check_arguments(arguments)
        if "mask_image" in arguments:  # Without a size, the pipeline pastes the redrawn part into the image as it is.
            arguments = arguments | {"height": None, "width": None}
        plan = self.pipelines[mode].plan(**arguments, session=visitor)
        self.limits.check_plan(plan)
        return plan

    def plan_of_numbers(self, mode: str, numbers: Mapping[str, int | None]) -> Plan[Any]:
        """For the size and the counts alone, whatever the prompts will be."""
        return self.plan(mode, self.arguments(mode, {**numbers, **_ANY_PROMPTS}) | _ANY_PROMPTS)

    def extending(self, video: Path, settings: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that add one chunk to a video of ours. Its size and rate replace those on the page."""
        overlap = self.checkpoint.temporal_stride + 1
        if arguments["num_frames"] <= overlap:
            raise ArgumentError("To extend a video, `num_frames` should be above {}.", overlap)
        followed = {name: settings[name] for name in ("height", "width", "fps")}
        return arguments | followed | {"video": video, "extend_by": arguments["num_frames"] - overlap}

    @property
    def tuned(self) -> dict[str, Any]:
        """The defaults that the step cache brings. Fewer steps and a step plan have some."""
        return self.cache_record["settings"] if self.cache_record["method"] in ("steps", "plan") else {}

    def usual_steps(self, mode: str, cached: bool, is_instruction: bool = False) -> int:
        return min(self._usual(mode, cached, is_instruction)["num_inference_steps"], self.limits.max_steps)

    def usual_guidance(self, mode: str, cached: bool, is_instruction: bool = False) -> float | None:
        """None if the pipeline has a guider, which does the guidance itself."""
        if self.pipelines[mode].guider is not None:
            return None
        return self._usual(mode, cached, is_instruction)["guidance_scale"]

    def size_within_limit(self, height: int, width: int) -> tuple[int, int]:
        """For an image that is edited: its own size, or the largest of its shape that the limit allows."""
        return self.limits.size_within(height, width, self.checkpoint.spatial_stride)

    def instruction_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that the model follows instructions at, if the limit allows it."""
        usual = edit_size(height, width)
        return usual if math.prod(usual) <= self.limits.max_pixels else (height, width)

    def _usual(self, mode: str, cached: bool, is_instruction: bool) -> dict[str, Any]:
        for_instructions = find_recipe(DEFAULT_RECIPE).defaults["edit"] if is_instruction else {}
        return {**self.defaults[mode], **for_instructions, **(self.tuned if cached else {})}

    def _within_limits(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The page must not start with values that it would refuse."""
        limits = self.limits
        shape = (defaults["height"], defaults["width"])
        sizes = [shape, tier_size(480, *shape), tier_size(256, *shape), (limits.largest_square,) * 2]
        height, width = next(size for size in sizes if math.prod(size) <= limits.max_pixels)
        changed = {"height": height, "width": width}
        changed["num_inference_steps"] = min(defaults["num_inference_steps"], limits.max_steps)
        if "num_frames" in defaults:
            changed["num_frames"] = min(defaults["num_frames"], limits.most_frames(self.checkpoint))
        return defaults | changed

    # Rendering

    def render(self, mode: str, plan: Plan[Any]) -> Iterator[Progress | Output]:
        """Yields `Progress`, and at last the output or an `InterruptedError`. Closing it stops the render."""
        render = self._submit(mode, plan)
        future = render.future
        previewer = Previewer(self.pipelines[mode])
        try:
            shown = None
            while not future.done():
                status = self._status_of(render)
                if status != shown:
                    yield Progress(status, previewer(future.denoised()))
                    shown = status
                wait([future], INTERVAL)
            if future.cancelled():
                raise InterruptedError
            yield future.result()
        finally:
            future.cancel()
            with self._lock:
                self._renders.remove(render)

    def stop(self, visitor: str, mode: str) -> None:
        for render in self._renders.copy():
            if (render.visitor, render.mode) == (visitor, mode):
                render.future.cancel()

    def leave(self, visitor: str) -> None:
        futures = [render.future for render in self._renders.copy() if render.visitor == visitor]
        for future in futures:
            future.cancel()
        wait(futures)  # A render that has not stopped yet would open the session again.
        self.sessions.release(visitor)

    def _submit(self, mode: str, plan: Plan[Any]) -> _Render:
        with self._lock:
            waiting = sum(other.is_waiting for other in self._renders)
            render = _Render(plan.request.session, mode, self.pipelines[mode].submit(plan))
            if render.is_waiting and waiting >= self.limits.queue_size:
                render.future.cancel()
                raise ValueError("The queue is full. Try again in a moment.")
            self._renders.append(render)
        return render

    def _status_of(self, render: _Render) -> str:
        if render.is_waiting:
            with self._lock:
                earlier = self._renders[: self._renders.index(render)]
            return f"Waiting for {1 + sum(other.is_waiting for other in earlier)} before you"
        plan = render.future.plan
        step = round(render.future.progress * plan.steps)
        if step == 0:
            return "Expanding the prompt" if plan.request.upsample else "Starting"
        return "Decoding" if step == plan.steps else f"Step {step} of {plan.steps}"


def _pipelines_by_mode(source: Cosmos3Pipeline) -> dict[str, Pipeline]:
    """A checkpoint gets no tab for a mode that it lacks."""
    pipelines = {mode: kind.from_pipe(source) for mode, kind in _PIPELINES.items() if source.checkpoint.supports(mode)}
    if not pipelines:
        raise ValueError("The demo makes images and videos, and this checkpoint was trained for neither.")
    for pipeline in pipelines.values():
        pipeline.set_progress_bar_config(disable=True)
    if "image" in pipelines:
        pipelines["edit"] = pipelines["image"]
    return pipelines


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
