"""What the Cosmos3 pipelines share: their components, loading and saving, and the start of a call."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer, SchedulerMixin
from transformers import PreTrainedTokenizerFast

from omni_models import Cosmos3VFMTransformer, Parallelism
from omni_models.checkpoint import HUB_OPTIONS, chosen_dtype
from omni_pipelines.caches.sessions import SessionManager
from omni_pipelines.caches.settings import HAS_CACHE_DIT, FewerSteps, active_choice, load_cache_dit, read_choice
from omni_pipelines.cosmos3.inputs.recipes import CHECKPOINTS_NEGATIVE, DEFAULT_RECIPE, find_recipe
from omni_pipelines.cosmos3.inputs.requests import Request, Sized
from omni_pipelines.cosmos3.inputs.upsampling import Upsamplers
from omni_pipelines.cosmos3.loading.folder import FLAGS, read_folder, write_folder
from omni_pipelines.cosmos3.loading.lora import LoraMethods
from omni_pipelines.cosmos3.loading.placing import PlacedPipeline, devices_for
from omni_pipelines.cosmos3.loop.call import Call
from omni_pipelines.cosmos3.loop.schedule import distilled_sigmas
from omni_pipelines.cosmos3.results.safety import SafetyChecker, check_prompts, load_guardrail
from omni_pipelines.defaults import CheckpointDefaults
from omni_pipelines.extras import require
from omni_pipelines.media.files import PathLike
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.token_cache import TokenizationStats

R = TypeVar("R", bound=Request)

_COMPONENTS = ("transformer", "text_tokenizer", "vae", "scheduler", "sound_tokenizer", "safety_checker")


class Cosmos3Pipeline(PlacedPipeline, LoraMethods):
    _optional_components = ["sound_tokenizer", "safety_checker"]
    _callback_tensor_inputs = ["latents", "denoised"]
    _schema: type[Request] | None = None

    # These take other values only on the copy that a call makes for itself and hands to its callback.
    _in_call = False
    _interrupt = False
    _guidance_scale: float | None = None
    _num_timesteps: int | None = None
    _current_timestep: torch.Tensor | None = None

    def __init__(
        self,
        transformer: Cosmos3VFMTransformer,
        text_tokenizer: PreTrainedTokenizerFast,
        vae: AutoencoderKLWan,
        scheduler: SchedulerMixin,
        sound_tokenizer: Cosmos3AVAEAudioTokenizer | None = None,
        safety_checker: SafetyChecker | None = None,
        enable_safety_checker: bool = True,
        default_use_system_prompt: bool = True,
        use_native_flow_schedule: bool = False,
        defaults: CheckpointDefaults | None = None,
        video_negative_prompt: str | None = None,
        enable_tokenization_cache: CacheSwitch = False,
    ) -> None:
        super().__init__()
        if not isinstance(transformer, Cosmos3VFMTransformer):
            raise TypeError(
                f"`transformer` should be a Cosmos3VFMTransformer (got {type(transformer).__name__}). "
                "Its `from_pretrained` reads the same files as diffusers' class."
            )
        if safety_checker is not None and not (enable_safety_checker and isinstance(safety_checker, SafetyChecker)):
            raise ValueError(
                "`safety_checker` needs the methods check_text_safety and check_video_safety, and cannot go with "
                "enable_safety_checker=False."
            )
        self.register_modules(
            transformer=transformer,
            text_tokenizer=text_tokenizer,
            vae=vae,
            scheduler=scheduler,
            sound_tokenizer=sound_tokenizer,
            safety_checker=load_guardrail() if enable_safety_checker and safety_checker is None else safety_checker,
        )
        self.register_to_config(
            enable_safety_checker=enable_safety_checker,
            default_use_system_prompt=default_use_system_prompt,
            use_native_flow_schedule=use_native_flow_schedule,
        )
        self.defaults = defaults or CheckpointDefaults()
        self.video_negative_prompt = video_negative_prompt
        self.sessions = SessionManager()
        if HAS_CACHE_DIT:
            load_cache_dit()  # so that `cache_dit.enable_cache(pipe)` knows our classes
        self._upsamplers = Upsamplers()
        self._inputs = InputProcessor(text_tokenizer, enable_tokenization_cache)
        self._input_processor()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        device_map: Any = None,
        low_memory: bool = False,
        quantize: Literal["int8", "fp8"] | None = None,
        lora: Mapping[str, float] | None = None,
        parallel: Parallelism | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        attention_backend: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a Hub id, a folder or "mini", in the checkpoint's own dtype unless one is given.

        Args:
            torch_dtype: The dtype of the weights. `dtype` is another name for it.
            device_map: One device such as "cuda", "balanced", or a device for each component.
            low_memory: Leave the text tower in its files, and bring it in a layer at a time for each new prompt.
            quantize: Store the towers' weights in 8 bits, through torchao. This changes the picture a little.
            lora: Adapters to load and make active: a weight for each file, folder or Hub id.
            parallel: Under torchrun, share each call between the processes. Each takes its own GPU.
            compile: Call `compile()` at the end.
            cuda_graphs: Call `enable_cuda_graphs()` at the end.
            attention_backend: For `transformer.set_attention_backend`, such as "flash" or "sage".
            options: Components to use in place of the checkpoint's, the constructor's flags, and the Hub's
                `revision`, `cache_dir`, `token`, `local_files_only` and `force_download`.
        """
        for name in ("use_safetensors", "low_cpu_mem_usage"):  # diffusers' names for what we always do
            if options.pop(name, None) is False:
                raise ValueError(f"`{name}` cannot be turned off.")
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        given, devices = _overrides(options, HUB_OPTIONS), devices_for(device_map)
        loading = {"low_memory": low_memory, "quantize": quantize, "parallel": parallel}
        if "transformer" in given and (asked := [name for name, value in loading.items() if value]):
            raise ValueError(f"`{asked[0]}` applies while a transformer loads, so not to one that is given.")
        if parallel is not None and (devices or not isinstance(parallel, Parallelism)):
            raise ValueError("`parallel` should be a Parallelism, and leaves no choice of `device_map`.")
        if quantize:
            require("torchao", "quantize")
        pipeline = cls(
            **read_folder(
                pretrained_model_name_or_path, chosen_dtype(torch_dtype, dtype), given, hub_options, **loading
            )
        )
        pipeline.register_to_config(_name_or_path=str(pretrained_model_name_or_path))
        if parallel is not None:
            devices = devices_for(pipeline.transformer.ranks.device)
        for name, device in (devices | {"safety_checker": devices.get("vae")}).items():
            if device is not None and isinstance(component := getattr(pipeline, name), torch.nn.Module):
                component.to(device)
        for source in lora or ():
            pipeline.load_lora_weights(source)
        if lora:
            pipeline.set_adapters(pipeline._adapters[-len(lora) :], list(lora.values()))
        if attention_backend is not None:
            pipeline.transformer.set_attention_backend(attention_backend)
        if cuda_graphs:
            pipeline.enable_cuda_graphs()
        return pipeline.compile() if compile else pipeline

    @classmethod
    def from_pipe(cls, pipeline: "Cosmos3Pipeline", **overrides: Any) -> Self:
        """Another pipeline on the same weights, which keep their dtype and device."""
        flags = {flag: pipeline.config[flag] for flag in FLAGS}
        own = {name: getattr(pipeline, name, None) for name in ("defaults", "video_negative_prompt")}
        changes = _overrides(
            {"safety_checker": pipeline.safety_checker, **overrides}
            if "enable_safety_checker" not in overrides
            else overrides
        )
        new = cls(**{**pipeline.components, **flags, **own, **changes})
        new.register_to_config(_name_or_path=pipeline.name_or_path)
        if not overrides.keys() & {"safety_checker", "enable_safety_checker"}:  # what the checkpoint asks for stays
            new.register_to_config(enable_safety_checker=flags["enable_safety_checker"])
        if new.transformer is pipeline.transformer:
            new.sessions, new._upsamplers = pipeline.sessions, pipeline._upsamplers
        if "enable_tokenization_cache" not in overrides and isinstance(pipeline, Cosmos3Pipeline):
            new._inputs = pipeline._inputs
        new.set_progress_bar_config(**getattr(pipeline, "_progress_bar_config", {}))
        return new

    @classmethod
    def check_arguments(cls, **arguments: Any) -> None:
        """Raise the `ValueError` that a call with these arguments would, as far as that shows without weights."""
        if cls._schema is None:
            raise NotImplementedError(f"{cls.__name__} checks its arguments only when it is called.")
        cls._schema.check_alone(arguments)

    def default_arguments(self, recipe: str = DEFAULT_RECIPE) -> dict[str, Any]:
        """The values that a call takes for what it leaves out. A `ValueError` if the checkpoint lacks this mode."""
        if self._schema is None:
            raise NotImplementedError(f"{type(self).__name__} has its defaults in its signature.")
        defaults = self._defaults(self._schema.kind, recipe)
        if defaults.get("negative_prompt") is CHECKPOINTS_NEGATIVE:
            defaults["negative_prompt"] = self.video_negative_prompt or ""
        return defaults

    def save_pretrained(
        self, save_directory: PathLike, safe_serialization: bool = True, *, max_shard_size: int | str = "5GB"
    ) -> None:
        """Write the published layout, which stock diffusers loads too. A safety checker is not saved."""
        if not safe_serialization:
            raise ValueError("`safe_serialization` cannot be turned off: pickles are neither written nor read.")
        write_folder(Path(save_directory).expanduser(), self, max_shard_size)

    def enable_cache(self, config: Any, calibrator_config: Any = None) -> None:
        """Skip steps, at some cost to the picture, on every pipeline that shares this transformer.

        Args:
            config: A `SeaCacheConfig`, "seacache" for its defaults, a `cache_dit.DBCacheConfig`, or the path of a
                file that `omni tune-cache` wrote.
            calibrator_config: With cache-dit, a calibrator such as `cache_dit.TaylorSeerCalibratorConfig()`.
        """
        self.transformer.enable_cache(read_choice(config, self.transformer.spec.num_hidden_layers, calibrator_config))

    def disable_cache(self) -> None:
        self.transformer.disable_cache()

    @property
    def tokenization_stats(self) -> TokenizationStats | None:
        return self._inputs.stats

    @property
    def interrupt(self) -> bool:
        return self._interrupt

    @property
    def guidance_scale(self) -> Any:
        return self._guidance_scale

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self._guidance_scale != 1

    @property
    def num_timesteps(self) -> int | None:
        return self._num_timesteps

    @property
    def current_timestep(self) -> torch.Tensor | None:
        return self._current_timestep

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_interrupt", "_guidance_scale") and value is not False and not self._in_call:
            raise AttributeError(
                f"Set `{name}` on the pipeline that your `callback_on_step_end` receives as its first argument. "
                "This one may be serving other calls."
            )
        super().__setattr__(name, value)

    def _input_processor(self) -> InputProcessor:
        inputs, tokenizer = self._inputs.current(self.text_tokenizer), self.text_tokenizer
        if "<|vision_start|>" not in inputs.control_ids or None in (tokenizer.eos_token, tokenizer.chat_template):
            raise ValueError("`text_tokenizer` needs a chat template, an EOS token and the token <|vision_start|>.")
        if inputs is not self._inputs:
            self._inputs = inputs
        return inputs

    @property
    def _family(self) -> str:
        """Told by the config, never by the folder's name."""
        return "distilled" if distilled_sigmas(self.scheduler) else "edge" if self.transformer.spec.is_edge else "base"

    def _defaults(self, kind: str, recipe_name: str) -> dict[str, Any]:
        recipe, sigmas = find_recipe(recipe_name), distilled_sigmas(self.scheduler)
        modes: Sequence[str] = self.defaults.modes or (["image", "video"] if sigmas else [kind])
        if kind not in modes:
            raise ValueError(f"This checkpoint was trained for {' and '.join(modes)} only, not for {kind}.")
        return {
            "use_system_prompt": self.config.default_use_system_prompt,
            **recipe.defaults[kind],
            **recipe.family_defaults.get(self._family, {}).get(kind, {}),
            **(getattr(self.defaults, kind, {}) if recipe_name == DEFAULT_RECIPE else {}),
            **(_distilled_settings(sigmas) if sigmas else {}),
        }

    def _begin(
        self,
        schema: type[R],
        arguments: Mapping[str, Any],
        suited: Mapping[str, Any] | None = None,
        *,
        checked: bool = True,
    ) -> Call[R]:
        """Check a call's arguments, and let the safety checker read its prompts unless the call is not `checked`.

        An argument that is None takes its value from `suited`, the defaults that suit this input, or else the recipe.
        """
        step_cache = active_choice(self.transformer, arguments.get("step_cache"))
        given: dict[str, Any] = vars(step_cache).copy() if isinstance(step_cache, FewerSteps) else {}
        given |= {name: value for name, value in arguments.items() if value is not None and value is not self}
        merged = self._defaults(schema.kind, given.setdefault("recipe", DEFAULT_RECIPE)) | dict(suited or {}) | given
        if merged.get("negative_prompt") is CHECKPOINTS_NEGATIVE:
            merged["negative_prompt"] = self.video_negative_prompt or ""
            if self.video_negative_prompt is None:
                warnings.warn(
                    "The checkpoint has no assets/negative_prompt.json, so `negative_prompt` is empty.", stacklevel=2
                )
        request = schema.check(merged)
        self._check_against_checkpoint(request)
        call = Call(self, request, step_cache)
        if not checked:
            call.pipeline.safety_checker = None
        check_prompts(call.pipeline.safety_checker, request.prompt)
        if upsample := getattr(request, "upsample", None):
            with call.timed("upsample"):
                self._upsamplers.lend(upsample, self, call.use_captions)
            check_prompts(call.pipeline.safety_checker, call.request.prompt)
        return call

    def _check_against_checkpoint(self, request: Request) -> None:
        step = self.vae.config.scale_factor_spatial
        sizes = {"height": request.height, "width": request.width} if isinstance(request, Sized) else {}
        for name, size in sizes.items():
            if size % step:
                nearest = " or ".join(str(n * step) for n in (size // step, size // step + 1) if n)
                raise ValueError(f"`{name}` should be a multiple of {step}, such as {nearest} (got {size}).")
        if sigmas := distilled_sigmas(self.scheduler):
            for name, value in _distilled_settings(sigmas).items():
                if getattr(request, name) != value:
                    raise ValueError(
                        f"This distilled checkpoint takes {len(sigmas)} unguided steps: leave `{name}` out."
                    )

    def _latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        space, time = self.vae.config.scale_factor_spatial, self.vae.config.scale_factor_temporal
        return self.transformer.spec.latent_channel, (num_frames - 1) // time + 1, height // space, width // space


def _distilled_settings(sigmas: list[float]) -> dict[str, Any]:
    unguided = {"guidance_scale": 1.0, "guidance_interval": None, "negative_prompt": [""]}
    return {"num_inference_steps": len(sigmas), "flow_shift": "scheduler", **unguided}


def _overrides(options: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> dict[str, Any]:
    """Constructor arguments from the caller. Giving a safety checker, or None, also turns checking on or off."""
    known = (*_COMPONENTS, *FLAGS, "enable_tokenization_cache")
    if unknown := sorted(options.keys() - set(known)):
        raise TypeError(f"`{unknown[0]}` is not an option here. The options are {', '.join((*known, *also_known))}.")
    if "safety_checker" in options:
        return {"enable_safety_checker": options["safety_checker"] is not None, **options}
    return {"safety_checker": None, **options} if options.get("enable_safety_checker") is False else dict(options)
