"""Moves a branch's text K/V and RoPE tables between a session and the cache that the transformer reads."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from omni_models import Branch, Cosmos3VFMTransformer
from omni_models.cosmos3.inputs import TextKV, length_of, real_texts
from omni_models.fingerprint import fingerprint
from omni_models.memory import is_offloaded
from omni_pipelines.caches.sessions import Session, SessionManager


class Cosmos3StateAdapter:
    """K/V and tables are each restored only if they are valid, whatever becomes of the other."""

    def __init__(self, manager: SessionManager, session: Session, weights: Hashable) -> None:
        self.manager, self.session, self.weights = manager, session, weights

    @classmethod
    @contextmanager
    def open(
        cls, manager: SessionManager, name: str | None, model: Cosmos3VFMTransformer, device: torch.device
    ) -> Iterator["Cosmos3StateAdapter"]:
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        tower = fingerprint(model.embed_tokens, model.text_layers, probe=not is_offloaded(model))
        weights = (tower, model.spec.model_dump_json(), device, autocast)
        with manager._pinned(name, weights) as session:
            yield cls(manager, session, weights)

    def restore(self, place: int, branch: Branch) -> None:
        texts, cache = real_texts(branch), branch.cache
        found = {text: self.manager._lookup(self.weights, text) for text in dict.fromkeys(texts)}
        cache.known = {text: layers for text, layers in found.items() if layers is not None}
        if all(length_of(layers) == len(text) for text, layers in found.items()):
            cache.cached_kv = TextKV.pack(texts, cache.known)
        if (state := self.session.branches.get(place)) and state.tables:
            fits = state.tables.built_for == (TextKV.spans_of(texts), branch.layout)
            cache.cached_freqs_gen = state.tables if fits else None

    def capture(self, place: int, branch: Branch) -> None:
        """After the branch's first pass. What was restored goes back too, since it may have been evicted since."""
        cache = branch.cache
        self.manager._keep(self.weights, self.session, place, cache.known, cache.cached_freqs_gen)
        cache.known = {}
