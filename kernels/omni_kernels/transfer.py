"""Copies from the host that do not wait for the GPU."""

import torch
from torch import Tensor

_STAGED_BYTES = 64 * 1024  # CUDA copies this much pageable memory without waiting for the stream.


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, queued behind the GPU's work. A plain copy would make the host wait for all of that."""
    if not tensor.is_cpu or torch.device(device).type != "cuda":
        return tensor.to(device)  # MPS would read the host's tensor later, when it may have been freed.
    if tensor.nbytes > _STAGED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
