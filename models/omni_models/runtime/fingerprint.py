"""Tells whether modules still compute what they did, so that cached results of theirs can be trusted."""

import hashlib
from collections import defaultdict

import torch
from torch import Tensor, nn

_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")  # of a peft layer
_PROBE = 16


def fingerprint(*roots: nn.Module, probe: bool = True) -> bytes:
    """Changes with a reload, `.to(dtype)`, an edit in place, and a LoRA that is added, scaled, disabled or merged.

    Merging a LoRA writes through `.data`, which leaves no trace on the host. So the first values of each weight count
    too, at the price of one small read from the device. Turn `probe` off where an offload swaps the data out.
    """
    facts: list[object] = [id(root) for root in roots]
    probes: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for module in (module for root in roots for module in root.modules()):
        facts.append([vars(module)[name] for name in _ADAPTER_STATE if name in vars(module)])
        for weight in module.parameters(recurse=False):
            if weight.is_meta:  # streamed or offloaded: hooks replace it on every pass, and nothing else can
                facts.append(weight.dtype)
                continue
            facts.append((id(weight), weight.dtype, 0 if weight.is_inference() else weight._version))
            if probe and type(weight) is nn.Parameter and weight.dtype.itemsize > 1:  # no merge into quantized ones
                probes[weight.device, weight.dtype].append(weight.detach().flatten()[:_PROBE])
    values = [torch.cat(group).tolist() for group in probes.values()]
    return hashlib.blake2b(repr((facts, values)).encode()).digest()
