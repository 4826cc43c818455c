"""What the Cosmos3 pipelines have in common: the way of a call, from its arguments to its mode's `generate`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch
from omni_pipelines.cosmos3.auto_placement import AutoPlacement, demand_model_of
from omni_pipelines.cosmos3.best_of import check_judge, render_judged
from omni_pipelines.cosmos3.components import PipelineComponents
from omni_pipelines.cosmos3.context import CallContext, Room
from omni_pipelines.cosmos3.futures import CallFuture, CallQueue
from omni_pipelines.cosmos3.latents import decode_latents, encode_media, seed_noise
from omni_pipelines.cosmos3.lora import transformer_for_call
from omni_pipelines.cosmos3.plan import Mode, Plan, Workload
from omni_pipelines.cosmos3.provenance import model_changes
from omni_pipelines.cosmos3.safety import check_prompts, drawable_prompts
from omni_pipelines.cosmos3.signatures import bound_arguments, call_arguments
from omni_pipelines.cosmos3.sweep import SweepOutput, run_sweep
from omni_pipelines.cosmos3.velocity import Schedule, plan_prediction, predict, require_plain_mode
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.guider_state import ready_guider
from omni_pipelines.diffusion.noise import Noise
from omni_pipelines.diffusion.solvers.schedule import solver_for
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.config import (
    CacheDitConfig,
    active_step_cache,
    default_settings,
    read_step_cache,
)
from omni_pipelines.diffusion.step_plans.step_plan import StepPlan
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.media.file_kinds import group_frame_files
from omni_pipelines.media.files import file_digest, require_writable
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.guiders import Guider, read_guider
from omni_pipelines.spec.modes import input_paths
from omni_pipelines.spec.recipes import DEFAULT_RECIPE
from omni_pipelines.spec.requests import Request
from omni_pipelines.spec.resolve import default_arguments, layered, resolve
from omni_pipelines.spec.values import Prompt

T = TypeVar("T")


class Cosmos3Pipeline(PipelineComponents):
    """The base class of the Cosmos3 pipelines. They have the same components, and one serves many threads."""

    _callback_tensor_inputs = ["latents", "denoised"]
    _encodes_list_as_batch = False  # Otherwise `encode` takes a list of images for the frames of one video.

    def enable_cache(self, config: Any, calibrator_config: Any = None) -> None:
        """Skip steps, at some cost to the image, on every pipeline that shares this transformer.

        Args:
            config: A `SeaCacheConfig`, "seacache" for its defaults, a `cache_dit.DBCacheConfig`, or the path of a
                file that `omni tune-cache` wrote.
            calibrator_config: With cache-dit, a calibrator such as `cache_dit.TaylorSeerCalibratorConfig()`.
        """
        self.transformer.enable_cache(
            read_step_cache(config, self.transformer.spec.num_hidden_layers, calibrator_config)
        )

    def disable_cache(self) -> None:
        """Turn off what `enable_cache` turned on."""
        self.transformer.disable_cache()

    def encode(self, media: Any, *, height: int | None = None, width: int | None = None) -> Tensor:
        """The latents of images or videos. A list of images is a batch for an image pipeline, and else a video.

        Args:
            height: With `width`, the size to scale and crop to. If left out, the input's own, rounded down.
        """
        with self.transformer.weights_lock.using():
            as_batch = self._encodes_list_as_batch
            return encode_media(self.vae, self._room_for, self.checkpoint, media, height, width, as_batch)

    def decode(self, latents: Tensor, *, output_type: str = "pil", fps: float | None = None) -> Any:
        """An `ImageOutput` for latents of one frame, and otherwise a `VideoOutput` at `fps` or the usual rate."""
        with self.transformer.weights_lock.using():
            output = decode_latents(
                self.vae, self._room_for, self.checkpoint, self.safety_checker, latents, output_type, fps
            )
        return replace(output, model=self.name_or_path)

    def _call(self, mode: Mode[Any], arguments: Mapping[str, Any], *, safety_check: bool = True) -> Any:
        """Every `__call__` comes here."""
        plan = self._plan(mode, arguments)
        return self._generate(mode.generate, plan, safety_check=safety_check)

    def _plan(self, mode: Mode[Any], arguments: Mapping[str, Any]) -> Plan[Any]:
        step_cache = active_step_cache(self.transformer, arguments.get("step_cache"))
        if isinstance(step_cache, StepPlan):
            step_cache.require_mode(mode.request_class.kind)
            step_cache.require_model(self.weights_digest, self.scheduler)
        arguments = {**arguments, "guider": self._guider_for(arguments.get("guider"), step_cache)}
        given = {name: value for name, value in arguments.items() if value is not None}
        plan = mode.plan(layered(default_settings(step_cache), given), self.checkpoint)
        if isinstance(step_cache, StepPlan):
            step_cache.require_settings(plan.request)
        if plan.request.guider is not None and plan.request.guider.skipped_layers:
            plan = replace(plan, workload=plan.workload._replace(branches=3))
        if plan.request.cancel is not None and self.transformer.ranks is not None:
            raise ArgumentError("`cancel` does not go with `parallel`, whose processes have to stop together.")
        check_judge(plan.request)
        return replace(plan, step_cache=step_cache).completed()

    def _guider_for(self, for_call: Any, step_cache: Any) -> Guider | None:
        """The call's own guider, or else the pipeline's."""
        if (guider := read_guider(self.guider if for_call is None else for_call)) is None:
            return None
        if isinstance(step_cache, StepPlan):
            raise ArgumentError("`guider` does not go with the step plan in `step_cache`, which has its own guidance.")
        if guider.skipped_layers and isinstance(step_cache, CacheDitConfig):
            raise ArgumentError(
                "cache-dit runs all layers itself, so SkipLayerGuidance as `guider` needs SeaCache or no cache."
            )
        return ready_guider(guider, self.transformer)

    @torch.no_grad()
    def _generate(
        self,
        generate: Callable[[Any, CallContext], T],
        plan: Plan[Any],
        on_start: Callable[[CallContext], None] = lambda _: None,
        *,
        safety_check: bool = True,
    ) -> T:
        """Runs a mode's `generate`. The weights cannot change until that has returned."""
        Engine.of(self.transformer).require_outside_step()
        if plan.request.judge is not None:
            return render_judged(partial(self._generate, generate, on_start=on_start, safety_check=safety_check), plan)
        if getattr(plan.request, "save_to", None) is not None:
            require_writable(plan.request.save_to)
        has_callback = plan.request.callback_on_step_end is not None
        with self.transformer.weights_lock.using(has_callback=has_callback), self._room_for_call(plan) as room:
            plan.request.stop_if_cancelled()
            context = self._context_for(plan, room, safety_check=safety_check)
            on_start(context)
            check_prompts(context.safety_checker, plan.request.prompt)
            if plan.request.guider is not None:
                negatives = drawable_prompts(plan.request.negative_prompt, plan.checkpoint)
                check_prompts(
                    context.safety_checker, negatives, Message("`negative_prompt`, which a `guider` can draw:")
                )
            if getattr(plan.request, "upsample", None):
                plan = self._upsamplers.upsampled(plan, context)
                check_prompts(context.safety_checker, plan.request.prompt)
            output = generate(plan, context)
        self._free_offloaded_models()
        return output

    def _room_for_call(self, plan: Plan[Any]) -> AbstractContextManager[Room]:
        placement = AutoPlacement.of(self.transformer)
        return placement.calling(self, plan) if placement else nullcontext(Room())

    def _room_for(self, workload: Workload, phase: str) -> AbstractContextManager[Room]:
        placement = AutoPlacement.of(self.transformer)
        return placement.using(self, workload, phase) if placement else nullcontext(Room())

    def _free_offloaded_models(self) -> None:
        if not self.transformer.weights_lock.in_use:  # Model offload moves the weights, so the last call does this.
            self.maybe_free_model_hooks()

    def _context_for(self, plan: Plan[Any], room: Room, *, safety_check: bool) -> CallContext:
        """The only code that reads the pipeline during a call."""
        request, device = plan.request, self.execution_device
        transformer = transformer_for_call(self.transformer, request.lora)
        steering = Steering(request.guidance_scale)
        paths = {path for sample in range(request.batch) for path in input_paths(request.inputs_of(sample)).values()}
        files = [path for path in paths if Path(path).expanduser().is_file()]
        stats = Stats(
            approximate_attention=transformer.approximate_attention,
            changes=model_changes(self._published, transformer, self.vae, self.scheduler),
            input_digests={path: file_digest(path) for path in files},
            weights=self._published.weights,
        )
        for name in ("sound_latents", "action_latents"):
            if getattr(request, name, None) is not None:
                stats.note_unrecorded(name)
        if request.guider is not None and request.guider.record is None:
            stats.note_unrecorded("guider")
        return CallContext(
            name=self.name_or_path,
            checkpoint=plan.checkpoint,
            device=device,
            tokenizer=self._current_tokenizer(),
            transformer=transformer,
            vae=self.vae,
            scheduler=self.scheduler,
            sound_tokenizer=self.sound_tokenizer,
            vision=self._vision,
            safety_checker=self.safety_checker if safety_check else None,
            engine=Engine.of(self.transformer),
            cached_text=self._cached_text(request),
            noise=Noise(request, device, transformer.ranks),
            step_cache=plan.step_cache,
            steering=steering,
            on_step=self._bind_callback(request.callback_on_step_end, steering),
            progress_bar=self.progress_bar,
            stats=stats,
            room=room,
        )

    def _cached_text(self, request: Request) -> Cosmos3StateAdapter:
        model, device = self.transformer, self.execution_device
        return Cosmos3StateAdapter(self.sessions, request.session, model, device, request.lora, request.cache_salt)


class ModePipeline(Cosmos3Pipeline):
    """A pipeline for one mode. A subclass names that mode, and gives `__call__` its signature."""

    _loads_world_models = False

    @classmethod
    def _mode(cls) -> Mode[Any]:
        """The mode's request class, and its `plan` and `generate` functions."""
        raise NotImplementedError

    @classmethod
    def _usual_mode(cls) -> str | None:
        return cls._mode().request_class.kind

    @property
    def _request_class(self) -> type[Request]:
        return self._mode().request_class

    def plan(self, *args: Any, **kwargs: Any) -> Plan[Any]:
        """Resolve a call with these arguments and open its inputs, without running or writing anything."""
        plan = self._plan(self._mode(), bound_arguments(self, args, kwargs))
        demand = demand_model_of(self).demand(plan.workload, 0, self.sessions.max_bytes)
        return replace(plan, memory_bytes=demand.most(tiled=False))

    def submit(self, *args: Any, **kwargs: Any) -> CallFuture:
        """Start a call in the background. It takes the arguments of a call, or one `Plan` of this pipeline's.

        A wrong argument is raised here. The call keeps this thread's autocast state and CUDA stream, and its callback
        runs on another thread. `latents` is copied but other arrays are not, so leave those alone until the call ends.
        Under an offload, calls run one at a time. `generator` and `parallel` are refused.
        """
        if self.transformer.ranks is not None:
            raise ArgumentError("`submit` does not go with `parallel`, whose processes make one call at a time.")
        engine = Engine.of(self.transformer)
        engine.require_outside_step()
        is_planned = len(args) == 1 and isinstance(args[0], Plan)
        if is_planned and (kwargs or not isinstance(args[0].request, self._request_class)):
            raise ValueError(f"A plan goes alone, and has to come from a {type(self).__name__}.")
        plan = args[0] if is_planned else self.plan(*args, **kwargs)
        if is_planned and plan.checkpoint != self.checkpoint:
            raise ValueError("This plan was made for another checkpoint, whose defaults and sizes it has.")

        future = CallFuture(plan, partial(self._generate, self._mode().generate), self.execution_device)
        tokens = math.inf if self.is_offloaded else plan.tokens  # An offload serves one call at a time.
        CallQueue.of(engine).add(future, tokens)
        return future

    def sweep(self, prompt: Any, **arguments: Any) -> SweepOutput:
        """Render every combination of the arguments that are lists, the prompt included.

        A setting that is a list itself takes a list of lists. Without a `seed`, all cells share a random one. Together
        they keep to the limits of one call, and an error in one stops them all.
        """
        return run_sweep(self, {"prompt": prompt, **arguments})

    def write_captions(self, prompt: Any, *, upsample: Any = True, **arguments: Any) -> list[str]:
        """The caption of each sample of a call with these arguments, without rendering it."""
        if not upsample or arguments.get("judge") is not None:
            raise ArgumentError("`write_captions` needs `upsample`, and renders nothing for a `judge`.")
        plan = self.plan(prompt, upsample=upsample, **arguments)
        return self._generate(lambda upsampled, _: upsampled.request.prompt, plan)

    def noise(
        self, seed: Any, *, height: int | None = None, width: int | None = None, num_frames: int | None = None
    ) -> Tensor:
        """The noise that a seed, or each of a list, starts from. Pass it, or a mix of several, as `latents`."""
        kind, channels = self._request_class.kind, self.transformer.spec.latent_channel
        return seed_noise(kind, self.checkpoint, channels, seed, height, width, num_frames).to(self.execution_device)

    def velocity(
        self,
        latents: Tensor,
        timestep: float | Sequence[float] | Tensor,
        prompt: Prompt | Sequence[Prompt],
        *,
        negative: bool = False,
        clean_frames: Sequence[int] = (),
        fps: float | None = None,
        recipe: str = DEFAULT_RECIPE,
        lora: Mapping[str, float] | None = None,
        session: str | None = None,
        cache_salt: str | None = None,
        use_system_prompt: bool | None = None,
        add_resolution_template: bool | None = None,
        add_negative_template: bool | None = None,
        add_duration_template: bool | None = None,
    ) -> Tensor:
        """One unguided prediction of noise minus clean latents, with gradients if they are on. Cached text is reused.

        It uses no step cache, 8-bit activations or shared forward passes, and waits for the GPU once. While gradients
        are on and the text tower requires one, the text is computed each time. There are no gradients with `parallel`.
        Arguments not listed here are those of a call.

        Args:
            latents: [batch, channels, frames, height, width]. The result has this shape, in float32.
            timestep: From 1000 for pure noise down to 0: one for all samples, or one for each.
            prompt: One for all samples, or one for each.
            negative: Word the text as a call words its negative prompt.
            clean_frames: The latent frames that are given, such as [0] for a first frame. Their velocity is zero.
        """
        given = call_arguments(locals())
        require_plain_mode(self._request_class, "velocity")
        with self.transformer.weights_lock.using():
            checkpoint, channels, device = self.checkpoint, self.transformer.spec.latent_channel, self.execution_device
            prediction = plan_prediction(self._request_class, checkpoint, channels, device, given)
            request = prediction.request
            self._passed_prompts.check(self.safety_checker, drawable_prompts(request.prompt, checkpoint))
            model = transformer_for_call(self.transformer, request.lora)
            branch = prediction.branch(self._current_tokenizer())
            with self._room_for_forward_pass(branch):
                return predict(model, self._cached_text(request), branch, prediction.timesteps)

    @contextmanager
    def _room_for_forward_pass(self, branch: Branch) -> Iterator[None]:
        """For a forward pass outside the engine. Pausing the engine keeps other calls from moving the weights."""
        if AutoPlacement.of(self.transformer) is None:
            yield
            return
        checkpoint, (latent_frames, rows, columns) = self.checkpoint, branch.segments[0].geometry.grid
        size = (columns * checkpoint.spatial_stride, rows * checkpoint.spatial_stride)
        frames = checkpoint.frames_in(latent_frames)
        workload = Workload(*size, frames, branch.batch, branches=1, text_tokens=int(branch.text_mask.sum()))
        with self._room_for(workload, "denoise"), Engine.of(self.transformer).paused():
            yield

    def schedule(
        self,
        num_inference_steps: int | None = None,
        *,
        flow_shift: float | str | None = None,
        sigmas: Sequence[float] | None = None,
        recipe: str = DEFAULT_RECIPE,
    ) -> Schedule:
        """The timesteps and noise levels of a call with these arguments, for a loop on `velocity`."""
        arguments = call_arguments(locals()) | {"prompt": "", "negative_prompt": ""}
        require_plain_mode(self._request_class, "schedule")
        request = resolve(self._request_class, arguments, self.checkpoint)
        solver = solver_for(request, self.checkpoint, self.scheduler)
        return Schedule(solver.timesteps.tolist(), solver.sigmas.tolist())

    @classmethod
    def check_arguments(cls, **arguments: Any) -> None:
        """Raise the `ArgumentError` that a call with these arguments would, as far as that shows without a model."""
        resolve(cls._mode().request_class, arguments | {"video": group_frame_files(arguments.get("video"))})

    def default_arguments(self, recipe: str = DEFAULT_RECIPE) -> dict[str, Any]:
        """The values that a call takes for the arguments that it leaves out."""
        return default_arguments(self._request_class.kind, recipe, self.checkpoint)
