"""One pass of the model over what the scheduler planned."""

from collections.abc import Sequence
from itertools import accumulate, groupby, islice
from typing import Any

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.decoder import join
from omni_models.llm.models import CausalLM
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.decoding import Choices
from omni_pipelines.text.fixed import FixedPasses
from omni_pipelines.text.scheduler import Piece


class PagedAttention:
    """The `Attend` of one pass: stores the new K/V, then attends to the pages alone, so no key counts twice."""

    def __init__(self, rows: Sequence[tuple[PagePool, kernels.PagedRow]]) -> None:
        self.groups = [  # V2 has one pool, and V1 one for each row
            (pool, kernels.PagedRows([row for _, row in group], pool.shape.tokens, pool.device))
            for pool, group in groupby(rows, lambda pair: pair[0])
        ]

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs, parts = [], [(q, torch.stack([k, v]))]
        if len(self.groups) > 1:
            sizes = [rows.starts[-1] for _, rows in self.groups]
            parts = list(zip(q.split(sizes), parts[0][1].split(sizes, 1), strict=True))
        for (pool, rows), (own_q, own_kv) in zip(self.groups, parts, strict=True):
            pool.layers[index].flatten(1, 2).index_copy_(1, rows.slots, own_kv)
            k_pages, v_pages = pool.layers[index].unbind()
            outputs.append(kernels.paged_attention(own_q, k_pages, v_pages, rows))
        return join(outputs)


@torch.inference_mode()
def run_pass(model: CausalLM, cache: Any, pieces: Sequence[Piece], fixed: FixedPasses | None = None) -> list[Choices]:
    """What each piece's strategy chose. The whole batch takes one read from the device."""
    pools, pages = zip(*(cache.locate(piece.request.lease) for piece in pieces), strict=True)
    windows = [piece.window for piece in pieces]
    rows = [
        kernels.PagedRow(window.start, len(window.ids), window.context, own, piece.request.decoding.block)
        for piece, window, own in zip(pieces, windows, pages, strict=True)
    ]
    with torch.autocast(model.device.type, enabled=False):  # the thread that steps may be another request's
        if fixed is not None and fixed.takes(rows):
            hidden_states, starts = fixed.run(pools[0], rows, [window.ids for window in windows])
        else:
            ids = [token for window in windows for token in window.ids]
            positions = [at for row in rows for at in range(row.first, row.first + row.length)]
            attend = PagedAttention(list(zip(pools, rows, strict=True)))
            hidden_states = model(*send(torch.tensor([ids, positions]), model.device), attend)
            starts = [0, *accumulate(row.length for row in rows)]
        wanted = [start + row for start, window in zip(starts, windows, strict=False) for row in window.logits]
        index = send(torch.tensor(wanted, dtype=torch.long), model.device)
        logits = model.logits(hidden_states[index])

    parts = logits.split([len(piece.window.logits) for piece in pieces])
    chosen = [
        part[:, :2] if piece.is_chunk else piece.request.decoding.choose(part)
        for piece, part in zip(pieces, parts, strict=True)
    ]
    pairs = ((int(token), score) for token, score in torch.cat(chosen).tolist())
    return [list(islice(pairs, len(part))) for part in chosen]
