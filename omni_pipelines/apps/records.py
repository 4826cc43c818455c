"""What the command and the demo ask of a saved file's record, which `read_metadata` returns."""

from collections.abc import Mapping
from typing import Any

from omni_pipelines.media.migrate import input_digest
from omni_pipelines.spec.files import PathLike


def unrepeatable(record: Mapping[str, Any]) -> list[str]:
    """What shaped the result and cannot be set again by anybody, as phrases that follow "It was made with"."""
    settings = record["settings"]
    causes = [f"{cause} in Python" for cause in record.get("not_recorded") or ()]
    if settings.get("seed") is None:
        causes.append("noise from a generator or from latents")
    if any(adapter.get("weight") is None for adapter in record.get("adapters") or ()):
        causes.append("a LoRA adapter that had a weight for each layer")
    controls = settings.get("controls")
    has_several_controls = isinstance(controls, Mapping) and len(controls) > 1
    if has_several_controls and settings.get("recipe") == "nvidia" and "control_weights" not in settings:
        causes.append("joint attention over its controls, which the recipe nvidia no longer uses")
    return causes


def is_recorded_input(record: Mapping[str, Any], name: str, path: PathLike) -> bool:
    """Whether this file has the content of the input or control `name`. Without a recorded digest, no file has."""
    digest = (record.get("input_digests") or {}).get(name)
    return bool(digest) and input_digest(record, path) == digest
