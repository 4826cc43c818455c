"""Reads version 1 of the manifest, which held whole paths and knew a model only by its name.

An entry loses its paths when it is read. Its old key moves to `version_1`, until a run with its job checks and
replaces it.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.media.files import digest_of, file_digest, json_digest
from omni_pipelines.media.metadata import read_metadata
from omni_pipelines.media.public_names import public_settings, source_name, without_folders
from omni_pipelines.spec.modes import input_paths
from omni_pipelines.spec.resolve import layered, with_size_in_pixels

_CHANGES = {"adapters", "quantize", "revision", "not_recorded", "scheduler"}  # that it noted of a loaded pipeline
_REPLACEABLE = ("transformer", "vae", "text_tokenizer", "use_native_flow_schedule")


def upgraded(entry: Mapping[str, Any]) -> dict[str, Any]:
    new = {**entry, "omni_batch": 2, "settings": public_settings(entry["settings"])}
    new["version_1"] = {name: new.pop(name) for name in ("key", "weights") if name in entry}
    if "model" in entry:
        new["version_1"]["model"] = digest_of(entry["model"])[:32]
        new["model"] = source_name(entry["model"])
    if "lora" in entry:
        new["lora"] = {source_name(source): weight for source, weight in entry["lora"].items()}
    if "error" in entry:
        new["error"] = without_folders(entry["error"], input_paths(entry["settings"]).values())
    return new


def dtype_of(file: Path) -> str | None:
    """Only the file itself says, and only if the dtype was not the checkpoint's own."""
    try:
        return read_metadata(file).get("dtype")
    except (ValueError, OSError):
        return None


def predates_folders(entry: Mapping[str, Any]) -> bool:
    return "version_1" in entry and "weights" not in entry["version_1"]


class Version1(NamedTuple):
    """What version 1 would have written of the present run."""

    keyed: Mapping[str, Any]
    weights: Mapping[str, Any]

    @classmethod
    def of_loaded(cls, name: str, keyed: Mapping[str, Any], facts: Mapping[str, Any]) -> "Version1":
        """`facts` has the pipeline's `names`, `weights` and `approximations` of today."""
        options = {option: value for option, value in keyed.items() if option != "quantize"}
        changes = {key: facts[key] for key in facts.keys() & _CHANGES}
        return cls({"model": name.rstrip("/"), **options}, changes)

    @classmethod
    def of_named(cls, model: str, keyed: Mapping[str, Any], load_options: Mapping[str, Any]) -> "Version1":
        adapters = {str(source): float(weight) for source, weight in (load_options.get("lora") or {}).items()}
        sources = [Path(source).expanduser() for source in adapters]
        paths = [path for source in sources for path in (source, *sorted(source.glob("*.safetensors")))]
        digests = [file_digest(path) for path in paths if path.is_file()]
        weights = {"revision": load_options.get("revision"), "adapters": digests}
        options = {**keyed, "lora": adapters} if adapters else dict(keyed)
        return cls({"model": model.rstrip("/"), **options}, {name: value for name, value in weights.items() if value})

    def has_model_of(self, entry: Mapping[str, Any]) -> bool:
        return entry["version_1"].get("model") in (None, digest_of(self.keyed["model"])[:32])

    def is_current(self, entry: Mapping[str, Any], mode: str, arguments: dict[str, Any]) -> bool:
        """`arguments` has the inputs by content."""
        old = entry["version_1"]
        if _comparable(old.get("weights", self.weights)) != _comparable(self.weights):
            return False
        readings = [arguments] if "weights" in old else _first_releases_readings(mode, arguments, entry["settings"])
        keys = (json_digest([self.keyed, mode, reading]) for reading in readings)
        return old.get("key") in keys


def _comparable(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 noticed only some of the ways to replace a component."""
    causes = [cause for cause in weights.get("not_recorded", ()) if cause not in _REPLACEABLE]
    return {**weights, "not_recorded": causes}


def _first_releases_readings(
    mode: str, arguments: dict[str, Any], settings: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments that the same row may have given in the versions that wrote no `weights`.

    They took an `aspect_ratio` at tier 720, and did not fill in cosmos-framework's defaults. In its transfer jobs,
    which now have `max_frames`, they also took the length and the size from the row. `settings` are the file's own.
    """
    arguments = {name: value for name, value in with_size_in_pixels(mode, arguments).items() if name != "upsample_seed"}
    # Each choice lists the alternatives for some of the arguments, where None means that one was left out.
    choices = [[{}, {name: None}] for name in ("fps", "chunk_size") if arguments.get(name) == settings.get(name)]
    if arguments.pop("max_frames", None):
        choices.append([{}, {"num_frames": settings.get("num_frames")}])
        choices.append([{}, {"height": settings.get("height"), "width": settings.get("width")}])
    for changes in product(*choices):
        reading = layered(arguments, *changes)
        yield {name: value for name, value in reading.items() if value is not None}
