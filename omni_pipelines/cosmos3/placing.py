"""Which device each component goes to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from omni_models.memory import free_bytes

PLACED = ("transformer", "vae", "sound_tokenizer")


def devices_for(device_map: Any) -> dict[str, torch.device]:
    """By component. "balanced" gives the transformer the emptiest GPU to itself, as in diffusers."""
    if device_map == "balanced":
        gpus = sorted((torch.device("cuda", n) for n in range(torch.cuda.device_count())), key=free_bytes, reverse=True)
        first, second = (*gpus, *gpus, "cpu", "cpu")[:2]
        device_map = dict.fromkeys(PLACED, second) | {"transformer": first}
    try:
        given = device_map if isinstance(device_map, Mapping) else dict.fromkeys(PLACED, device_map)
        if given.keys() <= set(PLACED):
            return {name: torch.device(device) for name, device in given.items() if device is not None}
    except (RuntimeError, TypeError):
        pass
    raise ValueError(
        f"`device_map` should be one device such as 'cuda', 'balanced', or a dict from {', '.join(PLACED)} to a "
        f"device (got {device_map!r})."
    )


def is_offloaded(model: torch.nn.Module) -> bool:
    """By accelerate's hooks or by diffusers' group offload."""
    hooks = getattr(model, "_diffusers_hook", None)
    return hasattr(model, "_hf_hook") or any("offload" in name for name in getattr(hooks, "hooks", ()))


@contextmanager
def generation_tower_aside(transformer: Any) -> Iterator[None]:
    """Makes room on a GPU for a streamed text tower, while that writes a caption."""
    device = transformer.device
    if transformer.shards is not None:  # it is a fraction of itself already
        yield
        return
    if transformer.compiled is not None:
        transformer.compiled.release()
    transformer.gen_layers.to("cpu")
    try:
        yield
    finally:
        transformer.gen_layers.to(device)
