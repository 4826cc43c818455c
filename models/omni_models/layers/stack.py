"""A list of layers that several threads move to a GPU."""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor, nn

READING_THREADS = 4


class LayerStack(nn.ModuleList):
    """Weights start in a checkpoint's memory map, where one thread would wait for each page of the file in turn."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        first = next(self.parameters(), None)
        if first is None or not first.is_cpu or (target := fn(first.new_empty(0)).device).type != "cuda":
            return super()._apply(fn, recurse)

        # torch keeps these for each thread.
        stream = torch.cuda.current_stream(target)
        is_inference = torch.is_inference_mode_enabled()

        def move(layer: nn.Module) -> None:
            with torch.cuda.device(target), torch.cuda.stream(stream), torch.inference_mode(is_inference):
                for weight in layer.parameters():
                    read_pages(weight)
                layer._apply(fn)

        with ThreadPoolExecutor(READING_THREADS) as pool:
            list(pool.map(move, self))
        return self


def read_pages(weight: Tensor) -> None:
    """Reads a byte of each page. CUDA would do that within its copy, which threads take turns at."""
    if type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.is_contiguous():
        weight.detach().view(-1).view(torch.uint8)[:: mmap.PAGESIZE].clone()
