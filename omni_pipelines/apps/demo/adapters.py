"""The LoRA adapters that a visitor can choose among, by the labels that the page shows."""

from collections.abc import Sequence

from omni_pipelines import Cosmos3Pipeline


class Adapters:
    def __init__(self, pipeline: Cosmos3Pipeline) -> None:
        transformer = pipeline.transformer
        self.names = {label: name for name, label in pipeline.choosable_adapters().items()}
        loaded = [adapter for adapter in transformer.adapters_in_effect() if adapter not in transformer.baked_adapters]
        self._active_weights = {adapter["name"]: adapter["weight"] for adapter in loaded}
        self.active = [label for label, name in self.names.items() if name in self._active_weights]

    def usual_weight(self, label: str) -> float:
        """The weight at a strength of 1."""
        return self._active_weights.get(self.names[label]) or 1.0

    def lora_argument(self, chosen: Sequence[str], strength: float) -> dict[str, float] | None:
        if set(chosen) == set(self.active) and strength == 1:
            return None
        return {self.names[label]: strength * self.usual_weight(label) for label in chosen}
