"""What the generation tower takes in one forward pass. Step caches select rows from it."""

from collections.abc import Iterable, Sequence
from itertools import compress, islice
from typing import NamedTuple

from torch import Tensor, nn

from omni_models.cosmos3.inputs import Layers
from omni_models.cosmos3.media_attention import BranchRows, media_attends
from omni_models.cosmos3.windows import Window, paged_rows, window_attends
from omni_models.layers.attend import Attend
from omni_models.layers.rope import Rope
from omni_models.layers.tensors import join


class StackInput(NamedTuple):
    hidden_states: Tensor  # [tokens, width]: branch after branch, sample after sample, segment after segment
    rope: Rope
    text: Layers  # the K/V of all branches' texts
    branches: Sequence[BranchRows]
    attention_backend: str | None = None
    quantized_matmuls: bool = False
    windows: Sequence[Window] = ()  # for a causal checkpoint, in place of `text`: one for each branch

    @property
    def wants_only_kv(self) -> bool:
        return bool(self.windows) and all(window.is_clean for window in self.windows)

    @property
    def has_control_weights(self) -> bool:
        return any(branch.control_weights for branch in self.branches)

    @property
    def skipped_layers(self) -> list[frozenset[int]]:
        """For each row."""
        return [branch.skipped_layers for branch in self.branches for _ in branch.texts]

    def without_skipped(self, layers: Iterable[nn.Module]) -> Iterable[nn.Module]:
        """The layers that run, if all rows skip the same ones."""
        if not (skipped := self.branches[0].skipped_layers):
            return layers
        return (layer for index, layer in enumerate(layers) if index not in skipped)

    def attends(self) -> list[Attend]:
        if self.windows:
            rows = paged_rows(self.windows)
            return window_attends(self.windows, rows, rows.slots)
        return media_attends(self.text, self.branches, self.attention_backend)

    def per_row(self, tokens: Tensor) -> Sequence[Tensor]:
        """Splits a tensor that has an entry for each token into the rows of this forward pass."""
        return tokens.split([branch.tokens for branch in self.branches for _ in branch.texts])

    def select(self, is_wanted: Sequence[bool]) -> "StackInput":
        """The input of only some rows."""
        if all(is_wanted):
            return self

        def wanted_rows(tokens: Tensor) -> Tensor:
            return join(list(compress(self.per_row(tokens), is_wanted)))

        flags = iter(is_wanted)
        branches = [branch.select(list(islice(flags, len(branch.texts)))) for branch in self.branches]
        return self._replace(
            hidden_states=wanted_rows(self.hidden_states),
            rope=Rope(wanted_rows(self.rope.cos), wanted_rows(self.rope.sin)),
            branches=[branch for branch in branches if branch.texts],
        )
