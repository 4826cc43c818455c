"""Where a checkpoint's vision tower is. Nothing of it is downloaded or read until an image needs it."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from omni_models.loading.files import CheckpointError, WeightFiles, locate, read_optional_json
from omni_models.vision.preprocessing import PROCESSOR_FILES
from omni_models.vision.spec import VisionSpec, family_of
from omni_models.vision.tower import VisionTower

COSMOS3_FOLDER = "vision_encoder/"


class VisionSource:
    """`subfolder` holds the tower's weights. A Qwen checkpoint has them among its others."""

    def __init__(self, name: str | os.PathLike[str], hub_options: Mapping[str, Any], subfolder: str = "") -> None:
        is_local = any(Path(name, file).is_file() for file in ("config.json", "model_index.json"))
        self.name = Path(name).absolute() if is_local else name  # The working folder may change before first use.
        self.subfolder = subfolder
        self._weights = f"{subfolder}model*.safetensors*"
        self._hub_options = dict(hub_options)

    @cached_property
    def spec(self) -> VisionSpec | None:
        """None for a checkpoint that has no tower, or none that we know."""
        family = family_of(self._config)
        if family is None:
            return None
        return VisionSpec.read(self.fetch(optional=PROCESSOR_FILES), self._config, family)

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_optional_json(self.fetch(optional=["config.json"]) / "config.json")

    def fetch(self, patterns: Sequence[str] = (), optional: Sequence[str] = ()) -> Path:
        """The checkpoint's folder, with those of its files that match."""
        return locate(self.name, patterns, optional, **self._hub_options)

    def files(self) -> dict[str, Path]:
        """The reasoner's configs and the tower's weights, by their paths in the checkpoint. Empty without a tower."""
        if self.spec is None:
            return {}
        patterns = ["config.json", "generation_config.json", *PROCESSOR_FILES, self._weights]
        folder = self.fetch(patterns)
        return {path.relative_to(folder).as_posix(): path for pattern in patterns for path in folder.glob(pattern)}

    def load(self, device: torch.device, dtype: torch.dtype) -> VisionTower:
        if self.spec is None:
            raise CheckpointError(f"{self.name} has no vision tower.")
        folder = self.fetch([self._weights])
        with torch.device("meta"):
            tower = VisionTower(self.spec, self._config)
        return tower.load_weights(WeightFiles(folder / self.subfolder, "model"), device, dtype)
