"""The adapter that is trained: its start, and its file."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_models.loading.lora_files import USUAL_NAME, read_adapter, write_adapter
from omni_models.loading.lora_layers import adapter_state, linear_names
from omni_pipelines import Cosmos3VFMTransformer
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.spec.errors import ArgumentError

ADAPTER_FILE = USUAL_NAME
_NAME = "trained"
_GENERATION_TOWER = ("gen_layers.", "proj_in", "proj_out")


def targets_of(transformer: Cosmos3VFMTransformer, settings: TrainingSettings) -> dict[str, Any]:
    """The layers that `lora_layers` names, by their published names. The transformer may be on the meta device."""
    names = linear_names(transformer)
    targets: dict[str, str] = {}
    for wanted in (name.strip() for name in settings.lora_layers.split(",")):
        matching = {theirs: ours for theirs, ours in names.items() if f".{theirs}".endswith(f".{wanted}")}
        own = {theirs: ours for theirs, ours in matching.items() if ours.startswith(_GENERATION_TOWER)}
        if not own:
            fault = "is not in the generation tower" if matching else "is no layer of this model"
            usual = TrainingSettings.model_fields["lora_layers"].default
            raise ArgumentError("`lora_layers` names {!r}, which {}. Its attention is {}.", wanted, fault, usual)
        targets |= own
    return {theirs: transformer.get_submodule(ours) for theirs, ours in names.items() if theirs in targets}


class Adapter:
    """Its weights are float32, whatever the model's are. It starts as peft's does: A uniform, and B zero."""

    def __init__(self, transformer: Cosmos3VFMTransformer, settings: TrainingSettings) -> None:
        generator = torch.Generator().manual_seed(settings.seed)
        rank = settings.rank
        start = {}
        for name, linear in targets_of(transformer, settings).items():
            down = torch.empty(rank, linear.in_features)
            start[f"{name}.lora_A.weight"] = torch.nn.init.kaiming_uniform_(down, math.sqrt(5), generator=generator)
            start[f"{name}.lora_B.weight"] = torch.zeros(linear.out_features, rank)
        config = {"r": rank, "lora_alpha": settings.lora_alpha or 2 * rank}
        transformer.load_lora_adapter(start, adapter_name=_NAME, metadata=config)
        self.weights, self.config = adapter_state(transformer, _NAME)  # by their published names
        self.assign(start)

    def assign(self, tensors: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.data = tensors[name].to(weight.device, torch.float32, copy=True)
            weight.requires_grad_()

    def save(self, folder: Path, record: dict[str, Any]) -> None:
        """As diffusers' training scripts do, with the record of the training in the header."""
        tensors = {f"transformer.{name}": weight for name, weight in self.weights.items()}
        config = {f"transformer.{name}": value for name, value in self.config.items()}
        write_adapter(folder, None, tensors, config, {"omni_training": json.dumps(record)})


def read_weights(file: Path) -> dict[str, Tensor]:
    tensors, _ = read_adapter(file)
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
