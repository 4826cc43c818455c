"""Reads and writes a pipeline's folder, in the layout of the published checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKLWan, ModelMixin, SchedulerMixin

from omni_models.cosmos3.checkpoint import PUBLISHED_CLASS
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.files import CheckpointError, WeightFiles, locate, read_json, staged, write_json
from omni_models.vae.sound_tokenizer import Cosmos3AVAEAudioTokenizer
from omni_pipelines.media.defaults_file import DEFAULTS, default_dtype, read_defaults
from omni_pipelines.spec.checkpoint import CheckpointDefaults
from omni_pipelines.spec.files import PathLike
from omni_pipelines.text.folder import read_tokenizer

INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
NEGATIVE = "assets/negative_prompt.json"
FLAGS = ("enable_safety_checker", "default_use_system_prompt", "use_native_flow_schedule")
_WEIGHTED = ("transformer", "vae", "sound_tokenizer")


def read_folder(
    name: PathLike, dtype: torch.dtype | None, given: Mapping[str, Any], hub_options: Mapping[str, Any], **loading: Any
) -> dict[str, Any]:
    """A pipeline's constructor arguments. What is `given` is neither downloaded nor loaded.

    The root `config.json`, the root weight index and `vision_encoder/` describe the reasoner, and are never read.
    """
    patterns = [INDEX, MODULAR_INDEX, DEFAULTS, NEGATIVE, "scheduler/*", "text_tokenizer/*"]
    for part in _WEIGHTED:
        if part not in given:
            patterns += [f"{part}/*.json", f"{part}/*.safetensors"]
    folder = locate(name, patterns, **hub_options)
    index = read_index(folder)
    defaults = read_defaults(folder)
    dtype = dtype or default_dtype(defaults)
    sound_entry = index.get("sound_tokenizer") or [None]  # [library, class name]
    has_sound = sound_entry[0] is not None
    loaders = {  # The quick ones come first, so that their errors appear before the slow loads.
        "scheduler": lambda: read_scheduler(folder / "scheduler", index),
        "text_tokenizer": lambda: read_tokenizer(folder / "text_tokenizer"),
        "vae": lambda: _read_model(AutoencoderKLWan, folder / "vae", dtype),
        "sound_tokenizer": lambda: _read_sound_tokenizer(folder / "sound_tokenizer", dtype) if has_sound else None,
        "transformer": lambda: Cosmos3VFMTransformer.from_pretrained(
            folder / "transformer", torch_dtype=dtype, **loading
        ),
    }
    flags = {flag: index[flag] for flag in FLAGS if flag in index}
    return {
        **flags,
        "defaults": defaults,
        "video_negative_prompt": read_negative_prompt(folder),
        **{part: load() for part, load in loaders.items() if part not in given},
        **given,
    }


def read_index(folder: Path) -> dict[str, Any]:
    index = {}
    if (folder / MODULAR_INDEX).exists():
        index = read_json(folder / MODULAR_INDEX)
    # A modular index is enough on its own. If both exist, the standard index takes precedence.
    if not index or (folder / INDEX).exists():
        index |= read_json(folder / INDEX)
    if not str(index.get("_class_name")).startswith("Cosmos3"):
        raise CheckpointError(f"{folder} holds a {index.get('_class_name')}, not a Cosmos3 pipeline.")
    return index


def read_scheduler(folder: Path, index: Mapping[str, Any]) -> SchedulerMixin:
    config = read_json(folder / "scheduler_config.json")
    kind = getattr(diffusers, str(config.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, SchedulerMixin)):
        raise CheckpointError(f"{folder} names {config.get('_class_name')!r}, which is no scheduler of diffusers.")
    # Distilled checkpoints give their sigmas here, in the modular index, or in both.
    fixed = config.pop("fixed_step_sampler_config", None) or {}
    config.pop("fixed_step_requires_explicit_sigmas", None)
    scheduler: SchedulerMixin = kind.from_config(config)  # type: ignore[attr-defined]
    sigmas = index.get("distilled_sigmas") or fixed.get("t_list")
    if sigmas:
        scheduler.register_to_config(fixed_step_sampler_config=fixed | {"t_list": sigmas})
    return scheduler


def read_negative_prompt(folder: Path) -> str | None:
    path = folder / NEGATIVE
    if not path.exists():
        return None
    return json.dumps(read_json(path))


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
    shard_size: int | str,
) -> None:
    with staged(folder) as aside:
        _write_components(aside, components, config, shard_size)
        _write_defaults(aside, defaults, video_negative_prompt)
        outdated = [name for name in (MODULAR_INDEX, DEFAULTS) if not (aside / name).exists()]
    for name in outdated:
        (folder / name).unlink(missing_ok=True)


def _write_components(folder: Path, parts: Mapping[str, Any], config: Mapping[str, Any], shard_size: int | str) -> None:
    """The index uses diffusers' class names, so that diffusers and every pipeline here can load the folder."""
    index: dict[str, Any] = {"_class_name": "Cosmos3OmniPipeline", "_diffusers_version": diffusers.__version__}
    for name, part in parts.items():
        if part is None or name == "safety_checker":
            index[name] = [None, None]
            continue
        options = {"max_shard_size": shard_size} if name in _WEIGHTED else {}
        part.save_pretrained(folder / name, **options)
        library = "transformers" if name == "text_tokenizer" else "diffusers"
        class_name = PUBLISHED_CLASS if name == "transformer" else type(part).__name__
        index[name] = [library, class_name]
    write_json(folder / INDEX, index | {flag: config[flag] for flag in FLAGS})


def _write_defaults(folder: Path, defaults: CheckpointDefaults, video_negative_prompt: str | None) -> None:
    if defaults != CheckpointDefaults():
        write_json(folder / DEFAULTS, defaults.model_dump())
    if video_negative_prompt is not None:
        (folder / NEGATIVE).parent.mkdir(exist_ok=True)
        write_json(folder / NEGATIVE, json.loads(video_negative_prompt))
