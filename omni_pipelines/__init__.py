"""The fast and easy way to run NVIDIA's Cosmos3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_models import CheckpointError, Cosmos3VFMTransformer
    from omni_pipelines.cosmos3.action import Cosmos3ActionPipeline
    from omni_pipelines.cosmos3.image import Cosmos3ImagePipeline
    from omni_pipelines.cosmos3.omni import Cosmos3OmniPipeline, CosmosActionCondition
    from omni_pipelines.cosmos3.outputs import ActionOutput, ImageOutput, Stats, VideoOutput
    from omni_pipelines.cosmos3.safety import UnsafeContentError
    from omni_pipelines.cosmos3.transfer import Cosmos3TransferPipeline
    from omni_pipelines.cosmos3.video import Cosmos3VideoPipeline

__all__ = [
    "ActionOutput",
    "CheckpointError",
    "Cosmos3ActionPipeline",
    "Cosmos3ImagePipeline",
    "Cosmos3OmniPipeline",
    "Cosmos3TransferPipeline",
    "Cosmos3VFMTransformer",
    "Cosmos3VideoPipeline",
    "CosmosActionCondition",
    "ImageOutput",
    "Stats",
    "UnsafeContentError",
    "VideoOutput",
]

# Imported on first use, so that `omni --help` does not wait for torch.
_HOMES = {
    "omni_models": ["CheckpointError", "Cosmos3VFMTransformer"],
    "omni_pipelines.cosmos3.action": ["Cosmos3ActionPipeline"],
    "omni_pipelines.cosmos3.image": ["Cosmos3ImagePipeline"],
    "omni_pipelines.cosmos3.omni": ["Cosmos3OmniPipeline", "CosmosActionCondition"],
    "omni_pipelines.cosmos3.outputs": ["ActionOutput", "ImageOutput", "Stats", "VideoOutput"],
    "omni_pipelines.cosmos3.safety": ["UnsafeContentError"],
    "omni_pipelines.cosmos3.transfer": ["Cosmos3TransferPipeline"],
    "omni_pipelines.cosmos3.video": ["Cosmos3VideoPipeline"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
