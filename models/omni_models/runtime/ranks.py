"""The processes that share one call, and their collectives. They send only tensors, never pickles."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Parallelism:
    """How the processes of `torchrun` share a call.

    They share a seed if none is given, and a callback that stops one stops all. Offloads and `device_map` do not go
    with it, nor `quantize`, cache-dit or saving with `shard_weights`. With `upsample=True`, each process holds the
    whole text tower while it writes the caption, which a small upsampler avoids.

    Args:
        guidance_ranks: The number of groups that the guidance branches are divided among. Within a group the tokens
            are split. The default is 2 for an even number of processes, and otherwise 1. Without guidance, give 1.
        shard_weights: Each process holds its share of the generation tower, and streams the text tower.
        timeout_seconds: How long to wait for another process.
    """

    guidance_ranks: int | None = None
    shard_weights: bool = False
    timeout_seconds: float = 600


class Ranks:
    def __init__(self, guidance_ranks: int | None, timeout_seconds: float) -> None:
        timeout = timedelta(seconds=timeout_seconds)
        if not dist.is_initialized() and "RANK" not in os.environ:
            raise ValueError("Running in parallel needs several processes. Start the program with torchrun.")
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            self.device = torch.device("cuda", local_rank)
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=timeout)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        if guidance_ranks is None:
            guidance_ranks = 2 if self.size % 2 == 0 else 1
        self.groups = guidance_ranks
        if self.groups < 1 or self.size % self.groups:
            raise ValueError(f"`guidance_ranks` should divide the {self.size} processes (got {self.groups}).")
        self.group_size = self.size // self.groups
        self.group, self.rank_in_group = divmod(self.rank, self.group_size)
        self._own_group, _ = dist.new_subgroups(self.group_size, timeout=timeout)
        # Control decisions go over a CPU group, so that they never stall a GPU.
        self._cpu_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def broadcast(self, values: Sequence[float]) -> list[float]:
        """Broadcasts the values of rank 0 to all ranks."""
        tensor = torch.tensor(values, dtype=torch.float64)
        with _connection_errors():
            dist.broadcast(tensor, 0, self._cpu_group)
        return tensor.tolist()

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values)
        with _connection_errors():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._cpu_group)
        return tensor.tolist()

    def all_equal(self, value: int) -> bool:
        largest, negated_smallest = self.all_reduce_max([value, -value])
        return largest == -negated_smallest

    def all_gather(self, tensor: Tensor) -> "PendingGather":
        """Starts an all-gather into [ranks, ...]. The tensor must have the same shape on every rank."""
        out = tensor.new_empty(self.size, *tensor.shape)
        with _connection_errors():
            work = dist.all_gather_into_tensor(out.flatten(), tensor.flatten(), async_op=True)
        return PendingGather(out, cast(dist.Work, work))

    def all_to_all(self, parts: Tensor) -> Tensor:
        """All-to-all within the group: part i goes to its rank i, and part i of the result comes from that rank."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        with _connection_errors():
            dist.all_to_all_single(received, parts, group=self._own_group)
        return received


@dataclass
class PendingGather:
    out: Tensor
    work: dist.Work

    def result(self) -> Tensor:
        with _connection_errors():
            self.work.wait()
        return self.out


@contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ConnectionError(f"Another process of this call has died or does not answer: {error}") from error
