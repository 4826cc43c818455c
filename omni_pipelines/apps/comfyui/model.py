"""What flows along a workflow's model links."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from omni_pipelines.apps.comfyui.patcher import PipelinePatcher
from omni_pipelines.apps.comfyui.progress import cancellable, progress_arguments
from omni_pipelines.apps.pipelines import pipeline_class


@dataclass(frozen=True)
class Model:
    """The models that come from one loader share its weights, whatever their LoRAs and step caches."""

    patcher: PipelinePatcher  # ComfyUI's cache knows a model by an attribute of this name.
    loras: Mapping[str, float] = field(default_factory=dict)  # a weight for each file
    step_cache: str | None = None

    def render(self, mode: str, arguments: Mapping[str, Any]) -> Any:
        arguments = {**arguments, "step_cache": self.step_cache}
        pipeline = self._pipeline(mode, arguments)
        progress = progress_arguments(pipeline, pipeline.plan(**arguments).steps)
        with torch.inference_mode(False), cancellable() as cancel:
            return pipeline(**arguments, **progress, cancel=cancel)

    def write_caption(self, mode: str, arguments: Mapping[str, Any]) -> str:
        pipeline = self._pipeline(mode, {"upsample": True, **arguments})
        with torch.inference_mode(False), cancellable() as cancel:
            (caption,) = pipeline.write_captions(**arguments, cancel=cancel)
        return caption

    def _pipeline(self, mode: str, arguments: Mapping[str, Any]) -> Any:
        return pipeline_class(mode).from_pipe(self.patcher.pipeline_for(mode, arguments, self.loras))
