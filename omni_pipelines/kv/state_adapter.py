"""Moves a branch's text K/V and RoPE tables between the sessions and the cache that the transformer reads."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from omni_models.cosmos3.inputs import Branch, Text, TextKV, length_of, real_texts
from omni_models.loading.adapters import lora_layers, peft_name
from omni_models.runtime.fingerprint import fingerprint
from omni_models.runtime.memory import is_offloaded
from omni_models.runtime.thread_state import autocast_dtype
from omni_pipelines.kv.sessions import Session, SessionManager, TextOrigin

if TYPE_CHECKING:  # A language model does not wait for diffusers to load.
    from omni_models.cosmos3.transformer import Cosmos3VFMTransformer


class Cosmos3StateAdapter:
    """One call's access to cached text. K/V and tables are each restored only if they are valid.

    Args:
        name: The call's `session`.
        transformer: The shared one, not a view of it with other adapters.
        adapters: The call's `lora`.
        salt: The call's `cache_salt`. Calls with different salts share no text.
    """

    def __init__(
        self,
        sessions: SessionManager,
        name: str | None,
        transformer: "Cosmos3VFMTransformer",
        device: torch.device,
        adapters: Mapping[str, float] | None = None,
        salt: str | None = None,
    ) -> None:
        self._sessions = sessions
        self._name = name
        self._session = Session()
        self._new: dict[int, Branch] = {}  # restored, and not yet captured
        self._found: dict[Text, int] = {}  # the cached tokens of their texts
        tower = fingerprint(transformer.embed_tokens, transformer.text_layers, probe=not is_offloaded(transformer))
        weights = (tower, transformer.spec.model_dump_json(), device, autocast_dtype(device))
        self._origin = TextOrigin(weights, salt=(salt, _text_adapters(transformer, adapters)))

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the call's session from being evicted."""
        with self._sessions._pinned(self._name, self._origin) as self._session:
            yield

    def restore_new(self, branches: Mapping[int, Branch]) -> None:
        """Restores the branches that have not been through a forward pass yet. The keys are their indices."""
        self._new = {index: branch for index, branch in branches.items() if branch.cache.cached_kv is None}
        self._found = {}
        for index, branch in self._new.items():
            self.restore(index, branch)
            self._found |= {text: length_of(layers) for text, layers in branch.cache.known.items()}

    def capture_new(self) -> int:
        """Captures those branches after the forward pass. Returns how many of their tokens it had to compute."""
        texts = {text for branch in self._new.values() for text in branch.cache.known}
        for index, branch in self._new.items():
            self.capture(index, branch)
        self._new = {}
        return sum(len(text) - self._found.get(text, 0) for text in texts)

    def restore(self, index: int, branch: Branch) -> None:
        """Fill the branch's cache before its first forward pass. `index` counts the call's branches."""
        texts = real_texts(branch)
        cache = branch.cache
        cache.salt = self._origin.salt
        found = {text: self._sessions._lookup(self._origin, text) for text in dict.fromkeys(texts)}
        cache.known = {text: layers for text, layers in found.items() if layers is not None}
        if all(length_of(layers) == len(text) for text, layers in found.items()):
            cache.cached_kv = TextKV.pack(texts, cache.known)
        state = self._session.branches.get(index)
        if state is not None and state.tables is not None:
            fits = state.tables.built_for == (TextKV.spans_of(texts), branch.layout)
            cache.cached_freqs_gen = state.tables if fits else None

    def capture(self, index: int, branch: Branch) -> None:
        """Store the branch's cache after its first forward pass, with restored K/V, which may have been evicted."""
        cache = branch.cache
        self._sessions._keep(self._origin, self._session, index, cache.known, cache.cached_freqs_gen)
        cache.known = {}


def _text_adapters(transformer: "Cosmos3VFMTransformer", adapters: Mapping[str, float] | None) -> Hashable:
    """The call's adapters that change text K/V. Those that touch only the generation tower are left out."""
    if adapters is None:
        return None
    in_text_tower = {name for layer in lora_layers(transformer.text_layers) for name in layer.lora_A}
    if not in_text_tower:
        return None
    return tuple(sorted((name, weight) for name, weight in adapters.items() if peft_name(name) in in_text_tower))
