"""The components of a Cosmos3 pipeline: how they are loaded, shared with another pipeline and saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import AutoencoderKLWan, Cosmos3AVAEAudioTokenizer, SchedulerMixin
from transformers import PreTrainedTokenizerFast

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.adapters import adapter_names
from omni_models.loading.files import HUB_OPTIONS
from omni_models.loading.quantization import WEIGHT_ONLY, require_known, require_matmul
from omni_models.runtime.memory import keep_freed_memory
from omni_models.runtime.ranks import Parallelism
from omni_models.vision.source import COSMOS3_FOLDER, VisionSource
from omni_pipelines.cosmos3.auto_placement import AutoPlacement, Limits
from omni_pipelines.cosmos3.callbacks import CallbackAttributes
from omni_pipelines.cosmos3.checkpoint import FLAGS, describe_checkpoint, dtypes_for, read_folder, write_folder
from omni_pipelines.cosmos3.device_placement import DevicePlacement, devices_for
from omni_pipelines.cosmos3.lora import LoraMethods
from omni_pipelines.cosmos3.memory import Estimator, Loading, max_cached_text
from omni_pipelines.cosmos3.provenance import UNRECORDABLE, AsPublished, model_changes
from omni_pipelines.cosmos3.safety import PassedPrompts, SafetyChecker, load_guardrail
from omni_pipelines.cosmos3.upsampling.selection import Upsamplers
from omni_pipelines.diffusion.step_caches.registration import register_with_cache_dit
from omni_pipelines.kv.sessions import SessionManager
from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.checkpoint import Checkpoint, CheckpointDefaults
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.guiders import read_guider
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.token_cache import TokenizationStats

_COMPONENTS = ("transformer", "text_tokenizer", "vae", "scheduler", "sound_tokenizer", "safety_checker")
# diffusers' other pipelines have these, so people assign them.
_FOREIGN_COMPONENTS = {
    "tokenizer": "Its tokenizer is `text_tokenizer`.",
    "text_encoder": "The text tower of its `transformer` reads the prompt.",
    "unet": "Its denoiser is `transformer`.",
    "controlnet": "Cosmos3TransferPipeline takes `controls`.",
    "image_processor": "It prepares images itself.",
    "video_processor": "It prepares videos itself.",
}
_LOADING_OPTIONS = (
    *("torch_dtype", "device_map", "max_memory", "low_memory", "quantize"),
    *("lora", "parallel", "compile", "cuda_graphs"),
)


class PipelineComponents(LoraMethods, CallbackAttributes, DevicePlacement):
    _optional_components = ["sound_tokenizer", "safety_checker"]
    _loads_world_models: bool | None = None  # only those, only the others, or with None any checkpoint
    guider: Any = None  # for the calls that give none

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
        self._passed_prompts = PassedPrompts()
        self._vision: VisionSource | None = inherited.get("vision")  # the reasoner's
        self._tokenizer = InputProcessor(text_tokenizer, enable_tokenization_cache)
        self._current_tokenizer()
        register_with_cache_dit()
        keep_freed_memory()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FOREIGN_COMPONENTS:
            raise AttributeError(f"A Cosmos3 pipeline would never use `{name}`. {_FOREIGN_COMPONENTS[name]}")
        if name == "guider":
            read_guider(value)
        if "_published" in vars(self) and name in UNRECORDABLE and value is not vars(self).get(name):
            self._published = self._published.replacing({name: value})  # A saved file must not pass for the original's.
        super().__setattr__(name, value)

    @classmethod
    @torch.inference_mode(False)  # Weights that were made in inference mode could not be moved outside it.
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        torch_dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        dtype: torch.dtype | Mapping[str, torch.dtype] | None = None,
        device_map: Any = None,
        max_memory: Mapping[int | str, int | str | None] | None = None,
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
            device_map: One device such as "cuda", "balanced", or a device for each component. With "auto", each call
                takes the fastest exact way that fits on the best device, and streams the weights that do not.
            max_memory: With "auto", the most to use on each device, such as `{0: "12GiB"}`, or None for all that is
                free there. Beside a GPU, "cpu" limits the pinned memory.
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
        given = _overrides(options, (*_LOADING_OPTIONS, *HUB_OPTIONS))
        limits = _limits_for(device_map, max_memory, given)
        devices = devices_for(device_map if limits is None else limits.device)
        loading: dict[str, Any] = {"low_memory": low_memory, "quantize": quantize, "parallel": parallel}
        if "transformer" in given and (asked := [name for name, value in loading.items() if value]):
            raise ArgumentError("`{}` applies while a transformer loads, so not to one that is given.", asked[0])
        if parallel is not None and (devices or not isinstance(parallel, Parallelism)):
            raise ArgumentError("`parallel` should be a Parallelism, and leaves no choice of `device_map`.")
        require_known(quantize)
        require_matmul(quantize, devices.get("transformer"))
        if quantize in WEIGHT_ONLY:
            require("torchao", "quantize")

        name, dtypes = pretrained_model_name_or_path, dtypes_for(torch_dtype, dtype)
        if limits is not None:
            estimator = Estimator.of(name, **hub_options)
            usual = estimator.usual_workload(cls._usual_mode())
            if quantize and not low_memory:  # A streamed text tower is not quantized, so that is settled now.
                as_asked = Loading(dtypes["transformer"] or estimator.dtype, quantize=quantize)
                budget = estimator.budget(limits.device, limits.device_bytes)
                loading["low_memory"] = estimator.fastest_way(usual, as_asked, budget, limits.device).streams_text
            placement = AutoPlacement(limits, may_keep_text=not loading["low_memory"])
            loading["streamed"] = True
        loaded = read_folder(name, dtypes, given, hub_options, cls._loads_world_models, **loading)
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
        if compile:
            pipeline.compile()
        if limits is not None:
            pipeline.sessions.limit(max_bytes=max_cached_text(placement.budget))
            placement.start(pipeline, usual)
        return pipeline

    @classmethod
    def _usual_mode(cls) -> str | None:
        return None

    def _place(self, devices: Mapping[str, torch.device]) -> None:
        for name, device in {**devices, "safety_checker": devices.get("vae")}.items():
            component = getattr(self, name)
            if device is not None and isinstance(component, torch.nn.Module):
                component.to(device)

    @classmethod
    def from_pipe(cls, pipeline: "PipelineComponents", **overrides: Any) -> Self:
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
        new.guider = getattr(pipeline, "guider", None)
        if new.transformer is pipeline.transformer:
            new.sessions, new._upsamplers = pipeline.sessions, pipeline._upsamplers
        if "enable_tokenization_cache" not in overrides and isinstance(pipeline, PipelineComponents):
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

    def _current_tokenizer(self) -> InputProcessor:
        """A user may have replaced `text_tokenizer`, or added tokens to it."""
        stock = self.text_tokenizer
        current = self._tokenizer.current(stock)
        if "<|vision_start|>" not in current.control_ids or stock.eos_token is None or stock.chat_template is None:
            raise ArgumentError("`text_tokenizer` needs a chat template, an EOS token and the token <|vision_start|>.")
        self._tokenizer = current
        return current


def _limits_for(device_map: Any, max_memory: Any, given: Mapping[str, Any]) -> Limits | None:
    if device_map != "auto":
        if max_memory is not None:
            raise ArgumentError("`max_memory` goes with `device_map` auto (got {!r}).", device_map)
        return None
    if "transformer" in given:
        raise ArgumentError("`device_map` auto streams a transformer from its files, so not one that is given.")
    return Limits.read(max_memory)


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
