"""The fast and easy way to run NVIDIA's Cosmos3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_models import CheckpointError, Cosmos3VFMTransformer
    from omni_pipelines.cosmos3.image import Cosmos3ImagePipeline
    from omni_pipelines.cosmos3.outputs import ImageOutput, Stats
    from omni_pipelines.cosmos3.safety import UnsafeContentError

__all__ = [
    "CheckpointError",
    "Cosmos3ImagePipeline",
    "Cosmos3VFMTransformer",
    "ImageOutput",
    "Stats",
    "UnsafeContentError",
]

# Imported on first use, so that `omni --help` does not wait for torch.
_HOMES = {
    "CheckpointError": "omni_models",
    "Cosmos3ImagePipeline": "omni_pipelines.cosmos3.image",
    "Cosmos3VFMTransformer": "omni_models",
    "ImageOutput": "omni_pipelines.cosmos3.outputs",
    "Stats": "omni_pipelines.cosmos3.outputs",
    "UnsafeContentError": "omni_pipelines.cosmos3.safety",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
