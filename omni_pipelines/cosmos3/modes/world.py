"""NVIDIA's causal Sim checkpoints, which make a video a chunk at a time from actions or a control video."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import islice
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.decoding import FrameSink, Rendered, video_output
from omni_pipelines.cosmos3.pipeline import ModePipeline
from omni_pipelines.cosmos3.plan import Mode
from omni_pipelines.cosmos3.signatures import call_arguments, with_hints
from omni_pipelines.cosmos3.worlds.plan import WorldPlan, plan_start, plan_world
from omni_pipelines.cosmos3.worlds.rollout import Advanced, Drive, advance, begin
from omni_pipelines.cosmos3.worlds.world import World, step_together
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.media.read import read_image
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.requests import OutputType
from omni_pipelines.spec.values import Prompt
from omni_pipelines.spec.world_request import WorldRequest

if TYPE_CHECKING:
    from omni_pipelines.cosmos3.worlds.gym_env import WorldEnv


class Cosmos3WorldPipeline(ModePipeline):
    """A world model. Calling it gives a whole rollout, and `start` gives a world to step and fork."""

    _loads_world_models = True

    @classmethod
    def _mode(cls) -> Mode[WorldPlan]:
        return Mode(WorldRequest, plan_world, generate_world)

    @with_hints
    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        image: Any = None,
        actions: Any = None,
        normalized: bool = False,
        domain_name: str | Sequence[str] | None = None,
        controls: Mapping[str, Any] | None = None,
        num_frames: int | None = None,
        fps: float | None = None,
        height: int | None = None,
        width: int | None = None,
        resolution: int | str | None = None,
        aspect_ratio: str | None = None,
        num_inference_steps: int | None = None,
        window_frames: int | None = None,
        sink_frames: int | None = None,
        num_videos_per_prompt: int = 1,
        judge: JudgeFunction | None = None,
        best_of: int | None = None,
        seed: int | Sequence[int] | None = None,
        recipe: str = "nvidia",
        lora: Mapping[str, float] | None = None,
        session: str | None = None,
        cache_salt: str | None = None,
        use_system_prompt: bool | None = None,
        output_type: OutputType = "pil",
        save_to: PathLike | None = None,
        save_metadata: bool = True,
        return_dict: bool = True,
        cancel: Event | None = None,
        callback_on_step_end: Callable[..., dict[str, Any] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> Any:
        """Make a rollout for each prompt. Arguments not listed here are those of `Cosmos3VideoPipeline`.

        Args:
            image: The first frame. If left out, it is generated from the prompt.
            actions: A row for each frame after the first: [rows, width], or that for each prompt, as a tensor, array,
                list or JSON file. If left out, the world stands still.
            normalized: The rows are normalized already. Otherwise the checkpoint's statistics are applied to them.
            domain_name: The embodiment, such as "camera_pose", or a list with one for each row.
            controls: For Sim-Transfer, in place of `image` and `actions`: one video, as in {"depth": "depth.mp4"}.
            num_frames: Stop after this many frames. If left out, as many as the actions or the control give.
            num_inference_steps: For each chunk: the checkpoint's four, or two as in SGLang's default for Sim-Bimanual.
            window_frames: The latent frames that a new one sees, with the sinks and itself.
            sink_frames: The first latent frames, which never leave the window.
            callback_on_step_end: It is called for each sample, with the latents of the current chunk.

        Returns:
            A `VideoOutput`, or `(frames, None)` without `return_dict`.
        """
        return self._call(self._mode(), call_arguments(locals()))

    @with_hints
    def start(
        self,
        prompt: Prompt,
        *,
        image: Any = None,
        normalized: bool = False,
        domain_name: str | None = None,
        controls: Mapping[str, Any] | None = None,
        num_frames: int | None = None,
        fps: float | None = None,
        height: int | None = None,
        width: int | None = None,
        resolution: int | str | None = None,
        aspect_ratio: str | None = None,
        num_inference_steps: int | None = None,
        window_frames: int | None = None,
        sink_frames: int | None = None,
        seed: int | None = None,
        lora: Mapping[str, float] | None = None,
        session: str | None = None,
        cache_salt: str | None = None,
        use_system_prompt: bool | None = None,
        output_type: OutputType = "pil",
        record: bool = True,
    ) -> World:
        """A world at its first frame. Arguments not listed here are those of a call.

        Args:
            controls: The control's first frame, as in {"depth": image}. Each step then takes its next frames.
            num_frames: With `controls`, the length that the prompt states. The world may go on past it.
            output_type: The form of each step's frames. With "latent" nothing is decoded, and so nothing can be saved.
            record: Keep every frame in a temporary file, for `save`. Otherwise only the latest one is kept.
        """
        arguments = call_arguments(locals())
        del arguments["record"]
        if isinstance(controls, Mapping):
            frames = {name: [read_image(frame, f"controls[{name!r}]")] for name, frame in controls.items()}
            arguments["controls"] = frames
        elif num_frames is not None:
            raise ArgumentError("`num_frames` goes with `controls`. A world makes as many frames as it is stepped.")
        plan: Any = self._plan(self._mode()._replace(plan=plan_start), arguments)
        if plan.request.batch > 1:
            raise ArgumentError("A world has one `prompt`. Start a world for each, and step them together.")
        return World(self, replace(plan, records=record))

    def step(
        self,
        worlds: Sequence[World],
        actions: Sequence[Any],
        *,
        normalized: bool | None = None,
        domain_name: str | Sequence[str] | None = None,
    ) -> list[Any]:
        """`World.step` for several worlds in shared forward passes. If one fails, all stay where they were."""
        if not isinstance(worlds, Sequence) or not all(isinstance(world, World) for world in worlds):
            raise ArgumentError("`worlds` should be a list of what `start` and `fork` return.")
        if any(world._pipeline.transformer is not self.transformer for world in worlds):
            raise ArgumentError("`worlds` has a world of another model.")
        if len(set(worlds)) < len(worlds):
            raise ArgumentError("`worlds` has a world twice. To try two actions from one state, fork it.")
        if isinstance(actions, str | Mapping) or not isinstance(actions, Sized) or len(actions) != len(worlds):
            raise ArgumentError("`actions` should have an entry for each of the {} `worlds`.", len(worlds))
        return step_together(worlds, actions, normalized=normalized, domain_name=domain_name) if worlds else []

    def as_gym_env(
        self,
        prompt: Prompt,
        *,
        reward: Callable[[np.ndarray, np.ndarray], float],
        terminated: Callable[[np.ndarray], bool] | None = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> "WorldEnv":
        """A Gymnasium environment on a new world. It needs the extra `gym`.

        An observation is uint8 [height, width, 3]. An action is one step's normalized rows, without the slots that the
        embodiment does not use. `env.world` is the world itself.

        Args:
            reward: It takes an observation and the action that led to it.
            terminated: It takes an observation, and says whether the episode has ended.
            max_steps: After so many, an episode is truncated.
            options: As for `start`, such as `image` and `domain_name`. `record` is off unless it is given.
        """
        gym_env = require("omni_pipelines.cosmos3.worlds.gym_env", "gym")
        episode = gym_env.Episode.check({"reward": reward, "terminated": terminated, "max_steps": max_steps})
        return gym_env.WorldEnv(partial(self.start, prompt), options, self.checkpoint, episode)


def generate_world(plan: WorldPlan, context: CallContext) -> Any:
    request = plan.request
    done = 0
    latents = []
    with FrameSink(request, context) as sink, context.progress_bar(total=plan.total_frames) as progress:
        for results in _chunks(plan, context):
            fresh = min(results[0].rollout.num_frames, plan.total_frames) - done
            if request.output_type == "latent":
                latents.append(torch.stack([result.frames for result in results]))
            else:
                for sample, result in enumerate(results):
                    sink.add(sample, [result.frames[:fresh]])
            done += fresh
            progress.update(fresh)
            if context.steering.interrupt:
                context.stats.changes["stopped_after"] = context.stats.steps
                break
    return video_output(request, context, Rendered(torch.cat(latents, 2) if latents else sink.frames, done))


def _chunks(plan: WorldPlan, context: CallContext) -> Iterator[list[Advanced]]:
    """The first frame of all samples, and then each chunk. Each is a world, and the first one counts the steps."""
    others = [replace(context, stats=Stats()) for _ in range(plan.request.batch - 1)]

    def counted(results: list[Advanced]) -> list[Advanced]:
        context.stats.passes_run = context.stats.steps * len(results)
        return results

    results = counted(begin(plan, [context, *others]))
    yield results
    for drives in _drives(plan):
        results = counted(advance([result.rollout for result in results], drives))
        yield results


def _drives(plan: WorldPlan) -> Iterator[Sequence[Drive]]:
    """For each chunk, what leads to it in each sample. The last row or control frame is repeated to fill its latent."""
    request, rows = plan.request, plan.checkpoint.whole_frames(plan.total_frames, round_up=True) - 1
    control = islice(plan.control.frames(), 1, plan.total_frames) if plan.control else None
    for start in range(0, rows, plan.frames_per_step):
        count = min(plan.frames_per_step, rows - start)
        if control is None:
            yield request.per_sample([actions.part(start, count) for actions in plan.actions])
        else:
            frames = list(islice(control, count))
            yield [frames + frames[-1:] * (count - len(frames))] * request.batch
