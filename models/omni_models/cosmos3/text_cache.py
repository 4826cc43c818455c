"""Brings each branch's `TextCache` up to date: the text's K/V, and the RoPE tables of its media."""

from collections.abc import Sequence

from omni_models.cosmos3 import positions
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.inputs import (
    Branch,
    Layers,
    MediaTables,
    Text,
    TextKV,
    in_one_buffer,
    length_of,
    real_texts,
    text_lengths,
)
from omni_models.cosmos3.prefill import TextTower
from omni_models.cosmos3.windows import Window
from omni_models.layers.rope import Rope


def fill_caches(tower: TextTower, branches: Sequence[Branch]) -> list[tuple[TextKV, MediaTables]]:
    """Every check comes before any work, and the caches change only once all of the work has succeeded."""
    for branch in branches:
        _require_valid_cache(branch)
    missing = {index: real_texts(branch) for index, branch in enumerate(branches) if branch.cache.cached_kv is None}

    computed: dict[int, dict[Text, Layers]] = {}
    for salt in dict.fromkeys(branches[index].cache.salt for index in missing):
        alike = [index for index in missing if branches[index].cache.salt == salt]
        texts = [text for index in alike for text in missing[index]]
        computed |= dict.fromkeys(alike, _prefill(tower, [one for one in branches if one.cache.salt == salt], texts))
    packed = [
        branch.cache.cached_kv or TextKV.pack(missing[index], computed[index]) for index, branch in enumerate(branches)
    ]
    filled = []
    for index, (branch, kv) in enumerate(zip(branches, in_one_buffer(packed), strict=True)):
        tables = branch.cache.cached_freqs_gen
        if tables is None or index in missing:  # Media positions start after the text, so new text needs new tables.
            tables = _media_tables(tower, branch, kv)
        filled.append((kv, tables))

    for index, (branch, (kv, tables)) in enumerate(zip(branches, filled, strict=True)):
        branch.cache.cached_kv, branch.cache.cached_freqs_gen = kv, tables
        if index in missing:
            branch.cache.known = {text: computed[index][text] for text in missing[index]}
    return filled


def window_rope(config: Cosmos3Config, branch: Branch, window: Window) -> Rope:
    """A branch with a window has its text's K/V in pages, so its cache holds only the tables."""
    if branch.cache.cached_freqs_gen is None:
        geometries = [segment.geometry for segment in branch.segments]
        rope = positions.media_rope(config, [window.text_length], geometries, branch.segments[0].latents.device)
        branch.cache.cached_freqs_gen = MediaTables(rope, (window.text_length, branch.layout))
    return branch.cache.cached_freqs_gen.rope


def _require_valid_cache(branch: Branch) -> None:
    kv, tables = branch.cache.cached_kv, branch.cache.cached_freqs_gen
    if kv is None:
        return
    if tables is None:
        if (lengths := text_lengths(branch)) != kv.lengths:
            raise ValueError(f"`text_mask` has real lengths {lengths}, but the cached K/V has {kv.lengths}.")
    elif tables.built_for != (kv.spans, branch.layout):
        raise ValueError("`cached_freqs_gen` was built for other texts or segments. Set it to None to rebuild it.")


def _prefill(tower: TextTower, branches: Sequence[Branch], texts: Sequence[Text]) -> dict[Text, Layers]:
    """The K/V of each text. What any branch already knows of it is not computed again."""
    known = {text: layers for branch in branches for text, layers in branch.cache.known.items()}
    prefixes = {text: known.get(text) for text in texts if length_of(known.get(text)) < len(text)}
    if not prefixes:
        return known
    return known | tower.prefill(prefixes, branches[0].segments[0].latents.device)


def _media_tables(tower: TextTower, branch: Branch, kv: TextKV) -> MediaTables:
    geometries = [segment.geometry for segment in branch.segments]
    rope = positions.media_rope(tower.config, kv.lengths, geometries, branch.segments[0].latents.device)
    return MediaTables(rope, (kv.spans, branch.layout))
