"""One pass of the model over what the scheduler planned."""

from collections.abc import Sequence
from itertools import accumulate, islice

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.layers.attend import Attend, PagedAttention
from omni_models.llm.models import CausalLM
from omni_pipelines.kv.caches import PagedCache
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.decoding import Choices
from omni_pipelines.text.fixed import FixedPasses
from omni_pipelines.text.scheduler import Piece


def run_model(model: CausalLM, pool: PagePool, rows: Sequence[kernels.PagedRow], ids: Sequence[int]) -> Tensor:
    """The hidden states of the rows' tokens, whose K/V is stored on the way."""
    positions = [position for row in rows for position in range(row.first, row.first + row.length)]
    device_ids, device_positions = send(torch.tensor([ids, positions]), pool.device)
    table = kernels.PagedRows(rows, pool.shape.tokens, pool.device)
    own_pages = table.slots // pool.shape.tokens
    own_offsets = table.slots % pool.shape.tokens
    attends: list[Attend] = [PagedAttention(pages, table, own_pages, own_offsets) for pages in pool.layers]
    return model(device_ids, device_positions, attends)


@torch.inference_mode()
def run_pass(
    model: CausalLM, cache: PagedCache, pieces: Sequence[Piece], fixed: FixedPasses | None = None
) -> list[Choices]:
    """What each piece's strategy chose. The whole batch takes one read from the device."""
    windows = [piece.window for piece in pieces]
    rows = [_row_of(piece, cache) for piece in pieces]
    with torch.autocast(model.device.type, enabled=False):  # The stepping thread may belong to another request.
        if fixed is not None and fixed.takes(rows):
            hidden_states, starts = fixed.run(cache.pool, rows, [window.ids for window in windows])
        else:
            ids = [token for window in windows for token in window.ids]
            hidden_states = run_model(model, cache.pool, rows, ids)
            starts = [0, *accumulate(row.length for row in rows)]
        wanted = [start + row for start, window in zip(starts, windows, strict=False) for row in window.logits]
        index = send(torch.tensor(wanted, dtype=torch.long), model.device)
        logits = model.logits(hidden_states[index])

    parts = logits.split([len(piece.window.logits) for piece in pieces])
    chosen = []  # for each piece, [rows, 2]: a token and its probability
    for piece, part in zip(pieces, parts, strict=True):
        if piece.is_chunk:
            chosen.append(part[:, :2])  # A prefill chunk has no rows of logits.
        else:
            chosen.append(piece.request.decoding.choose(part))
    pairs = ((int(token), score) for token, score in torch.cat(chosen).tolist())
    return [list(islice(pairs, len(part))) for part in chosen]


def _row_of(piece: Piece, cache: PagedCache) -> kernels.PagedRow:
    window = piece.window
    request = piece.request
    pages = cache.pages_of(request.lease)
    return kernels.PagedRow(window.start, len(window.ids), window.context, pages, request.decoding.block)
