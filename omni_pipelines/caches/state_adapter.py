"""Moves a branch's text K/V and RoPE tables between a session and the cache that the transformer reads."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from omni_models import Branch, Cosmos3VFMTransformer
from omni_models.cosmos3.inputs import TextKV, real_texts
from omni_models.fingerprint import fingerprint
from omni_pipelines.caches.sessions import BranchState, Session, SessionManager
from omni_pipelines.caches.text_store import TextKey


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
        weights = (fingerprint(model.embed_tokens, model.text_layers), model.spec.model_dump_json(), device, autocast)
        with manager._pinned(name, weights) as session:
            yield cls(manager, session, weights)

    def restore(self, place: int, branch: Branch) -> None:
        texts, cache = real_texts(branch), branch.cache
        found = {text: self.manager._lookup(TextKey(self.weights, text)) for text in texts}
        cache.known = {text: layers for text, layers in found.items() if layers is not None}
        if len(cache.known) == len(found):
            cache.cached_kv = TextKV.pack(texts, cache.known)
        state = self.session.branches.get(place)
        if state and state.tables and state.keys[0].weights == self.weights:
            fits = state.tables.built_for == (TextKV.spans_of(texts), branch.layout)
            cache.cached_freqs_gen = state.tables if fits else None

    def capture(self, place: int, branch: Branch) -> None:
        """After the branch's first pass."""
        cache = branch.cache
        assert cache.cached_kv is not None
        keys = {text: TextKey(self.weights, text) for text in cache.cached_kv.texts}
        # What was restored goes back too: another branch's capture may have evicted it since.
        texts = {key: cache.known.get(text) or cache.cached_kv.unpack(text) for text, key in keys.items()}
        self.manager._keep(self.session, place, BranchState(tuple(keys.values()), cache.cached_freqs_gen), texts)
        cache.known = {}
