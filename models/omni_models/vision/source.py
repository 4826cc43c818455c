"""Where a checkpoint's vision tower is. Nothing of it is downloaded or read until a picture needs it."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from omni_models.loading.files import CheckpointError, WeightFiles, locate, read_json
from omni_models.vision.spec import CONFIG_FILES, VisionSpec, family_of
from omni_models.vision.tower import VisionTower

COSMOS3_FOLDER = "vision_encoder/"


class VisionSource:
    """`subfolder` holds the tower's weights. A Qwen checkpoint has them among its others."""

    def __init__(self, name: str | os.PathLike[str], hub_options: Mapping[str, Any], subfolder: str = "") -> None:
        is_local = Path(name, "config.json").is_file()
        self.name = Path(name).absolute() if is_local else name  # The working folder may change before first use.
        self.subfolder = subfolder
        self._hub_options = dict(hub_options)

    @cached_property
    def spec(self) -> VisionSpec | None:
        """None for a checkpoint that has no tower, or none that we know."""
        folder, config = self._config
        family = family_of(config)
        return None if family is None else VisionSpec.read(folder, config, family)

    @cached_property
    def _config(self) -> tuple[Path, dict[str, Any]]:
        folder = locate(self.name, CONFIG_FILES, **self._hub_options)
        return folder, read_json(folder / "config.json") if (folder / "config.json").exists() else {}

    def load(self, device: torch.device, dtype: torch.dtype) -> VisionTower:
        if self.spec is None:
            raise CheckpointError(f"{self.name} has no vision tower.")
        folder = locate(self.name, [f"{self.subfolder}model*.safetensors*"], **self._hub_options)
        with torch.device("meta"):
            tower = VisionTower(self.spec, self._config[1])
        return tower.load_weights(WeightFiles(folder / self.subfolder, "model"), device, dtype)
