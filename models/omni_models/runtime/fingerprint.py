"""Detects changes to a module's weights or adapters, which invalidate results that were cached from it."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")  # of a peft layer
_STACK_PROBE = 16  # values read from each matrix of a stack, such as each expert


def fingerprint(*roots: nn.Module, probe: bool = True) -> bytes:
    """Changes with a reload, `.to(dtype)`, an edit in place, and a LoRA that is added, scaled, disabled or merged.

    Turn `probe` off if an offload swaps data out.
    """
    facts: list[object] = [id(root) for root in roots]
    weights: list[Tensor] = []
    for module in chain.from_iterable(root.modules() for root in roots):
        facts.append([vars(module)[name] for name in _ADAPTER_STATE if name in vars(module)])
        weights += module.parameters(recurse=False)
    return hashlib.sha256(repr(facts).encode() + weights_fingerprint(weights, probe=probe)).digest()


@torch.no_grad()
def weights_fingerprint(weights: Iterable[Tensor], *, probe: bool = True) -> bytes:
    """Changes when one of these tensors is replaced or written to.

    A write through `.data` does not change a tensor's version counter. So a value from every row and every column of
    each weight is hashed too, which costs one read from the device.
    """
    facts: list[object] = []
    probes: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for weight in weights:
        if weight.is_meta:  # Streamed or offloaded: hooks replace it on every pass, and nothing else can change it.
            facts.append(weight.dtype)
            continue
        version = 0 if weight.is_inference() else weight._version
        facts.append((id(weight), weight.dtype, version))
        # A LoRA is never merged into a quantized weight, so those need no probe.
        is_unquantized = type(weight) is nn.Parameter and weight.dtype.itemsize > 1
        if probe and is_unquantized:
            probes[weight.device, weight.dtype].append(_probe(weight))
    digest = hashlib.sha256(repr(facts).encode())
    for group in probes.values():
        digest.update(torch.cat(group).cpu().view(torch.uint8).numpy().data)
    return digest.digest()


def _probe(weight: Tensor) -> Tensor:
    """A matrix takes a single op. Each op hands the GIL to another call, which costs far more than the op."""
    if weight.ndim > 2:
        return weight.flatten(1)[:, :_STACK_PROBE].flatten()
    if weight.ndim < 2:
        return weight if weight.ndim else weight[None]
    stride = _stride(*weight.shape)
    return weight.contiguous().as_strided([math.ceil(weight.numel() / stride)], [stride])


@cache
def _stride(rows: int, columns: int) -> int:
    """No longer than a row, it meets every row. With no factor in common with the row's length, every column too."""
    return next(stride for stride in range(min(rows, columns), 0, -1) if math.gcd(stride, columns) == 1)
