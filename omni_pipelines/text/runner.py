"""One pass of the model over what the scheduler planned."""

from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.decoder import join
from omni_models.llm.models import CausalLM
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.decoding import Choices
from omni_pipelines.text.scheduler import Piece


class PagedAttention:
    """The `Attend` of one pass: stores the new K/V, then attends to the pages alone, so no key counts twice."""

    def __init__(self, rows: Sequence[tuple[PagePool, kernels.PagedRow]]) -> None:
        self.groups = [  # V2 has one pool, and V1 one for each row
            (pool, kernels.PagedRows([row for _, row in group], pool.shape.tokens, pool.device))
            for pool, group in groupby(rows, lambda pair: pair[0])
        ]

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs, start = [], 0
        for pool, rows in self.groups:
            own, layer = slice(start, start := start + rows.starts[-1]), pool.layers[index]
            layer.flatten(1, 2).index_copy_(1, rows.slots, torch.stack([k[own], v[own]]))
            outputs.append(kernels.paged_attention(q[own], layer[0], layer[1], rows))
        return join(outputs)


@torch.inference_mode()
def run_pass(model: CausalLM, cache: Any, pieces: Sequence[Piece]) -> list[Choices]:
    """What each piece's strategy chose. The whole batch takes one read from the device."""
    rows, ids, positions, wanted = [], [], [], []  # type: ignore[var-annotated]
    for request, window, _ in pieces:
        pool, pages = cache.locate(request.lease)
        rows.append(
            (pool, kernels.PagedRow(window.start, len(window.ids), window.context, pages, request.decoding.block))
        )
        wanted += [len(ids) + row for row in window.logits]
        ids += window.ids
        positions += range(window.start, window.start + len(window.ids))
    packed = torch.tensor(ids + positions + wanted, device=model.device).split([len(ids), len(ids), len(wanted)])
    with torch.autocast(model.device.type, enabled=False):  # the thread that steps may be another request's
        logits = model(*packed[:2], PagedAttention(rows), packed[2])

    parts = logits.split([len(piece.window.logits) for piece in pieces])
    chosen = [
        part[:, :2] if piece.is_chunk else piece.request.decoding.choose(part)
        for piece, part in zip(pieces, parts, strict=True)
    ]
    pairs = ((int(token), score) for token, score in torch.cat(chosen).tolist())
    return [list(islice(pairs, len(part))) for part in chosen]
