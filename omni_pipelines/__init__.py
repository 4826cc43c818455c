"""The fast and easy way to run NVIDIA's Cosmos3."""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffusers import SeaCacheConfig

    from omni_models import CheckpointError, Cosmos3VFMTransformer, Parallelism
    from omni_pipelines.batch.jobs import Job, JobFileError, load_jobs
    from omni_pipelines.batch.run import BatchReport, render_batch
    from omni_pipelines.caches.sessions import SessionManager
    from omni_pipelines.cosmos3.action import Cosmos3ActionPipeline
    from omni_pipelines.cosmos3.image import Cosmos3ImagePipeline
    from omni_pipelines.cosmos3.inputs.upsampling import Upsampler
    from omni_pipelines.cosmos3.omni import Cosmos3OmniPipeline, CosmosActionCondition
    from omni_pipelines.cosmos3.results.outputs import ActionOutput, ImageOutput, Stats, VideoOutput
    from omni_pipelines.cosmos3.results.safety import UnsafeContentError
    from omni_pipelines.cosmos3.transfer import Cosmos3TransferPipeline
    from omni_pipelines.cosmos3.video import Cosmos3VideoPipeline
    from omni_pipelines.demo.page import build_demo
    from omni_pipelines.demo.studio import DemoLimits
    from omni_pipelines.kv.config import KVCacheConfig
    from omni_pipelines.media.metadata import read_metadata
    from omni_pipelines.text.inputs import InputProcessor
    from omni_pipelines.text.pipeline import TextOutput, TextPipeline
    from omni_pipelines.text.token_cache import TokenizationCacheConfig

__all__ = [
    "ActionOutput",
    "BatchReport",
    "CheckpointError",
    "Cosmos3ActionPipeline",
    "Cosmos3ImagePipeline",
    "Cosmos3OmniPipeline",
    "Cosmos3TransferPipeline",
    "Cosmos3VFMTransformer",
    "Cosmos3VideoPipeline",
    "CosmosActionCondition",
    "DemoLimits",
    "ImageOutput",
    "InputProcessor",
    "Job",
    "JobFileError",
    "KVCacheConfig",
    "Parallelism",
    "SeaCacheConfig",
    "SessionManager",
    "Stats",
    "TextOutput",
    "TextPipeline",
    "TokenizationCacheConfig",
    "UnsafeContentError",
    "Upsampler",
    "VideoOutput",
    "build_demo",
    "load_jobs",
    "read_metadata",
    "render_batch",
]

# Imported on first use, so that `omni --help` does not wait for torch.
_HOMES = {
    "omni_pipelines.cosmos3.inputs.upsampling": ["Upsampler"],
    "omni_pipelines.kv.config": ["KVCacheConfig"],
    "omni_pipelines.text.inputs": ["InputProcessor"],
    "omni_pipelines.text.pipeline": ["TextOutput", "TextPipeline"],
    "omni_pipelines.text.token_cache": ["TokenizationCacheConfig"],
    "omni_pipelines.batch.jobs": ["Job", "JobFileError", "load_jobs"],
    "omni_pipelines.batch.run": ["BatchReport", "render_batch"],
    "omni_pipelines.demo.studio": ["DemoLimits"],
    "omni_pipelines.demo.page": ["build_demo"],
    "omni_pipelines.media.metadata": ["read_metadata"],
    "diffusers": ["SeaCacheConfig"],
    "omni_pipelines.caches.sessions": ["SessionManager"],
    "omni_models": ["CheckpointError", "Cosmos3VFMTransformer", "Parallelism"],
    "omni_pipelines.cosmos3.action": ["Cosmos3ActionPipeline"],
    "omni_pipelines.cosmos3.image": ["Cosmos3ImagePipeline"],
    "omni_pipelines.cosmos3.omni": ["Cosmos3OmniPipeline", "CosmosActionCondition"],
    "omni_pipelines.cosmos3.results.outputs": ["ActionOutput", "ImageOutput", "Stats", "VideoOutput"],
    "omni_pipelines.cosmos3.results.safety": ["UnsafeContentError"],
    "omni_pipelines.cosmos3.transfer": ["Cosmos3TransferPipeline"],
    "omni_pipelines.cosmos3.video": ["Cosmos3VideoPipeline"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(_import(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _import(module: str) -> Any:
    """Looking for garbage among all that torch and diffusers define would take a quarter of the time."""
    if module in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.enable()


def __dir__() -> list[str]:
    return __all__
