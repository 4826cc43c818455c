"""Makes a change to modules all or nothing."""

import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from omni_models.runtime.memory import free_bytes

_USABLE_SHARE = 0.9  # of free memory


@contextmanager
def restored_on_error(*roots: nn.Module, weights: bool = True) -> Iterator[None]:
    """If the block fails or is interrupted, every module gets back its children, parameters and attributes.

    Nothing is copied, so a write into a tensor is not undone. With `weights`, a tensor that the block replaces stays
    alive until the block ends, so that it can be put back too.
    """
    attributes = {module: _attributes_of(module) for root in roots for module in root.modules()}
    tensors = [(weight, weight.detach()) for root in roots for weight in root.parameters()] if weights else []
    try:
        yield
    except BaseException:
        with deferred_interrupts():
            for module, saved in attributes.items():
                vars(module).clear()
                vars(module).update(saved)
            for weight, tensor in tensors:
                _put_back(weight, tensor)
        raise


def moved_wholly(*roots: nn.Module, dtype: torch.dtype | None) -> AbstractContextManager[None]:
    """For `.to()`. A change of dtype can be undone only if the old weights fit beside the new. If not, Ctrl-C waits."""
    new_bytes: Counter[torch.device] = Counter()
    for weight in (weight for root in roots for weight in root.parameters()):
        if dtype not in (None, weight.dtype) and not weight.is_meta:
            new_bytes[weight.device] += weight.numel() * (dtype or weight.dtype).itemsize
    has_room = all(count < _USABLE_SHARE * free_bytes(device) for device, count in new_bytes.items())
    return restored_on_error(*roots) if has_room else deferred_interrupts()


def dtype_among(*arguments: object) -> torch.dtype | None:
    """The dtype that the arguments of a `.to()` ask for."""
    return next((argument for argument in arguments if isinstance(argument, torch.dtype)), None)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    """torch keeps children and parameters in plain dicts, and peft keeps its state in plain dicts and lists."""
    return {name: value.copy() if type(value) in (dict, list) else value for name, value in vars(module).items()}


def _put_back(weight: nn.Parameter, tensor: Tensor) -> None:
    if type(weight) is nn.Parameter:
        weight.data = tensor
    elif (weight.device, weight.dtype) != (tensor.device, tensor.dtype):  # torchao's tensors are moved by swapping.
        torch.utils.swap_tensors(weight, nn.Parameter(tensor, requires_grad=False))


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Holds Ctrl-C back until the block has ended. Only the main thread ever receives it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
