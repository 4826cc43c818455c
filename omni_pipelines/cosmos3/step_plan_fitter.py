"""Fits a step plan to a pipeline's calls: one exact run of each prompt, and then one short run of them all in step."""

import threading
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypedDict

import torch
from torch import Tensor

from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.diffusion.planned_state import PlannedSegment
from omni_pipelines.diffusion.segment_state import SegmentState
from omni_pipelines.diffusion.solvers.schedule import require_replaceable
from omni_pipelines.diffusion.step_caches.config import to_json
from omni_pipelines.diffusion.step_plans.fitting import Steps, choose_steps, fit_jump
from omni_pipelines.diffusion.step_plans.jumps import count_terms
from omni_pipelines.diffusion.step_plans.step_plan import Jump, StepPlan, planned_settings
from omni_pipelines.diffusion.step_plans.traces import Trace, Tracer, gram_of, sketch
from omni_pipelines.media.public_names import source_name
from omni_pipelines.spec.arguments import parsed, whole
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.values import Prompt

_NOT_FOR_FITTING = (
    *("step_cache", "guider", "judge", "generator", "latents"),
    *("cancel", "callback_on_step_end", "save_to"),
)


class _ExactRun(TypedDict):
    traces: dict[str, Trace]  # for each kind of latents that is denoised
    sigmas: list[float]  # of each step
    guided_passes: list[int]  # that guidance adds to each step


class StepPlanFitter:
    """`StepPlanFitter(pipe, prompts).fit(24)` gives a plan of 24 passes, to use as a call's `step_cache`."""

    def __init__(
        self,
        pipeline: ModePipeline,
        prompts: Sequence[Prompt],
        *,
        seed: int = 0,
        store: MutableMapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        """Nothing runs yet.

        Args:
            prompts: Like those that you will render. A dozen will do for images, and three for videos.
            seed: That of the first prompt. The others count up from it.
            store: Where finished runs are kept. A fitter with the same store and arguments goes on from there.
            arguments: Those of a call, in any mode but worlds. The plan is for their schedule and guidance. Input
                files are shared by all prompts.
        """
        if not isinstance(pipeline, ModePipeline) or pipeline.checkpoint.world is not None:
            raise ArgumentError("`pipeline` should be an image, video, transfer or action pipeline.")
        if not isinstance(prompts, list | tuple) or not prompts:
            raise ArgumentError("`prompts` should be a list of one or more prompts.")
        require_within("plan_prompts", len(prompts), Message("`prompts`"))
        if given := [name for name in _NOT_FOR_FITTING if arguments.get(name) is not None]:
            raise ArgumentError("`{}` does not go with fitting a step plan.", given[0])
        if pipeline.transformer.ranks is not None:
            raise ArgumentError("Fit a step plan without `parallel`. It can then be used with it.")
        require_replaceable(pipeline.scheduler)

        self._pipeline = type(pipeline).from_pipe(pipeline)
        self._pipeline.set_progress_bar_config(disable=True)
        self._progress_bar = pipeline.progress_bar
        self._store = {} if store is None else store
        exact = arguments | {"step_cache": False, "guider": False}
        self._plans = [pipeline.plan(prompt, **exact, seed=seed + index) for index, prompt in enumerate(prompts)]
        require_within("plan_steps", self._plans[0].request.num_inference_steps, Message("`num_inference_steps`"))

    def fit(self, passes: int) -> dict[str, Any]:
        """A plan of at most so many forward passes for each sample, as a step-cache file holds it.

        A step takes one pass, and with guidance two. Plans of several sizes share the exact runs. In a call with a
        plan, callbacks see only the steps that run.
        """
        if (passes := parsed("passes", whole, passes)) < 1:
            raise ArgumentError("`passes` should be at least 1 (got {}).", passes)
        if (key := f"plan-{passes}") not in self._store:
            self._store[key] = to_json(self._fit(passes))
        return self._store[key]

    def run_exact(self, index: int, *, decodes: bool = True) -> Any:
        """Traces one prompt, and returns its output. `fit` does this for the prompts that have no trace yet."""
        plan = self._plans[index]
        total = plan.steps // plan.chunks
        tracers: dict[str, Tracer] = defaultdict(Tracer)
        passes = [0]

        def trace_step(context: CallContext) -> None:
            if context.stats.steps > total:  # The first chunk of a long video stands for all.
                return
            segments = [segment for segment in context.steering.segments if segment.is_denoised]
            for segment in segments:
                _trace(segment, tracers[segment.kind])
            passes.append(context.stats.passes_run // plan.request.batch)
            if context.stats.steps == total:
                self._store[f"exact-{index}"] = _ExactRun(
                    traces={one.kind: tracers[one.kind].finish(one.free_part(one.latents)) for one in segments},
                    sigmas=context.steering.scheduler.sigmas[-total - 1 : -1].tolist(),
                    guided_passes=[after - before - 1 for before, after in pairwise(passes)],
                )

        return self._run(plan, trace_step, stop_after=None if decodes else total)

    def _fit(self, passes: int) -> StepPlan:
        indexes = range(len(self._plans))
        for index in self._progress_bar([index for index in indexes if f"exact-{index}" not in self._store]):
            self.run_exact(index, decodes=False)
        runs: list[_ExactRun] = [self._store[f"exact-{index}"] for index in indexes]

        first = runs[0]
        grams = [torch.cat([run["traces"][kind]["gram"] for run in runs]) for kind in first["traces"]]
        if not all(gram.isfinite().all() for gram in grams):
            raise FloatingPointError("An exact run gave NaN or infinite latents, so no step plan can be fitted.")
        steps = choose_steps(grams, first["guided_passes"], passes)
        return self._fit_weights(self._without_weights(steps, first), runs)

    def _without_weights(self, steps: Steps, run: _ExactRun) -> StepPlan:
        jumps = []
        for (step, guided), count in zip(steps, count_terms([guided for _, guided in steps]), strict=True):
            zeros = {kind: [0.0] * count for kind in run["traces"]}
            jumps.append(Jump.check({"step": step, "sigma": run["sigmas"][step], "guided": guided, "weights": zeros}))
        pipeline, request = self._pipeline, self._plans[0].request
        return StepPlan(
            mode=request.kind,
            model=source_name(pipeline.name_or_path or ""),
            model_digest=pipeline.weights_digest,
            scheduler=type(pipeline.scheduler).__name__,
            settings=planned_settings(request),
            jumps=jumps,
        )

    def _fit_weights(self, draft: StepPlan, runs: Sequence[_ExactRun]) -> StepPlan:
        """Each prompt's call has a thread. They take turns to step, and meet after each step to fit its jump."""
        ends = [*(jump.step for jump in draft.jumps[1:]), -1]
        waiting: dict[int, list[PlannedSegment]] = {}  # by the prompt's index
        fitted: list[Jump] = []

        def fit_next_jump() -> None:
            number, weights = len(fitted), {}
            for place, kind in enumerate(draft.kinds):
                segments = [waiting[index][place] for index in range(len(runs))]
                targets = [run["traces"][kind]["latents"][:, ends[number]] for run in runs]
                weights[kind] = fit_jump(torch.cat(list(map(_jump_gram, segments, targets))))
                for segment in segments:
                    segment.jump_again(weights[kind])
            fitted.append(Jump.check(dict(draft.jumps[number]) | {"weights": weights}))
            progress.update()

        meeting = threading.Barrier(len(runs), fit_next_jump)
        turn = threading.Lock()  # So the memory is that of one call, and an offload is not disturbed.

        def run(index: int) -> None:
            def meet(context: CallContext) -> None:
                segments: Any = context.steering.segments
                waiting[index] = [segment for segment in segments if segment.is_denoised]
                turn.release()
                try:
                    meeting.wait()
                finally:
                    turn.acquire()

            try:
                with turn, suppress(threading.BrokenBarrierError):  # The call that broke it has the cause.
                    self._run(replace(self._plans[index], step_cache=draft), meet, stop_after=len(draft.jumps))
            except BaseException:
                meeting.abort()
                raise

        with self._progress_bar(total=len(draft.jumps)) as progress, ThreadPoolExecutor(len(runs)) as pool:
            try:
                list(pool.map(run, range(len(runs))))
            finally:
                meeting.abort()  # After Ctrl-C, this ends the calls.
        return draft.model_copy(update={"jumps": fitted})

    def _run(self, plan: Plan[Any], after_step: Callable[[CallContext], None], stop_after: int | None) -> Any:
        """Returns the call's output, or None if it was stopped before its decode."""
        contexts: list[CallContext] = []

        def callback(*_: Any) -> None:
            (context,) = contexts
            after_step(context)
            if context.stats.steps == stop_after:
                raise _EnoughStepsError

        watched = replace(plan, request=plan.request.model_copy(update={"callback_on_step_end": callback}))
        with suppress(_EnoughStepsError):
            return self._pipeline._generate(self._pipeline._mode().generate, watched, contexts.append)
        return None


class _EnoughStepsError(Exception):
    """Ends a call whose result is not needed."""


def _trace(segment: SegmentState, tracer: Tracer) -> None:
    velocity, guidance = segment.predictions()
    free_guidance = None if guidance is None else segment.free_part(guidance)
    tracer.add(segment.free_part(segment.previous_latents), segment.free_part(velocity), free_guidance)


def _jump_gram(segment: PlannedSegment, target: Tensor) -> Tensor:
    return gram_of([*(sketch(segment.free_part(term)) for term in segment.history.terms), target])
