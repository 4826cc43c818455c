"""What the generation tower takes in one pass. Step caches select rows from it, and the engine merges several."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from omni_models.cosmos3.inputs import Layers, length_of
from omni_models.cosmos3.media_attention import BranchRows, media_attends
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

    @property
    def has_control_weights(self) -> bool:
        return any(branch.control_weights for branch in self.branches)

    def attends(self) -> list[Attend]:
        return media_attends(self.text, self.branches, self.attention_backend)

    def per_sample(self, tokens: Tensor) -> Sequence[Tensor]:
        """Splits a tensor that has an entry for each token into the rows of this pass."""
        return tokens.split([branch.tokens for branch in self.branches for _ in branch.texts])

    def select(self, samples: Sequence[Sequence[int]]) -> "StackInput":
        """The input of only some samples, which are given in rising order for each branch."""
        pairs = list(zip(self.branches, samples, strict=True))
        is_wanted = [sample in chosen for branch, chosen in pairs for sample in range(len(branch.texts))]
        if all(is_wanted):
            return self

        def wanted_rows(tokens: Tensor) -> Tensor:
            return join(list(compress(self.per_sample(tokens), is_wanted)))

        return self._replace(
            hidden_states=wanted_rows(self.hidden_states),
            rope=Rope(wanted_rows(self.rope.cos), wanted_rows(self.rope.sin)),
            branches=[branch.select(chosen) for branch, chosen in pairs if chosen],
        )


def merge(parts: Sequence[StackInput], text: Layers) -> StackInput:
    """One input with the rows of all parts. `text` is their K/V joined in the same order."""
    branches, offset = [], 0
    for part in parts:
        branches += [branch.shifted(offset) for branch in part.branches]
        offset += length_of(part.text)
    return parts[0]._replace(
        hidden_states=join([part.hidden_states for part in parts]),
        rope=Rope(join([part.rope.cos for part in parts]), join([part.rope.sin for part in parts])),
        text=text,
        branches=branches,
    )
