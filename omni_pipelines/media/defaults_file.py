"""Reads a checkpoint's `omni_defaults.json`, what marks it as a robot policy, and a world model's action statistics."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from omni_models.cosmos3.variants import WORLD_KEY
from omni_models.loading.files import CheckpointError, read_json, read_optional_json
from omni_pipelines.spec.checkpoint import CheckpointDefaults
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.recipes import DROID_POLICY

DEFAULTS = "omni_defaults.json"
POLICY_FILES = ("checkpoint.json", "config.json")
ACTION_STATISTICS = f"{WORLD_KEY}_action_sources/*.json"
_POLICY_KEYS = {"action_chunk_size": "chunk_size", "conditioning_fps": "fps", "domain_name": "domain_name"}


def read_defaults(folder: Path, name: PathLike = "") -> CheckpointDefaults:
    """`name` is the Hub id or the path that the folder was asked for by."""
    path = folder / DEFAULTS
    found = {"policy": _policy_of(folder, name), "action_statistics": _action_statistics_of(folder)}
    try:
        return CheckpointDefaults.model_validate(found | read_optional_json(path))
    except ValidationError as error:
        raise CheckpointError(f"{path} is damaged, or from a newer version of this package: {error}") from error


def _policy_of(folder: Path, name: PathLike) -> dict[str, Any] | None:
    """An export states its chunk, rate and domain. The published DROID policies give only their name."""
    export, root = (read_optional_json(folder / file) for file in POLICY_FILES)
    stated = export["policy"] if isinstance(export.get("policy"), dict) else {}
    policy = {ours: stated[theirs] for theirs, ours in _POLICY_KEYS.items() if theirs in stated}
    names = f"{published_name(name)} {root.get('model')}".lower()
    if policy.get("domain_name") == "droid_lerobot" or ("policy-droid" in names and "domain_name" not in policy):
        is_edge = "edge" in str(root.get("vision_config")) or "edge-policy-droid" in names
        return DROID_POLICY | ({"guidance_interval": (960, 1001)} if is_edge else {}) | policy
    return policy or None


def _action_statistics_of(folder: Path) -> dict[str, Any] | None:
    """The config names one of the files in their folder. Without that file, only normalized actions can be given."""
    named: Any = read_optional_json(folder / "transformer/config.json")
    for key in (WORLD_KEY, "conditioning", "normalizer", "source", "artifact_path"):
        named = named.get(key) if isinstance(named, dict) else None
    for path in folder.glob(ACTION_STATISTICS):
        if path.relative_to(folder).as_posix() == named:
            return {"global": read_json(path).get("global")}
    return None


def published_name(name: PathLike) -> str:
    """Such as Cosmos3-Nano, from a Hub id, a download's folder or a snapshot in the Hub's cache."""
    path = Path(name).expanduser().resolve() if name else Path()
    if path.parent.name == "snapshots":  # models--nvidia--Cosmos3-Nano/snapshots/COMMIT
        return path.parent.parent.name.rpartition("--")[2]
    return path.name


def default_dtype(defaults: CheckpointDefaults) -> torch.dtype | None:
    return getattr(torch, defaults.torch_dtype) if defaults.torch_dtype else None
