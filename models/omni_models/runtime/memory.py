"""How much memory there is, and whether weights are being swapped out of it."""

from functools import cache

import psutil
import torch

_OUT_OF_MEMORY = ("can't allocate memory", "DefaultCPUAllocator: not enough memory", "MPS backend out of memory")


def best_device() -> torch.device:
    """An NVIDIA GPU, or else a Mac's, or else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def free_bytes(device: torch.device) -> int:
    if device.type == "mps":  # It shares the host's memory, of which Metal recommends using only a part.
        in_use = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - in_use
        return max(0, min(torch.mps.recommended_max_memory() - in_use, psutil.virtual_memory().available + cached))
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@cache
def keep_freed_memory() -> None:
    """Stops glibc from returning each layer's results to the system. Faulting them in again costs a fifth of a prefill.

    glibc keeps freed memory up to twice the largest block that it has seen freed, for blocks of at most 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators for the CPU and for MPS raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def is_group_offloaded(model: torch.nn.Module) -> bool:
    return any("offload" in name for name in getattr(getattr(model, "_diffusers_hook", None), "hooks", ()))


def is_offloaded(model: torch.nn.Module) -> bool:
    return hasattr(model, "_hf_hook") or is_group_offloaded(model)
