"""Changes how much of a transformer's towers is in memory. Its stream fills the rest for each use.

No forward pass may run meanwhile.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from omni_models.runtime.streaming import is_streamed, sharing_weights

TEXT_MODULES = ("embed_tokens", "text_layers", "lm_head", "norm")  # The norm is filled last, so it is the one checked.


def resident_layers(model: Any) -> int:
    return sum(not is_streamed(layer) for layer in model.gen_layers)


def keep_layers(model: Any, count: int) -> None:
    """Makes `count` layers of the generation tower resident, and streams the others."""
    layers = [(f"gen_layers.{index}", model.gen_layers[index]) for index in _spread(len(model.gen_layers))]
    model.release_graphs()
    for name, layer in layers[count:]:
        model.stream.release(name, layer)
    model.stream.load(dict(sorted(layers[:count])), model.device)


def load_text_tower(model: Any) -> None:
    model.stream.load(_text_modules({name: getattr(model, name) for name in TEXT_MODULES}), model.device)


def release_text_tower(model: Any) -> None:
    """The model gets empty copies of the modules, since a reasoner may be sharing the present ones."""
    parts = {name: sharing_weights(getattr(model, name)) for name in TEXT_MODULES}
    for name, module in _text_modules(parts).items():
        model.stream.release(name, module)
    model._modules.update(parts)


def release_towers(model: Any) -> None:
    keep_layers(model, 0)
    release_text_tower(model)


def _text_modules(parts: Mapping[str, Any]) -> dict[str, nn.Module]:
    layers = {f"text_layers.{index}": layer for index, layer in enumerate(parts["text_layers"])}
    return layers | {name: part for name, part in parts.items() if name != "text_layers"}


def _spread(count: int) -> list[int]:
    """An order of the layers whose every start is spread over the stack, so that resident layers run during copies."""
    bits = count.bit_length()
    return sorted(range(count), key=lambda index: f"{index:0{bits}b}"[::-1])
