"""The fast and easy way to run NVIDIA's Cosmos3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import omni_models  # noqa: F401  It quiets diffusers' import of torchao, so it has to come first.

if TYPE_CHECKING:
    from diffusers import SeaCacheConfig

    from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
    from omni_models.loading.files import CheckpointError
    from omni_models.runtime.memory import best_device, is_out_of_memory
    from omni_models.runtime.ranks import Parallelism
    from omni_pipelines.apps.batch.export.run import ExportReport, export_batch
    from omni_pipelines.apps.batch.jobs.job import Job
    from omni_pipelines.apps.batch.jobs.load import JobFileError, load_jobs
    from omni_pipelines.apps.batch.report import BatchReport, JobResult
    from omni_pipelines.apps.batch.run import render_batch
    from omni_pipelines.apps.batch.store.rejecting import reject_samples
    from omni_pipelines.apps.demo.limits import DemoLimits
    from omni_pipelines.apps.demo.page import build_demo
    from omni_pipelines.apps.server.app import build_app
    from omni_pipelines.apps.server.limits import ServerLimits
    from omni_pipelines.apps.training.train import TrainingOutput, train_lora
    from omni_pipelines.cosmos3.checkpoint import read_model_index
    from omni_pipelines.cosmos3.futures import CallFuture
    from omni_pipelines.cosmos3.identity import adapter_digest, identify_model, step_cache_settings
    from omni_pipelines.cosmos3.memory import Estimator, Loading
    from omni_pipelines.cosmos3.modes.action import Cosmos3ActionPipeline
    from omni_pipelines.cosmos3.modes.image import Cosmos3ImagePipeline
    from omni_pipelines.cosmos3.modes.omni import Cosmos3OmniPipeline, CosmosActionCondition
    from omni_pipelines.cosmos3.modes.transfer import Cosmos3TransferPipeline
    from omni_pipelines.cosmos3.modes.video import Cosmos3VideoPipeline
    from omni_pipelines.cosmos3.modes.world import Cosmos3WorldPipeline
    from omni_pipelines.cosmos3.outputs import ActionOutput, ImageOutput, VideoOutput
    from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
    from omni_pipelines.cosmos3.plan import Plan, Workload
    from omni_pipelines.cosmos3.safety import UnsafeContentError
    from omni_pipelines.cosmos3.saved_scheduler import saved_scheduler
    from omni_pipelines.cosmos3.step_plan_fitter import StepPlanFitter
    from omni_pipelines.cosmos3.sweep import SweepOutput
    from omni_pipelines.cosmos3.upsampling.upsampler import Upsampler
    from omni_pipelines.cosmos3.ways import DoesNotFitError, Way
    from omni_pipelines.cosmos3.worlds.world import World
    from omni_pipelines.diffusion.stats import Stats
    from omni_pipelines.judging.judge import Judge
    from omni_pipelines.kv.config import KVCacheConfig
    from omni_pipelines.kv.sessions import SessionManager
    from omni_pipelines.media.camera_path import CameraPath
    from omni_pipelines.media.metadata import read_metadata
    from omni_pipelines.spec.errors import ArgumentError, LimitError
    from omni_pipelines.text.decoding import TokenLogprobs
    from omni_pipelines.text.errors import ContextLengthError
    from omni_pipelines.text.inputs import InputProcessor
    from omni_pipelines.text.outputs import TextOutput, TextUpdate
    from omni_pipelines.text.pipeline import TextPipeline
    from omni_pipelines.text.token_cache import TokenizationCacheConfig

__all__ = [
    "ActionOutput",
    "ArgumentError",
    "BatchReport",
    "CallFuture",
    "CameraPath",
    "CheckpointError",
    "ContextLengthError",
    "Cosmos3ActionPipeline",
    "Cosmos3ImagePipeline",
    "Cosmos3OmniPipeline",
    "Cosmos3Pipeline",
    "Cosmos3TransferPipeline",
    "Cosmos3VFMTransformer",
    "Cosmos3VideoPipeline",
    "Cosmos3WorldPipeline",
    "CosmosActionCondition",
    "DemoLimits",
    "DoesNotFitError",
    "Estimator",
    "ExportReport",
    "ImageOutput",
    "InputProcessor",
    "Job",
    "JobFileError",
    "JobResult",
    "Judge",
    "KVCacheConfig",
    "LimitError",
    "Loading",
    "Parallelism",
    "Plan",
    "SeaCacheConfig",
    "ServerLimits",
    "SessionManager",
    "Stats",
    "StepPlanFitter",
    "SweepOutput",
    "TextOutput",
    "TextPipeline",
    "TextUpdate",
    "TokenLogprobs",
    "TokenizationCacheConfig",
    "TrainingOutput",
    "UnsafeContentError",
    "Upsampler",
    "VideoOutput",
    "Way",
    "Workload",
    "World",
    "adapter_digest",
    "best_device",
    "build_app",
    "build_demo",
    "export_batch",
    "identify_model",
    "is_out_of_memory",
    "load_jobs",
    "read_metadata",
    "read_model_index",
    "reject_samples",
    "render_batch",
    "saved_scheduler",
    "step_cache_settings",
    "train_lora",
]

# Each name is imported on first use, so that `omni --help` does not wait for torch.
_NAMES_BY_MODULE = {
    "diffusers": ["SeaCacheConfig"],
    "omni_models.cosmos3.transformer": ["Cosmos3VFMTransformer"],
    "omni_models.loading.files": ["CheckpointError"],
    "omni_models.runtime.ranks": ["Parallelism"],
    ".apps.batch.export.run": ["ExportReport", "export_batch"],
    ".apps.batch.jobs.job": ["Job"],
    ".apps.batch.jobs.load": ["JobFileError", "load_jobs"],
    "omni_models.runtime.memory": ["best_device", "is_out_of_memory"],
    ".apps.batch.report": ["BatchReport", "JobResult"],
    ".apps.batch.run": ["render_batch"],
    ".apps.batch.store.rejecting": ["reject_samples"],
    ".apps.demo.page": ["build_demo"],
    ".apps.demo.limits": ["DemoLimits"],
    ".apps.server.app": ["build_app"],
    ".apps.server.limits": ["ServerLimits"],
    ".apps.training.train": ["TrainingOutput", "train_lora"],
    ".cosmos3.modes.action": ["Cosmos3ActionPipeline"],
    ".cosmos3.modes.image": ["Cosmos3ImagePipeline"],
    ".cosmos3.modes.omni": ["Cosmos3OmniPipeline", "CosmosActionCondition"],
    ".cosmos3.outputs": ["ActionOutput", "ImageOutput", "VideoOutput"],
    ".cosmos3.safety": ["UnsafeContentError"],
    ".cosmos3.modes.transfer": ["Cosmos3TransferPipeline"],
    ".cosmos3.upsampling.upsampler": ["Upsampler"],
    ".cosmos3.modes.video": ["Cosmos3VideoPipeline"],
    ".cosmos3.modes.world": ["Cosmos3WorldPipeline"],
    ".cosmos3.worlds.world": ["World"],
    ".diffusion.stats": ["Stats"],
    ".judging.judge": ["Judge"],
    ".kv.config": ["KVCacheConfig"],
    ".kv.sessions": ["SessionManager"],
    ".media.camera_path": ["CameraPath"],
    ".media.metadata": ["read_metadata"],
    ".spec.errors": ["ArgumentError", "LimitError"],
    ".text.errors": ["ContextLengthError"],
    ".text.inputs": ["InputProcessor"],
    ".cosmos3.checkpoint": ["read_model_index"],
    ".cosmos3.pipeline": ["Cosmos3Pipeline"],
    ".cosmos3.identity": ["adapter_digest", "identify_model", "step_cache_settings"],
    ".cosmos3.saved_scheduler": ["saved_scheduler"],
    ".cosmos3.futures": ["CallFuture"],
    ".cosmos3.plan": ["Plan", "Workload"],
    ".cosmos3.memory": ["Estimator", "Loading"],
    ".cosmos3.ways": ["DoesNotFitError", "Way"],
    ".cosmos3.step_plan_fitter": ["StepPlanFitter"],
    ".cosmos3.sweep": ["SweepOutput"],
    ".text.decoding": ["TokenLogprobs"],
    ".text.pipeline": ["TextPipeline"],
    ".text.outputs": ["TextOutput", "TextUpdate"],
    ".text.token_cache": ["TokenizationCacheConfig"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
