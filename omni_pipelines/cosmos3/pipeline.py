"""What the Cosmos3 pipelines have in common: their components, loading and saving, and the way of a call."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer, SchedulerMixin
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.adapters import adapter_names
from omni_models.loading.files import HUB_OPTIONS
from omni_models.loading.quantization import WEIGHT_ONLY, require_known, require_matmul
from omni_models.runtime.memory import keep_freed_memory
from omni_models.runtime.ranks import Parallelism
from omni_models.vision.source import COSMOS3_FOLDER, VisionSource
from omni_pipelines.cosmos3.callbacks import CallbackAttributes
from omni_pipelines.cosmos3.checkpoint import FLAGS, describe_checkpoint, dtypes_for, read_folder, write_folder
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.device_placement import DevicePlacement, devices_for
from omni_pipelines.cosmos3.futures import CallFuture, CallQueue
from omni_pipelines.cosmos3.latents import decode_latents, encode_media, seed_noise
from omni_pipelines.cosmos3.lora import LoraMethods, transformer_for_call
from omni_pipelines.cosmos3.plan import Mode, Plan
from omni_pipelines.cosmos3.provenance import UNRECORDABLE, AsPublished, model_changes
from omni_pipelines.cosmos3.safety import SafetyChecker, check_prompts, load_guardrail
from omni_pipelines.cosmos3.signatures import bound_arguments
from omni_pipelines.cosmos3.sweep import SweepOutput, run_sweep
from omni_pipelines.cosmos3.upsampling.selection import Upsamplers
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.noise import Noise
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.config import FewerSteps, active_step_cache, read_step_cache
from omni_pipelines.diffusion.step_caches.registration import register_with_cache_dit
from omni_pipelines.kv.sessions import SessionManager
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.media.file_kinds import group_frame_files
from omni_pipelines.media.files import file_digest, require_writable
from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.checkpoint import Checkpoint, CheckpointDefaults
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.modes import input_paths
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.spec.recipes import DEFAULT_RECIPE
from omni_pipelines.spec.requests import Request
from omni_pipelines.spec.resolve import default_arguments, resolve
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.token_cache import TokenizationStats

_COMPONENTS = ("transformer", "text_tokenizer", "vae", "scheduler", "sound_tokenizer", "safety_checker")
# diffusers' other pipelines have these, so people assign them.
_FOREIGN_COMPONENTS = {
    "guider": "It has classifier-free guidance, which a call's `guidance_scale` and `guidance_interval` control.",
    "tokenizer": "Its tokenizer is `text_tokenizer`.",
    "text_encoder": "The text tower of its `transformer` reads the prompt.",
    "unet": "Its denoiser is `transformer`.",
    "controlnet": "Cosmos3TransferPipeline takes `controls`.",
    "image_processor": "It prepares images itself.",
    "video_processor": "It prepares videos itself.",
}
_LOADING_OPTIONS = ("torch_dtype", "device_map", "low_memory", "quantize", "lora", "parallel", "compile", "cuda_graphs")
T = TypeVar("T")


class Cosmos3Pipeline(LoraMethods, CallbackAttributes, DevicePlacement):
    _optional_components = ["sound_tokenizer", "safety_checker"]
    _callback_tensor_inputs = ["latents", "denoised"]
    _encodes_list_as_batch = False  # Otherwise `encode` takes a list of images for the frames of one video.

    def __init__(
        self,
        transformer: Cosmos3VFMTransformer,
        text_tokenizer: PreTrainedTokenizerFast,
        vae: AutoencoderKLWan,
        scheduler: SchedulerMixin,
        sound_tokenizer: Cosmos3AVAEAudioTokenizer | None = None,
        safety_checker: SafetyChecker | None = None,
        enable_safety_checker: bool = True,
        default_use_system_prompt: bool | None = None,
        use_native_flow_schedule: bool | None = None,
        defaults: CheckpointDefaults | None = None,
        video_negative_prompt: str | None = None,
        enable_tokenization_cache: CacheSwitch = False,
    ) -> None:
        """Settings that are left out are those of the checkpoint that `transformer` was loaded with."""
        super().__init__()
        if not isinstance(transformer, Cosmos3VFMTransformer):
            raise TypeError(
                f"`transformer` should be a Cosmos3VFMTransformer (got {type(transformer).__name__}). "
                "Its `from_pretrained` reads the same files as diffusers' class."
            )
        if safety_checker is not None and not (enable_safety_checker and isinstance(safety_checker, SafetyChecker)):
            raise ArgumentError(
                "`safety_checker` needs the methods check_text_safety and check_video_safety, and cannot go with "
                "enable_safety_checker=False."
            )
        if enable_safety_checker and safety_checker is None:
            safety_checker = load_guardrail()
        self.register_modules(
            transformer=transformer,
            text_tokenizer=text_tokenizer,
            vae=vae,
            scheduler=scheduler,
            sound_tokenizer=sound_tokenizer,
            safety_checker=safety_checker,
        )
        inherited: dict[str, Any] = FLAGS | transformer.checkpoint_settings
        flags = {
            "enable_safety_checker": enable_safety_checker,
            "default_use_system_prompt": default_use_system_prompt,
            "use_native_flow_schedule": use_native_flow_schedule,
        }
        self.register_to_config(**{flag: inherited[flag] if value is None else value for flag, value in flags.items()})
        self.defaults = defaults or inherited.get("defaults") or CheckpointDefaults()
        self.video_negative_prompt = (
            inherited.get("video_negative_prompt") if video_negative_prompt is None else video_negative_prompt
        )
        self.sessions = SessionManager()
        self._published = AsPublished()
        self._upsamplers = Upsamplers()
        self._vision: VisionSource | None = inherited.get("vision")  # the reasoner's
        self._tokenizer = InputProcessor(text_tokenizer, enable_tokenization_cache)
        self._current_tokenizer()
        register_with_cache_dit()
        keep_freed_memory()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FOREIGN_COMPONENTS:
            raise AttributeError(f"A Cosmos3 pipeline would never use `{name}`. {_FOREIGN_COMPONENTS[name]}")
        if "_published" in vars(self) and name in UNRECORDABLE and value is not vars(self).get(name):
            self._published = self._published.replacing({name: value})  # A saved file must not pass for the original's.
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        torch_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        device_map: Any = None,
        low_memory: bool = False,
        quantize: Quantize | None = None,
        lora: Mapping[str, float] | None = None,
        parallel: Parallelism | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        attention_backend: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a Hub id, a folder or "mini", in the checkpoint's own dtype unless one is given.

        Args:
            torch_dtype: The weights' dtype, or one for each component and a "default". `dtype` is another name for it.
            device_map: One device such as "cuda", "balanced", or a device for each component.
            low_memory: Leave the text tower in its files, and bring it in a layer at a time for each new prompt.
            quantize: Store the towers' weights in 8 bits, which changes the image a little. The dynamic kinds
                quantize the activations too, and run the matmuls in 8 bits.
            lora: Adapters to load and make active: a weight for each file, folder or Hub id.
            parallel: Under torchrun, share each call between the processes. Each takes its own GPU.
            compile: Call `compile()` at the end.
            cuda_graphs: Call `enable_cuda_graphs()` at the end.
            attention_backend: For `transformer.set_attention_backend`, such as "flash" or "sage".
            options: Components to use in place of the checkpoint's, the constructor's flags, and the Hub's
                `revision`, `cache_dir`, `token`, `local_files_only` and `force_download`.
        """
        for option in ("use_safetensors", "low_cpu_mem_usage"):  # These are diffusers' names for what we always do.
            if options.pop(option, None) is False:
                raise ArgumentError("`{}` cannot be turned off.", option)
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        given, devices = _overrides(options, (*_LOADING_OPTIONS, *HUB_OPTIONS)), devices_for(device_map)
        loading = {"low_memory": low_memory, "quantize": quantize, "parallel": parallel}
        if "transformer" in given and (asked := [name for name, value in loading.items() if value]):
            raise ArgumentError("`{}` applies while a transformer loads, so not to one that is given.", asked[0])
        if parallel is not None and (devices or not isinstance(parallel, Parallelism)):
            raise ArgumentError("`parallel` should be a Parallelism, and leaves no choice of `device_map`.")
        require_known(quantize)
        require_matmul(quantize, devices.get("transformer"))
        if quantize in WEIGHT_ONLY:
            require("torchao", "quantize")

        name = pretrained_model_name_or_path
        loaded = read_folder(name, dtypes_for(torch_dtype, dtype), given, hub_options, **loading)
        pipeline = cls(**loaded.arguments)
        pipeline._published = loaded.published
        pipeline._vision = VisionSource(name, hub_options, COSMOS3_FOLDER)
        pipeline.transformer.weights_lock.mapped_files += loaded.mapped_files
        if "transformer" not in given:
            settings = {key: value for key, value in loaded.arguments.items() if key not in _COMPONENTS}
            pipeline.transformer.checkpoint_settings = settings | {"vision": pipeline._vision}
        pipeline.register_to_config(_name_or_path=str(name))
        if parallel is not None and pipeline.transformer.ranks is not None:
            devices = devices_for(pipeline.transformer.ranks.device)
        pipeline._place(devices)
        if lora:
            for source in lora:
                pipeline.load_lora_weights(source)
            pipeline.set_adapters(adapter_names(pipeline.transformer)[-len(lora) :], list(lora.values()))
        if attention_backend is not None:
            pipeline.transformer.set_attention_backend(attention_backend)
        if cuda_graphs:
            pipeline.enable_cuda_graphs()
        return pipeline.compile() if compile else pipeline

    def _place(self, devices: Mapping[str, torch.device]) -> None:
        for name, device in {**devices, "safety_checker": devices.get("vae")}.items():
            component = getattr(self, name)
            if device is not None and isinstance(component, torch.nn.Module):
                component.to(device)

    @classmethod
    def from_pipe(cls, pipeline: "Cosmos3Pipeline", **overrides: Any) -> Self:
        """Another pipeline on the same weights, which keep their dtype and device."""
        flags = {flag: pipeline.config[flag] for flag in FLAGS}
        own = {name: getattr(pipeline, name, None) for name in ("defaults", "video_negative_prompt")}
        checker = {} if "enable_safety_checker" in overrides else {"safety_checker": pipeline.safety_checker}
        new = cls(**{**pipeline.components, **flags, **own, **_overrides(checker | overrides)})
        new.register_to_config(_name_or_path=pipeline.name_or_path)
        if not overrides.keys() & {"safety_checker", "enable_safety_checker"}:  # The checkpoint's wish is kept.
            new.register_to_config(enable_safety_checker=flags["enable_safety_checker"])
        new._published = getattr(pipeline, "_published", AsPublished()).replacing(overrides)
        new._vision = getattr(pipeline, "_vision", None)
        if new.transformer is pipeline.transformer:
            new.sessions, new._upsamplers = pipeline.sessions, pipeline._upsamplers
        if "enable_tokenization_cache" not in overrides and isinstance(pipeline, Cosmos3Pipeline):
            new._tokenizer = pipeline._tokenizer
        new.set_progress_bar_config(**getattr(pipeline, "_progress_bar_config", {}))
        return new

    def save_pretrained(
        self, save_directory: PathLike, safe_serialization: bool = True, *, max_shard_size: int | str = "5GB"
    ) -> None:
        """Write the published layout, which stock diffusers loads too. A safety checker is not saved."""
        if not safe_serialization:
            raise ArgumentError("`safe_serialization` cannot be turned off: pickles are neither written nor read.")
        folder = Path(save_directory).expanduser()
        vision_files = self._vision.files() if self._vision else {}
        settings = (self.config, self.defaults, self.video_negative_prompt)
        with self.transformer.weights_lock.using():
            write_folder(folder, self.components, *settings, vision_files, max_shard_size)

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
        self.transformer.disable_cache()

    @property
    def tokenization_stats(self) -> TokenizationStats | None:
        return self._tokenizer.stats

    @property
    def checkpoint(self) -> Checkpoint:
        """What the defaults and checks of a call depend on."""
        configs = (self.transformer.spec, self.vae.config, self.scheduler, self.config)
        has_sound_tokenizer = self.sound_tokenizer is not None
        return describe_checkpoint(
            *configs, self.defaults, self.video_negative_prompt, has_sound_tokenizer=has_sound_tokenizer
        )

    @property
    def weights_digest(self) -> str | None:
        """The hash of the checkpoint's weight files, if the pipeline was loaded from one."""
        weights = self._published.weights
        return None if weights is None else weights.digest

    def model_record(self) -> dict[str, Any]:
        """What a saved file would record about the model as it is now."""
        return {
            **model_changes(self._published, self.transformer, self.vae, self.scheduler),
            "model": self.name_or_path,
            "model_digest": self.weights_digest,
            "attention_backend": self.transformer.approximate_attention,
        }

    def encode(self, media: Any, *, height: int | None = None, width: int | None = None) -> Tensor:
        """The latents of images or videos. A list of images is a batch for an image pipeline, and else a video.

        Args:
            height: With `width`, the size to scale and crop to. If left out, the input's own, rounded down.
        """
        with self.transformer.weights_lock.using():
            return encode_media(self.vae, self.checkpoint, media, height, width, self._encodes_list_as_batch)

    def decode(self, latents: Tensor, *, output_type: str = "pil", fps: float | None = None) -> Any:
        """An `ImageOutput` for latents of one frame, and otherwise a `VideoOutput` at `fps` or the usual rate."""
        with self.transformer.weights_lock.using():
            output = decode_latents(self.vae, self.checkpoint, self.safety_checker, latents, output_type, fps)
        return replace(output, model=self.name_or_path)

    def _call(self, mode: Mode[Any], arguments: Mapping[str, Any], *, safety_check: bool = True) -> Any:
        """Every `__call__` comes here."""
        plan = self._plan(mode, arguments)
        return self._generate(mode.generate, plan, safety_check=safety_check)

    def _plan(self, mode: Mode[Any], arguments: Mapping[str, Any]) -> Plan[Any]:
        step_cache = active_step_cache(self.transformer, arguments.get("step_cache"))
        if isinstance(step_cache, FewerSteps) and arguments.get("num_inference_steps") is None:
            arguments = {**arguments, "num_inference_steps": step_cache.num_inference_steps}
        plan = mode.plan(arguments, self.checkpoint)
        if plan.request.cancel is not None and self.transformer.ranks is not None:
            raise ArgumentError("`cancel` does not go with `parallel`, whose processes have to stop together.")
        return replace(plan, step_cache=step_cache)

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
        if getattr(plan.request, "save_to", None) is not None:
            require_writable(plan.request.save_to)
        with self.transformer.weights_lock.using(has_callback=plan.request.callback_on_step_end is not None):
            plan.request.stop_if_cancelled()
            context = self._context_for(plan, safety_check=safety_check)
            on_start(context)
            check_prompts(context.safety_checker, plan.request.prompt)
            if getattr(plan.request, "upsample", None):
                plan = self._upsamplers.upsampled(plan, context)
                check_prompts(context.safety_checker, plan.request.prompt)
            output = generate(plan, context)
        if not self.transformer.weights_lock.in_use:  # Model offload moves the weights, so the last call does this.
            self.maybe_free_model_hooks()
        return output

    def _context_for(self, plan: Plan[Any], *, safety_check: bool) -> CallContext:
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
            cached_text=Cosmos3StateAdapter(
                self.sessions, request.session, self.transformer, device, request.lora, request.cache_salt
            ),
            noise=Noise(request, device, transformer.ranks),
            step_cache=plan.step_cache,
            steering=steering,
            on_step=self._bind_callback(request.callback_on_step_end, steering),
            progress_bar=self.progress_bar,
            stats=stats,
        )

    def _current_tokenizer(self) -> InputProcessor:
        """A user may have replaced `text_tokenizer`, or added tokens to it."""
        stock = self.text_tokenizer
        current = self._tokenizer.current(stock)
        if "<|vision_start|>" not in current.control_ids or stock.eos_token is None or stock.chat_template is None:
            raise ArgumentError("`text_tokenizer` needs a chat template, an EOS token and the token <|vision_start|>.")
        self._tokenizer = current
        return current


class ModePipeline(Cosmos3Pipeline):
    """A pipeline for one mode. A subclass names that mode, and gives `__call__` its signature."""

    @classmethod
    def _mode(cls) -> Mode[Any]:
        """The mode's request class, and its `plan` and `generate` functions."""
        raise NotImplementedError

    @property
    def _request_class(self) -> type[Request]:
        return self._mode().request_class

    def plan(self, *args: Any, **kwargs: Any) -> Plan[Any]:
        """Resolve a call with these arguments and open its inputs, without running or writing anything."""
        plan = self._plan(self._mode(), bound_arguments(self, args, kwargs))
        spec, itemsize = self.transformer.spec, self.dtype.itemsize
        needed = plan.workload.working_bytes(plan.checkpoint, spec, self.vae, itemsize, tiled=False)
        return replace(plan, memory_bytes=needed)

    def submit(self, *args: Any, **kwargs: Any) -> CallFuture:
        """Start a call in the background. It takes the arguments of a call, or one `Plan` of this pipeline's.

        A fault in the arguments is raised here. Calls that run at the same time share forward passes.
        """
        if self.transformer.ranks is not None:
            raise ArgumentError("`submit` does not go with `parallel`, whose processes make one call at a time.")
        is_planned = len(args) == 1 and isinstance(args[0], Plan)
        if is_planned and (kwargs or not isinstance(args[0].request, self._request_class)):
            raise ValueError(f"A plan goes alone, and has to come from a {type(self).__name__}.")
        plan = args[0] if is_planned else self.plan(*args, **kwargs)

        future = CallFuture(plan, partial(self._generate, self._mode().generate), self.execution_device)
        tokens = math.inf if self.is_offloaded else plan.tokens  # An offload serves one call at a time.
        CallQueue.of(Engine.of(self.transformer)).add(future, tokens)
        return future

    def sweep(self, prompt: Any, **arguments: Any) -> SweepOutput:
        """Make a sample for each combination of the arguments that are lists, the prompt included.

        Small ones share forward passes. The result shows itself as a labelled grid, whose columns are the last list.
        """
        return run_sweep(self, {"prompt": prompt, **arguments})

    def noise(
        self, seed: Any, *, height: int | None = None, width: int | None = None, num_frames: int | None = None
    ) -> Tensor:
        """The noise that a seed, or each of a list, starts from. Pass it, or a mix of several, as `latents`."""
        kind, channels = self._request_class.kind, self.transformer.spec.latent_channel
        return seed_noise(kind, self.checkpoint, channels, seed, height, width, num_frames).to(self.execution_device)

    @classmethod
    def check_arguments(cls, **arguments: Any) -> None:
        """Raise the `ArgumentError` that a call with these arguments would, as far as that shows without a model."""
        resolve(cls._mode().request_class, arguments | {"video": group_frame_files(arguments.get("video"))})

    def default_arguments(self, recipe: str = DEFAULT_RECIPE) -> dict[str, Any]:
        """The values that a call takes for what it leaves out. A `ValueError` if the checkpoint lacks this mode."""
        return default_arguments(self._request_class.kind, recipe, self.checkpoint)


def _overrides(options: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> dict[str, Any]:
    """Constructor arguments from the caller. Giving a safety checker, or None, also turns checking on or off."""
    known = (*_COMPONENTS, *FLAGS, "enable_tokenization_cache")
    if unknown := sorted(options.keys() - set(known)):
        names = (*known, *also_known)
        hint = suggestion(unknown[0], names)
        raise TypeError(f"`{unknown[0]}` is not an option here.{hint} The options are {', '.join(names)}.")
    if "safety_checker" in options:
        return {"enable_safety_checker": options["safety_checker"] is not None, **options}
    if options.get("enable_safety_checker") is False:
        return {"safety_checker": None, **options}
    return dict(options)
