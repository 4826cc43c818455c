"""Describes a batch's model by its content, in the same terms whether it is named or loaded."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_models.loading.files import HUB_OPTIONS, WeightFiles, locate
from omni_models.runtime.memory import is_offloaded
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.store.log import Entries, Entry
from omni_pipelines.cosmos3.checkpoint import dtypes_for
from omni_pipelines.cosmos3.provenance import AsPublished, describe_scheduler, model_changes
from omni_pipelines.media.defaults_file import default_dtype, read_defaults
from omni_pipelines.media.files import file_digest, json_digest
from omni_pipelines.media.metadata import read_metadata
from omni_pipelines.media.public_names import source_name
from omni_pipelines.media.weights import WEIGHTED, weights_digest

_RENDERING_PARTS = ("transformer", "vae")  # The audio tokenizer is optional, so it counts only by its files.
_DTYPES = ("float32", "bfloat16", "float16")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
_RESULT_FLAGS = ("default_use_system_prompt", "use_native_flow_schedule")
# The manifest holds a digest of these files. So to add one here would render every finished batch again.
_CONFIG_FILES = (
    *("model_index.json", "modular_model_index.json", "omni_defaults.json", "checkpoint.json"),
    *("assets/negative_prompt.json", "scheduler/*.json", "text_tokenizer/*"),
    *(f"{part}/config.json" for part in WEIGHTED),
)


def named_weights(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `from_pretrained(name, **options)` would load. A model on the Hub is downloaded for this."""
    given = {part: options[part] for part in _RENDERING_PARTS if part in options}
    shards = [f"{part}/*.safetensors*" for part in WEIGHTED if part not in options]
    hub_options = {option: options[option] for option in HUB_OPTIONS if option in options}
    folder = locate(name, [*_CONFIG_FILES, *shards], **hub_options)

    asked = dtypes_for(options.get("torch_dtype"), options.get("dtype"))
    default = default_dtype(read_defaults(folder))
    dtypes = {part: module.dtype for part, module in given.items()}
    for part in _RENDERING_PARTS - given.keys():
        dtypes[part] = asked[part] or default or _stored_dtype(folder, part)
    adapters = options.get("lora") or {}
    details = {
        "config": _config_digest(folder),
        "adapters": [[_adapter_digest(source), float(weight)] for source, weight in adapters.items()],
        "scheduler": "scheduler" in options and describe_scheduler(options["scheduler"]),
        "flags": {flag: options[flag] for flag in _RESULT_FLAGS if flag in options},
        "not_recorded": list(AsPublished().replacing(options).replaced),
        "checksum": given and _checksum(list(given.values())),
    }
    return _described(weights_digest(folder), dtypes, details)


def loaded_weights(pipeline: Any) -> dict[str, Any]:
    transformer, vae, files = pipeline.transformer, pipeline.vae, pipeline._published.weights
    with transformer.weights_lock.using():
        changes = model_changes(pipeline._published, transformer, vae, pipeline.scheduler)
        checksum = _checksum([transformer, vae])
    details = {
        "config": files and _config_digest(files.folder),
        "adapters": [[adapter.get("digest"), adapter["weight"]] for adapter in changes.get("adapters", ())],
        "scheduler": changes.get("scheduler"),
        "not_recorded": changes.get("not_recorded"),
        "checksum": checksum,
    }
    return _described(files and files.digest, {"transformer": transformer.dtype, "vae": vae.dtype}, details)


def model_names(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    is_named = isinstance(model, str)
    others = {
        "revision": options.get("revision") if is_named else model._published.revision,
        "lora": {source_name(source): float(weight) for source, weight in (options.get("lora") or {}).items()},
    }
    name = model if is_named else model.name_or_path or ""
    return {"model": source_name(name)} | {key: value for key, value in others.items() if value}


def leaves_dtype_open(options: Mapping[str, Any]) -> bool:
    asked = dtypes_for(options.get("torch_dtype"), options.get("dtype"))
    return not any(asked.values()) and options.keys().isdisjoint(_RENDERING_PARTS)


def recorded_dtype(folder: Path, jobs: Sequence[Job]) -> dict[str, str] | None:
    """The dtypes of the transformer and the VAE that made the newest finished file of these jobs."""
    with Entries(folder) as entries:
        done = (entry for job in jobs if (entry := entries.get(job.name)).get("status") == "done")
        newest: Entry = max(done, key=lambda entry: entry.get("time", 0), default={})
    dtypes = newest.get("weights", {}).get("dtype")
    if "version_1" in newest:  # Only the file itself says, and only if the dtype was not the checkpoint's own.
        with suppress(ValueError, OSError):
            dtypes = dict.fromkeys(_RENDERING_PARTS, read_metadata(folder / newest["file"]).get("dtype"))
    is_known = isinstance(dtypes, dict) and all(dtypes.get(part) in _DTYPES for part in _RENDERING_PARTS)
    return dtypes if is_known else None


def _described(digest: str | None, dtypes: Mapping[str, torch.dtype], details: Mapping[str, Any]) -> dict[str, Any]:
    dtype = {part: str(dtypes[part]).removeprefix("torch.") for part in _RENDERING_PARTS}
    return {"digest": digest, "dtype": dtype} | {name: value for name, value in details.items() if value}


def _stored_dtype(folder: Path, part: str) -> torch.dtype:
    files = WeightFiles(folder / part, strip="model.")
    return files.dtype_of("embed_tokens.weight" if part == "transformer" else next(iter(files.shapes)))


def _config_digest(folder: Path) -> str | None:
    paths = [path for pattern in _CONFIG_FILES for path in sorted(folder.glob(pattern))]
    return _digest_of(paths) if paths else None


def _adapter_digest(source: Any) -> str:
    """peft keeps an adapter's alpha in a file beside it."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix == ".safetensors":
        return _digest_of([path, path.with_name("adapter_config.json")])
    folder = locate(source, ["*.safetensors", "adapter_config.json"])
    return _digest_of([*sorted(folder.glob("*.safetensors")), folder / "adapter_config.json"])


def _digest_of(paths: Iterable[Path]) -> str:
    return json_digest([file_digest(path) for path in paths if path.is_file()])


def _checksum(modules: Sequence[nn.Module]) -> str | None:
    """Tells weights apart that were edited or replaced in memory. None where they are not all there as plain tensors.

    It hashes the sum of the bits in each row and in each column. That is exact on any device, and takes a GPU a
    moment, whereas hashing 30 GB would take half a minute.
    """
    weights = [weight for module in modules for name, weight in module.named_parameters() if "lora_" not in name]
    is_plain = all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
    if not is_plain or any(is_offloaded(module) or getattr(module, "quantization", None) for module in modules):
        return None
    digest = hashlib.sha256()
    for weight in weights:
        bits = torch.atleast_2d(weight.detach().view(_INTEGERS[weight.itemsize])).flatten(1)
        for dim in (0, 1):
            digest.update(bits.sum(dim, dtype=bits.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
