"""Loads the LoRA adapters that a group of jobs names, in place of those of the group before."""

from collections.abc import Mapping
from pathlib import Path

from omni_pipelines import Cosmos3Pipeline, adapter_digest
from omni_pipelines.spec.errors import ArgumentError


class JobAdapters:
    """They are never active on the pipeline, only in the calls that name them. So its other users see no change.

    Args:
        digests: The content that each source must have.
    """

    def __init__(self, pipeline: Cosmos3Pipeline, digests: Mapping[str, str]) -> None:
        self.pipeline = pipeline
        self.digests = digests
        self.names: dict[str, str] = {}  # of those that are loaded, by source

    def switch_to(self, lora: Mapping[str, float] | None) -> dict[str, float] | None:
        """Turns a job's `lora`, which names sources, into a call's, which names loaded adapters."""
        wanted = lora or {}
        for source in self.names.keys() - wanted.keys():
            self.pipeline.delete_adapters(self.names[source])
            del self.names[source]
        for source in sorted(wanted.keys() - self.names.keys()):
            self._load(source)
        return None if lora is None else {self.names[source]: weight for source, weight in lora.items()}

    def close(self) -> None:
        self.switch_to(None)

    def _load(self, source: str) -> None:
        if self.pipeline.fused_loras:
            raise ArgumentError("A job's `lora` does not go with a fused adapter. Unfuse or unload that first.")
        if adapter_digest(source) != self.digests[source]:
            raise OSError(f"The adapter {source} changed during the batch, or differs between its machines.")
        name = f"{Path(source).name.removesuffix('.safetensors')}-{self.digests[source][:8]}"
        transformer = self.pipeline.transformer
        with transformer.weights_lock.changing():  # Loading activates the adapter, which no other call may see.
            active = transformer.active_adapters()
            was_disabled = any(getattr(layer, "disable_adapters", None) is True for layer in transformer.modules())
            self.pipeline.load_lora_weights(source, name)
            self.names[source] = name
            transformer.set_adapter(active)
            if was_disabled:
                transformer.disable_lora()
