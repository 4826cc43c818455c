"""Reads and writes a pipeline's folder, in the layout of the published checkpoints."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers import AutoencoderKLWan, ModelMixin, SchedulerMixin

from omni_models.cosmos3.checkpoint import PUBLISHED_CLASS, read_config
from omni_models.cosmos3.community import NVFP4_MARK
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.cosmos3.variants import WORLD_CLASSES, WORLD_KEY, fault_of_pipeline_class
from omni_models.loading.files import (
    CheckpointError,
    WeightFiles,
    checking,
    chosen_dtype,
    locate,
    read_json,
    staged_weights,
    write_json,
)
from omni_models.runtime.mapped_files import MappedFiles
from omni_models.vae.sound_tokenizer import Cosmos3AVAEAudioTokenizer
from omni_pipelines.cosmos3.provenance import AsPublished, describe_scheduler
from omni_pipelines.cosmos3.safety import load_guardrail
from omni_pipelines.diffusion.solvers.schedule import distilled_sigmas
from omni_pipelines.media.defaults_file import (
    ACTION_STATISTICS,
    DEFAULTS,
    POLICY_FILES,
    default_dtype,
    published_name,
    read_defaults,
)
from omni_pipelines.media.weights import WEIGHTED, LoadedWeights
from omni_pipelines.spec.checkpoint import IS_NO_WORLD_MODEL, IS_WORLD_MODEL, Checkpoint, CheckpointDefaults
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.world_model import WorldModel
from omni_pipelines.text.folder import read_tokenizer

INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
NEGATIVE = "assets/negative_prompt.json"
OPTIONAL_FILES = (MODULAR_INDEX, DEFAULTS, NEGATIVE, *POLICY_FILES)  # diffusers does not need these.
FLAGS = {"enable_safety_checker": True, "default_use_system_prompt": True, "use_native_flow_schedule": False}
_HOME_OF_NEGATIVE = "nvidia/Cosmos3-Nano"  # Its negative prompt equals the one that is built into cosmos-framework.


class Loaded(NamedTuple):
    arguments: dict[str, Any]  # of a pipeline's constructor
    published: AsPublished
    mapped_files: list[MappedFiles]  # of the components other than the transformer, which watches its own


def read_folder(
    name: PathLike,
    dtypes: Mapping[str, torch.dtype | None],
    given: Mapping[str, Any],
    hub_options: Mapping[str, Any],
    wants_world_model: bool | None = None,
    **loading: Any,
) -> Loaded:
    """What is `given` is not loaded.

    The root weight index and `vision_encoder/` describe the reasoner, and are not read here.
    """
    # Whatever can be refused without the weights is refused before they are downloaded.
    own_parts = [part for part in WEIGHTED if part not in given]
    small_files = [INDEX, "scheduler/*", "text_tokenizer/*", *(f"{part}/config.json" for part in own_parts)]
    small_files += [f"transformer/{NVFP4_MARK}", ACTION_STATISTICS]
    folder = locate(name, small_files, OPTIONAL_FILES, **hub_options)
    index = read_index(folder)
    if "transformer" in own_parts:
        _require_kind(folder, index, wants_world_model)
    defaults = read_defaults(folder, name)
    may_lack_scheduler = "scheduler" in given and not (folder / "scheduler").exists()
    scheduler = None if may_lack_scheduler else read_scheduler(folder / "scheduler", index)
    negative = _read_negative_prompt(folder) or _nanos_negative_prompt(name, hub_options)
    arguments = {flag: index.get(flag, default) for flag, default in FLAGS.items()}
    arguments |= {"scheduler": scheduler, "defaults": defaults, "video_negative_prompt": negative}
    arguments |= given
    if "text_tokenizer" not in given:
        arguments["text_tokenizer"] = read_tokenizer(folder / "text_tokenizer")
    if arguments["enable_safety_checker"] and arguments.get("safety_checker") is None:
        arguments["safety_checker"] = load_guardrail()

    folder = locate(name, [f"{part}/*.safetensors*" for part in own_parts] or [INDEX], **hub_options)
    weights = LoadedWeights(folder)
    dtype_of = {part: dtypes[part] or default_dtype(defaults) for part in WEIGHTED}
    if "vae" in own_parts:
        arguments["vae"] = _read_model(AutoencoderKLWan, folder / "vae", dtype_of["vae"])
    audio_library, *_ = index.get("sound_tokenizer") or [None]
    if "sound_tokenizer" in own_parts and audio_library is not None:
        arguments["sound_tokenizer"] = _read_sound_tokenizer(folder / "sound_tokenizer", dtype_of["sound_tokenizer"])
    if "transformer" in own_parts:
        arguments["transformer"] = Cosmos3VFMTransformer.from_pretrained(
            folder / "transformer", torch_dtype=dtype_of["transformer"], **loading
        )
    published = AsPublished(
        scheduler=describe_scheduler(scheduler) if scheduler else {},
        dtype=default_dtype(defaults),
        revision=hub_options.get("revision"),
        weights=weights,
    )
    others = [part for part in own_parts if part != "transformer" and part in arguments]
    mapped_files = [WeightFiles(folder / part).mapped_by(arguments[part]) for part in others]
    return Loaded(arguments, published.replacing(given), mapped_files)


def _require_kind(folder: Path, index: Mapping[str, Any], wants_world_model: bool | None) -> None:
    """A world model has Nano's tensors, so the other pipelines would load it and run it wrongly."""
    is_world_model = world_model_of(read_config(folder / "transformer")) is not None
    if index.get("_class_name") in WORLD_CLASSES and not is_world_model:
        raise CheckpointError(f"{folder} names {index['_class_name']}, but its transformer's config lacks {WORLD_KEY}.")
    if wants_world_model not in (None, is_world_model):
        raise CheckpointError(f"{folder} holds {IS_WORLD_MODEL if is_world_model else IS_NO_WORLD_MODEL}")


def world_model_of(transformer: Cosmos3Config) -> WorldModel | None:
    if not transformer.is_causal:
        return None
    with checking(f"{WORLD_KEY} in the transformer's config.json"):
        return WorldModel.model_validate(transformer.cosmos3_nano_sim_bimanual)


def dtypes_for(*spellings: Any) -> dict[str, torch.dtype | None]:
    """Each component's dtype. As in diffusers, a dict gives one for each component that it names, and a "default"."""
    by_part = [given if isinstance(given, Mapping) else {"default": given} for given in spellings]
    if unknown := {key for given in by_part for key in given} - {*WEIGHTED, "default"}:
        raise ArgumentError("`torch_dtype` names {!r}. It may name {} and default.", min(unknown), ", ".join(WEIGHTED))
    return {part: chosen_dtype(*(given.get(part, given.get("default")) for given in by_part)) for part in WEIGHTED}


def read_index(folder: Path) -> dict[str, Any]:
    index = {}
    if (folder / MODULAR_INDEX).exists():
        index = read_json(folder / MODULAR_INDEX)
    # A modular index is enough on its own. If both exist, the standard index takes precedence.
    if not index or (folder / INDEX).exists():
        index |= read_json(folder / INDEX)
    if fault := fault_of_pipeline_class(str(index.get("_class_name"))):
        raise CheckpointError(f"{folder} {fault}")
    return index


def read_model_index(name: PathLike, revision: str | None = None) -> dict[str, Any] | None:
    """A checkpoint's `model_index.json`, or None for a language model. No weights are fetched."""
    path = locate(name, ["config.json", INDEX], revision=revision) / INDEX
    return read_json(path) if path.exists() else None


def read_scheduler(folder: Path, index: Mapping[str, Any]) -> SchedulerMixin:
    return build_scheduler(read_json(folder / "scheduler_config.json"), index, folder)


def build_scheduler(config: Mapping[str, Any], index: Mapping[str, Any], source: Path) -> SchedulerMixin:
    config = dict(config)
    kind = getattr(diffusers, str(config.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, SchedulerMixin)):
        raise CheckpointError(f"{source} names {config.get('_class_name')!r}, which is no scheduler of diffusers.")
    # Distilled checkpoints give their sigmas here, in the modular index, or in both.
    fixed = config.pop("fixed_step_sampler_config", None) or {}
    config.pop("fixed_step_requires_explicit_sigmas", None)
    scheduler: SchedulerMixin = kind.from_config(config)  # type: ignore[attr-defined]
    sigmas = index.get("distilled_sigmas") or fixed.get("t_list")
    if sigmas:
        scheduler.register_to_config(fixed_step_sampler_config=fixed | {"t_list": sigmas})
    return scheduler


def _read_negative_prompt(folder: Path) -> str | None:
    path = folder / NEGATIVE
    return json.dumps(read_json(path)) if path.exists() else None


def is_published(name: PathLike) -> bool:
    return published_name(name).lower().startswith("cosmos3-")


def _nanos_negative_prompt(name: PathLike, hub_options: Mapping[str, Any]) -> str | None:
    """For a published checkpoint that comes without one. If it is out of reach, only a call that needs it fails."""
    if not is_published(name) or name == _HOME_OF_NEGATIVE:
        return None
    options = {option: value for option, value in hub_options.items() if option != "revision"}
    try:
        return _read_negative_prompt(locate(_HOME_OF_NEGATIVE, [NEGATIVE], **options))
    except OSError:
        return None


def _read_sound_tokenizer(folder: Path, dtype: torch.dtype | None) -> Cosmos3AVAEAudioTokenizer:
    """Loads in the file's own dtype first, because a conversion at that point would read all the weights."""
    tokenizer = _read_model(Cosmos3AVAEAudioTokenizer, folder, None).defer_loading()
    return tokenizer if dtype is None else tokenizer.type(dtype)


def _read_model(kind: type[ModelMixin], folder: Path, dtype: torch.dtype | None) -> ModelMixin:
    """Loads a diffusers model. A missing weight is an error here, whereas diffusers would only warn."""
    read_json(folder / "config.json")
    files = WeightFiles(folder)
    try:
        dtype = dtype or files.dtype_of(next(iter(files.shapes)))
        model, report = kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, output_loading_info=True)
    except ValueError as error:
        raise CheckpointError(f"The weights in {folder} do not fit its config.json: {error}") from error
    if missing := report["missing_keys"]:
        raise CheckpointError(f"The weights in {folder} lack {len(missing)} tensors, such as {sorted(missing)[0]}.")
    return model.requires_grad_(False)


def write_folder(
    folder: Path,
    components: Mapping[str, Any],
    config: Mapping[str, Any],
    defaults: CheckpointDefaults,
    video_negative_prompt: str | None,
    vision_files: Mapping[str, Path],
    shard_size: int | str,
) -> None:
    with staged_weights(folder) as aside:
        _write_components(aside, components, config, shard_size)
        _write_defaults(aside, defaults, video_negative_prompt)
        for name, source in vision_files.items():
            (aside / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, aside / name)
        outdated = [name for name in (MODULAR_INDEX, DEFAULTS, NEGATIVE) if not (aside / name).exists()]
    for name in outdated:
        (folder / name).unlink(missing_ok=True)


def _write_components(folder: Path, parts: Mapping[str, Any], config: Mapping[str, Any], shard_size: int | str) -> None:
    """The index uses diffusers' class names, so that diffusers and every pipeline here can load the folder."""
    index: dict[str, Any] = {"_class_name": "Cosmos3OmniPipeline", "_diffusers_version": diffusers.__version__}
    if world := world_model_of(parts["transformer"].spec):  # diffusers would run it wrongly, and lacks these classes.
        for_actions, for_controls = WORLD_CLASSES
        index["_class_name"] = for_actions if world.takes_actions else for_controls
    for name, part in parts.items():
        if part is None or name == "safety_checker":
            index[name] = [None, None]
            continue
        options = {"max_shard_size": shard_size} if name in WEIGHTED else {}
        part.save_pretrained(folder / name, **options)
        library = "transformers" if name == "text_tokenizer" else "diffusers"
        class_name = PUBLISHED_CLASS if name == "transformer" else type(part).__name__
        index[name] = [library, class_name]
    write_json(folder / INDEX, index | {flag: config[flag] for flag in FLAGS})


def _write_defaults(folder: Path, defaults: CheckpointDefaults, video_negative_prompt: str | None) -> None:
    if defaults != CheckpointDefaults():
        write_json(folder / DEFAULTS, defaults.model_dump(exclude_none=True))
    if video_negative_prompt is not None:
        (folder / NEGATIVE).parent.mkdir(exist_ok=True)
        write_json(folder / NEGATIVE, json.loads(video_negative_prompt))


def describe_checkpoint(
    transformer: Cosmos3Config,
    vae: Mapping[str, Any],
    scheduler: SchedulerMixin | None,
    flags: Mapping[str, Any],
    defaults: CheckpointDefaults,
    video_negative_prompt: str | None,
    *,
    has_sound_tokenizer: bool,
) -> Checkpoint:
    """From the configs, which a loaded pipeline and the memory estimate both have."""
    sigmas = None if scheduler is None or transformer.is_causal else distilled_sigmas(scheduler)
    return Checkpoint(
        is_edge=transformer.is_edge,
        is_published=is_published(flags.get("_name_or_path") or ""),
        distilled_steps=len(sigmas) if sigmas else None,
        spatial_stride=vae["scale_factor_spatial"],
        temporal_stride=vae["scale_factor_temporal"],
        patch_size=transformer.latent_patch_size,
        makes_audio=transformer.sound_gen and has_sound_tokenizer,
        uses_system_prompt=flags.get("default_use_system_prompt", True),
        uses_native_schedule=flags.get("use_native_flow_schedule", False),
        video_negative_prompt=video_negative_prompt,
        world=world_model_of(transformer),
        defaults=defaults,
    )
