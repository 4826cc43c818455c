"""A pipeline under ComfyUI's memory management, which loads and evicts only `ModelPatcher`s."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3Pipeline, Estimator, Loading
from omni_pipelines.media.files import file_version


class Cosmos3(torch.nn.Module):
    """The library places the weights itself, so ComfyUI is shown an empty module. Its log has this name."""


class PipelinePatcher(ModelPatcher):
    """It loads the pipeline when a node first needs it, and drops it when ComfyUI wants its memory.

    That frees pinned memory and the upsampler too. The files stay in the system's page cache if there is room for them.
    Nodes run in inference mode, in which torchao's weights cannot be moved, so the library's work leaves that mode.
    """

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        """`options` are those of `from_pretrained`."""
        super().__init__(Cosmos3(), model_management.get_torch_device(), torch.device("cpu"))
        self.name, self.options = name, options
        self.estimator = Estimator.of(name, options["revision"])
        self._pipeline: Cosmos3Pipeline | None = None
        self._adapter_files: dict[str, Any] = {}  # the version of each file that is loaded

    def pipeline_for(self, mode: str, arguments: Mapping[str, Any], loras: Mapping[str, float]) -> Cosmos3Pipeline:
        """Has ComfyUI make room for this call. A fault in its arguments is raised before any weight is fetched."""
        workload = self.estimator.plan(mode, arguments).workload
        loading = Loading(self.options["torch_dtype"] or self.estimator.dtype, quantize=self.options["quantize"])
        footprint = self.estimator.footprint(workload, loading)
        self.size = footprint.weights
        model_management.load_models_gpu([self], memory_required=footprint.working)
        assert self._pipeline is not None
        self._activate(self._pipeline, loras)
        return self._pipeline

    @torch.inference_mode(False)
    def _activate(self, pipeline: Cosmos3Pipeline, loras: Mapping[str, float]) -> None:
        """Only the adapters of the last call stay in memory."""
        files = {path: file_version(path) for path in loras}
        names = [f"lora_{index}" for index in range(len(loras))]
        if list(files.items()) != list(self._adapter_files.items()):
            self._adapter_files = dict.fromkeys(loras)  # If one fails to load, the next call starts again.
            pipeline.unload_lora_weights()
            for path, name in zip(loras, names, strict=True):
                pipeline.load_lora_weights(path, name)
            self._adapter_files = files
        if loras:
            pipeline.set_adapters(names, list(loras.values()))

    def _placement(self) -> dict[str, Any]:
        """Each call then fits itself into what ComfyUI has left free, up to this limit."""
        most = model_management.get_total_memory(self.load_device) - model_management.extra_reserved_memory()
        return {"device_map": "auto", "max_memory": {str(self.load_device): int(most)}}

    # ComfyUI calls these.

    @torch.inference_mode(False)
    def partially_load(self, device_to: torch.device, *_: Any, **__: Any) -> int:
        if self._pipeline is not None:
            return 0
        self._pipeline = Cosmos3ImagePipeline.from_pretrained(self.name, **self.options, **self._placement())
        self.model.device = device_to
        return self.loaded_size()

    def loaded_size(self) -> int:
        components = self._pipeline.components.values() if self._pipeline else ()
        weights = [weight for part in components if isinstance(part, torch.nn.Module) for weight in part.parameters()]
        on_device = sum(weight.nbytes for weight in weights if weight.device.type == self.load_device.type)
        return min(on_device, self.size)

    def partially_unload(self, *_: Any, **__: Any) -> int:
        """Since this frees nothing, ComfyUI goes on to unload the whole model."""
        return 0

    def unpatch_model(self, *_: Any, **__: Any) -> None:
        self._pipeline, self._adapter_files = None, {}
        self.model.device = self.offload_device
        gc.collect()  # ComfyUI loads its next model at once, so no reference cycle may hold the weights.
