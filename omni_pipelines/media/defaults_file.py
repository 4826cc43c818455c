"""Reads a checkpoint's `omni_defaults.json`."""

from pathlib import Path

import torch
from pydantic import ValidationError

from omni_models.loading.files import CheckpointError, read_json
from omni_pipelines.spec.checkpoint import CheckpointDefaults

DEFAULTS = "omni_defaults.json"


def read_defaults(folder: Path) -> CheckpointDefaults:
    path = folder / DEFAULTS
    if not path.exists():
        return CheckpointDefaults()
    try:
        return CheckpointDefaults(**read_json(path))
    except ValidationError as error:
        raise CheckpointError(f"{path} is damaged, or from a newer version of this package: {error}") from error


def default_dtype(defaults: CheckpointDefaults) -> torch.dtype | None:
    return getattr(torch, defaults.torch_dtype) if defaults.torch_dtype else None
