"""One forward pass over what the scheduler planned."""

from collections.abc import Sequence
from itertools import accumulate, islice

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.layers.attend import PagedAttention
from omni_models.layers.decoder import MixerState
from omni_models.llm.causal import CausalLM, MediaRows
from omni_pipelines.kv.caches import HybridCache, PagedCache
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.kv.tree import untagged
from omni_pipelines.text.decoding import Choices
from omni_pipelines.text.graph_runner import DecodeGraphRunner
from omni_pipelines.text.layout import Position, Span
from omni_pipelines.text.mixer_states import LiveStates, with_states
from omni_pipelines.text.scheduler import ScheduledChunk
from omni_pipelines.text.vision_cache import VisionEncoderCache


def run_model(
    model: CausalLM,
    pool: PagePool,
    rows: Sequence[kernels.PagedRow],
    tokens: Sequence[tuple[int, Position]],
    states: LiveStates | None,
    media: MediaRows | None = None,
) -> Tensor:
    """The hidden states of the rows' tokens, each an id and a position. Their K/V is stored on the way."""
    packed = send(torch.tensor([(token, *position) for token, position in tokens]), pool.device)
    positions = packed[:, 1] if media is None else packed[:, 1:]
    table = kernels.PagedRows(rows, pool.shape.tokens, pool.device)
    own_pages = table.slots // pool.shape.tokens
    own_offsets = table.slots % pool.shape.tokens
    attends: list[MixerState] = [PagedAttention(pages, table, own_pages, own_offsets) for pages in pool.layers]
    if states is not None:
        attends = with_states(model, attends, states.pool, kernels.StateRows(states.rows, pool.device))
    return model(packed[:, 0], positions, attends, media)


@torch.inference_mode()
def run_forward_pass(
    model: CausalLM,
    cache: PagedCache,
    chunks: Sequence[ScheduledChunk],
    vision_cache: VisionEncoderCache,
    graph_runner: DecodeGraphRunner | None,
) -> list[Choices]:
    """What each chunk's strategy chose. The whole batch takes one read from the device."""
    rows = [_row_of(chunk, cache) for chunk in chunks]
    states = _states_of(chunks, cache) if isinstance(cache, HybridCache) else None
    tokens = [_tokens_of(chunk) for chunk in chunks]
    starts: Sequence[int] = [0, *accumulate(row.length for row in rows)]
    with torch.autocast(model.device.type, enabled=False):  # The stepping thread may belong to another request.
        media = _media_rows(model, chunks, starts, vision_cache)
        if graph_runner is not None and media is None and graph_runner.takes(rows):
            hidden_states, starts = graph_runner.run(cache.pool, rows, tokens, states)
        else:
            packed = [token for own in tokens for token in own]
            hidden_states = run_model(model, cache.pool, rows, packed, states, media)
        chosen = _chosen(model, chunks, hidden_states, starts)

    values = iter(torch.cat([part.flatten() for part in chosen.values()]).tolist() if chosen else ())
    on_host = {at: [list(islice(values, part.shape[1])) for _ in range(len(part))] for at, part in chosen.items()}
    return [on_host.get(at, []) for at in range(len(chunks))]


def _chosen(
    model: CausalLM, chunks: Sequence[ScheduledChunk], hidden_states: Tensor, starts: Sequence[int]
) -> dict[int, Tensor]:
    """By the index of each chunk that is not a partial prefill. Each head runs once."""
    by_head: dict[str, list[int]] = {}
    for at, chunk in enumerate(chunks):
        if not chunk.is_partial_prefill:
            by_head.setdefault(chunk.request.decoding.head, []).append(at)
    chosen = {}
    for head, readers in by_head.items():
        wanted = [starts[at] + row for at in readers for row in chunks[at].window.logits]
        outputs = getattr(model, head)(hidden_states[send(torch.tensor(wanted, dtype=torch.long), model.device)])
        parts = outputs.split([len(chunks[at].window.logits) for at in readers])
        for at, part in zip(readers, parts, strict=True):
            chosen[at] = chunks[at].request.decoding.choose(part)
    return chosen


def _tokens_of(chunk: ScheduledChunk) -> list[tuple[int, Position]]:
    start, keys = chunk.window.start, chunk.window.ids
    return list(zip(map(untagged, keys), chunk.request.layout.positions(start, start + len(keys)), strict=True))


def _media_rows(
    model: CausalLM, chunks: Sequence[ScheduledChunk], starts: Sequence[int], vision_cache: VisionEncoderCache
) -> MediaRows | None:
    spans: list[tuple[str | None, Span]] = []
    index: list[int] = []
    for chunk, start in zip(chunks, starts, strict=False):
        first = chunk.window.start
        for span in chunk.request.layout.spans_in(first, first + len(chunk.window.ids)):
            spans.append((chunk.request.settings.cache_salt, span))
            index += range(start + span.start - first, start + span.end - first)
    if not spans:
        vision_cache.forget_features()
        return None
    return MediaRows(send(torch.tensor(index), model.device), vision_cache.features(spans, model.device, model.dtype))


def _states_of(chunks: Sequence[ScheduledChunk], cache: HybridCache) -> LiveStates:
    rows = []
    for request, window, _ in chunks:
        block_table = request.block_table
        assert window.start == block_table.length, "A recurrent state cannot go back to an earlier token."
        rows.append(kernels.StateRow(len(window.ids), cache.slot_of(block_table), is_new=window.start == 0))
    return LiveStates(cache.states, rows)


def _row_of(chunk: ScheduledChunk, cache: PagedCache) -> kernels.PagedRow:
    window = chunk.window
    request = chunk.request
    pages = cache.pages_of(request.block_table)[: cache.pages_for(window.context)]
    return kernels.PagedRow(window.start, len(window.ids), window.context, pages, request.decoding.block)
