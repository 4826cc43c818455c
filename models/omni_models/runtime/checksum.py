"""Tells weights in memory apart by their content, with the same result in every process and on every device."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


def is_plain(weight: Tensor) -> bool:
    """False for one that torchao has quantized, or that an offload holds elsewhere."""
    return type(weight) in (nn.Parameter, Tensor) and not weight.is_meta


def checksum(weights: Iterable[Tensor]) -> str:
    """Of the plain ones among these weights.

    It hashes the sum of the bits in each row and in each column. That is exact on any device, and takes a GPU a
    moment, whereas hashing 30 GB would take half a minute.
    """
    digest = hashlib.sha256()
    for weight in filter(is_plain, weights):
        bits = torch.atleast_2d(weight.detach().view(_INTEGERS[weight.itemsize])).flatten(1)
        for dim in (0, 1):
            digest.update(bits.sum(dim, dtype=bits.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
