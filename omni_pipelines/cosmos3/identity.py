"""Identifies a model by its content, in the same terms whether it is named or loaded. Batches resume by it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from omni_models.cosmos3.media_attention import if_approximate
from omni_models.loading.convrot import transformer_files
from omni_models.loading.files import HUB_OPTIONS, WeightFiles, locate
from omni_models.runtime.checksum import checksum, is_plain
from omni_models.runtime.memory import is_offloaded
from omni_pipelines.cosmos3.checkpoint import dtypes_for
from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.cosmos3.provenance import AsPublished, describe_scheduler, model_changes
from omni_pipelines.diffusion.step_caches.config import active_step_cache, read_step_cache, to_json
from omni_pipelines.media.defaults_file import default_dtype, read_defaults
from omni_pipelines.media.files import file_digest, json_digest
from omni_pipelines.media.public_names import source_name
from omni_pipelines.media.weights import WEIGHTED, weights_digest
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.guiders import read_guider

_RENDERING_PARTS = ("transformer", "vae")  # The audio tokenizer is optional, so it counts only by its files.
_RESULT_FLAGS = ("default_use_system_prompt", "use_native_flow_schedule")
# A batch's manifest holds a digest of these files. So to add one here would render every finished batch again.
_CONFIG_FILES = (
    *("model_index.json", "modular_model_index.json", "omni_defaults.json", "checkpoint.json"),
    *("assets/negative_prompt.json", "scheduler/*.json", "text_tokenizer/*"),
    *(f"{part}/config.json" for part in WEIGHTED),
)


class ModelIdentity(NamedTuple):
    """All that a model's results depend on, as plain data that names no folder."""

    names: dict[str, Any]  # of the model, its revision and its adapters, for people to read
    weights: dict[str, Any]  # the weights, configs and adapters by content, and the dtypes
    approximations: dict[str, str]  # `quantize`, and an `attention_backend` that is not exact
    has_default_dtype: bool  # Nothing asks for a dtype, so it may be loaded in another.


def identify_model(model: PathLike | Cosmos3Pipeline, **load_options: Any) -> ModelIdentity:
    """Of a loaded pipeline, or of what `from_pretrained(model, **load_options)` would load, which is downloaded."""
    if not isinstance(model, Cosmos3Pipeline):
        return _identify_named(os.fspath(model), load_options)
    if load_options:
        raise TypeError(f"A loaded pipeline takes no options for loading (got {min(load_options)}).")
    names = {"model": source_name(model.name_or_path or "")} | _given(revision=model._published.revision)
    transformer = model.transformer
    approximations = _given(quantize=transformer.quantization, attention_backend=transformer.approximate_attention)
    return ModelIdentity(names, _loaded_weights(model), approximations, has_default_dtype=False)


def step_cache_settings(step_cache: Any, pipeline: Cosmos3Pipeline | None = None) -> dict[str, Any] | None:
    """A call's `step_cache`, checked, as a step-cache file holds it. If it is None, the one enabled on `pipeline`."""
    if pipeline is not None:
        config = active_step_cache(pipeline.transformer, step_cache)
    else:
        config = read_step_cache(step_cache) if step_cache else None
    return to_json(config) if config else None


def _identify_named(name: str, options: Mapping[str, Any]) -> ModelIdentity:
    adapters = {source_name(source): float(weight) for source, weight in (options.get("lora") or {}).items()}
    names = {"model": source_name(name)} | _given(revision=options.get("revision"), lora=adapters)
    attention_backend = if_approximate(options.get("attention_backend"))
    approximations = _given(quantize=options.get("quantize"), attention_backend=attention_backend)
    asked = dtypes_for(options.get("torch_dtype"), options.get("dtype"))
    has_default_dtype = not any(asked.values()) and options.keys().isdisjoint(_RENDERING_PARTS)
    return ModelIdentity(names, _named_weights(name, options, asked), approximations, has_default_dtype)


def _named_weights(name: str, options: Mapping[str, Any], asked: Mapping[str, torch.dtype | None]) -> dict[str, Any]:
    given = {part: options[part] for part in _RENDERING_PARTS if part in options}
    shards = [f"{part}/*.safetensors*" for part in WEIGHTED if part not in options]
    hub_options = {option: options[option] for option in HUB_OPTIONS if option in options}
    folder = locate(name, [*_CONFIG_FILES, *shards], **hub_options)

    default = default_dtype(read_defaults(folder))
    dtypes = {part: module.dtype for part, module in given.items()}
    for part in _RENDERING_PARTS - given.keys():
        dtypes[part] = asked[part] or default or _stored_dtype(folder, part)
    adapters = options.get("lora") or {}
    details = {
        "config": _config_digest(folder),
        "adapters": [[adapter_digest(source), float(weight)] for source, weight in adapters.items()],
        "scheduler": "scheduler" in options and describe_scheduler(options["scheduler"]),
        "flags": {flag: options[flag] for flag in _RESULT_FLAGS if flag in options},
        "not_recorded": list(AsPublished().replacing(options).replaced),
        "checksum": given and _checksum(list(given.values())),
    }
    return _described(weights_digest(folder), dtypes, details)


def _loaded_weights(pipeline: Cosmos3Pipeline) -> dict[str, Any]:
    transformer, vae = pipeline.transformer, pipeline.vae
    files = pipeline._published.weights
    with transformer.weights_lock.using():
        changes = model_changes(pipeline._published, transformer, vae, pipeline.scheduler)
        in_memory = _checksum([transformer, vae])
    details = {
        "config": files and _config_digest(files.folder),
        "adapters": [[adapter.get("digest"), adapter["weight"]] for adapter in changes.get("adapters", ())],
        "scheduler": changes.get("scheduler"),
        "not_recorded": changes.get("not_recorded"),
        "checksum": in_memory,
        "guider": _guider_record(pipeline),
    }
    return _described(pipeline.weights_digest, {"transformer": transformer.dtype, "vae": vae.dtype}, details)


def _guider_record(pipeline: Cosmos3Pipeline) -> dict[str, Any] | None:
    if (guider := read_guider(pipeline.guider)) is None:
        return None
    if guider.record is None:
        raise ArgumentError("A batch could not tell when a function as `guider` has changed. Use one of diffusers'.")
    return guider.record


def _described(digest: str | None, dtypes: Mapping[str, torch.dtype], details: Mapping[str, Any]) -> dict[str, Any]:
    dtype = {part: str(dtypes[part]).removeprefix("torch.") for part in _RENDERING_PARTS}
    return {"digest": digest, "dtype": dtype} | _given(**details)


def _given(**facts: Any) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value}


def _stored_dtype(folder: Path, part: str) -> torch.dtype:
    if part == "transformer":
        return transformer_files(folder / part).dtype_of("embed_tokens.weight")
    files = WeightFiles(folder / part)
    return files.dtype_of(next(iter(files.shapes)))


def _config_digest(folder: Path) -> str | None:
    paths = [path for pattern in _CONFIG_FILES for path in sorted(folder.glob(pattern))]
    return _digest_of(paths) if paths else None


def adapter_digest(source: PathLike) -> str:
    """Of an adapter's file, folder or Hub id, which is downloaded. It covers the file in which peft keeps the alpha."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix == ".safetensors":
        return _digest_of([path, path.with_name("adapter_config.json")])
    folder = locate(source, ["*.safetensors", "adapter_config.json"])
    return _digest_of([*sorted(folder.glob("*.safetensors")), folder / "adapter_config.json"])


def _digest_of(paths: Iterable[Path]) -> str:
    return json_digest([file_digest(path) for path in paths if path.is_file()])


def _checksum(modules: Sequence[nn.Module]) -> str | None:
    """Tells weights apart that were edited or replaced in memory. None where they are not all plain tensors."""
    weights = [weight for module in modules for name, weight in module.named_parameters() if "lora_" not in name]
    is_changed = any(is_offloaded(module) or getattr(module, "quantization", None) for module in modules)
    return checksum(weights) if all(map(is_plain, weights)) and not is_changed else None
