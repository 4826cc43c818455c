"""`omni_defaults.json`, in which a checkpoint may say how it is best used."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from omni_models.checkpoint import CheckpointError, read_json

DEFAULTS = "omni_defaults.json"


class CheckpointDefaults(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    torch_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    modes: list[Literal["image", "video", "action", "transfer"]] | None = None  # all it was trained for, if it says
    image: dict[str, Any] = {}  # arguments, which override the default recipe's
    video: dict[str, Any] = {}
    upsampler: str | None = None  # the model that `upsample=True` means, if not its own reasoner
    upsampling: dict[str, Any] = {}  # of a language model: the arguments of its `Upsampler`

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.torch_dtype) if self.torch_dtype else None


def read_defaults(folder: Path) -> CheckpointDefaults:
    try:
        return CheckpointDefaults(**(read_json(folder / DEFAULTS) if (folder / DEFAULTS).exists() else {}))
    except ValidationError as error:
        cause = f"is damaged, or from a newer version of this package: {error}"
        raise CheckpointError(f"{folder / DEFAULTS} {cause}") from error
