"""Copies from the host that do not wait for the GPU."""

import torch
from torch import Tensor

_STAGED_BYTES = 64 * 1024  # CUDA copies this much pageable memory without waiting for the stream.


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, queued behind the GPU's work. A plain copy would make the host wait for all of that."""
    if tensor.nbytes > _STAGED_BYTES and tensor.is_cpu and torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)
