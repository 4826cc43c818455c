"""Block diffusion: a block starts as masks, and each forward pass writes the tokens that the model is sure of.

The output at position i - 1 predicts the token at i. An open position is None, never the mask's id, so a mask that is
typed in a prompt stays a token like any other.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from omni_pipelines.text.decoding import Choices, Decoding, Window
from omni_pipelines.text.sampling import Sampler


class BlockDiffusion(Decoding):
    """`tokens` holds the committed blocks, and `live` the positions after them."""

    def __init__(self, prompt: Sequence[int], sampler: Sampler, mask_id: int, stop_ids: frozenset[int]) -> None:
        super().__init__(prompt, sampler.settings)
        self.sampler = sampler
        self.mask_id = mask_id
        self.stop_ids = stop_ids
        self.block = self.settings.block_size
        # The prompt's last block stays live even if it is whole, since its last output predicts the first new token.
        start = (len(prompt) - 1) // self.block * self.block
        open_positions = -len(prompt) % self.block  # up to the end of the block
        self.live: list[Any] = list(prompt[start:]) + [None] * open_positions
        del self.tokens[start:]

    @property
    def draft(self) -> list[int | None]:
        live_prompt_tokens = max(0, self.prompt_length - len(self.tokens))
        return self.tokens[self.prompt_length :] + self.live[live_prompt_tokens:]

    @property
    def written(self) -> list[int]:
        return list(takewhile(lambda token: token is not None, self.draft))  # type: ignore[arg-type]

    def choose(self, logits: Tensor) -> Tensor:
        if not len(logits):
            return logits[:, :2]  # [0, 2]: no choices
        return self.sampler(logits, self.written, confident=True)

    def _ids(self) -> list[int]:
        return [self.mask_id if token is None else token for token in self.live]

    def _open(self, first: int, count: int) -> list[int]:
        return [at for at in range(first, first + count) if self.live[at] is None]

    def _accept(self, positions: Sequence[int], choices: Choices, *, force: bool) -> None:
        """Write the choices whose confidence is above the threshold. With `force`, always write the most confident."""
        best = max(range(len(positions)), key=lambda index: choices[index][1], default=None)
        for index, (at, (token, confidence)) in enumerate(zip(positions, choices, strict=True)):
            if confidence > self.settings.threshold or (force and index == best):
                self.live[at] = int(token)


class FastDLLMMode(Enum):
    FULL_BUFFER_INIT = auto()  # run the whole block, and store its K/V
    SUB_BLOCK_REFINE = auto()  # run one sub-block against that stored K/V: the dual cache
    FINAL_COMMIT = auto()  # run the finished block for its final K/V, and seed the next
    REPLAY = auto()  # after its pages were lost, repeat the last full forward pass to get the same stored K/V


class FastDLLM(BlockDiffusion):
    """Fast-dLLM v2 (arXiv 2509.26328): one block at a time, its sub-blocks from left to right."""

    stored: list[int] | None = None  # the ids of the block's last full forward pass
    lost = False  # whether the K/V of that pass is lost

    @property
    def mode(self) -> FastDLLMMode:
        if None not in self.live:
            return FastDLLMMode.FINAL_COMMIT
        if not self.settings.use_block_cache or self.stored is None or self.live[self._sub_block] is None:
            return FastDLLMMode.FULL_BUFFER_INIT
        return FastDLLMMode.REPLAY if self.lost else FastDLLMMode.SUB_BLOCK_REFINE

    @property
    def _sub_block(self) -> int:
        """Where the first unfinished sub-block starts."""
        size = self.settings.sub_block_size
        return self.live.index(None) // size * size

    def window(self) -> Window:
        start = len(self.tokens)
        end = start + self.block
        ids = self._ids()
        mode = self.mode
        if mode is FastDLLMMode.FINAL_COMMIT:
            return Window(start, ids, context=end, logits=[self.block - 1], settled=end)
        if mode is FastDLLMMode.REPLAY:
            return Window(start, self.stored or (), context=end, logits=[], settled=start)

        sub_block = self._sub_block
        size = self.settings.sub_block_size
        first = 0
        if mode is FastDLLMMode.SUB_BLOCK_REFINE:
            first = sub_block
            ids = ids[first : first + size]
        rows = [at - 1 - first for at in self._open(sub_block, size)]
        return Window(start + first, ids, context=end, logits=rows, settled=start)

    def advance(self, choices: Choices) -> None:
        mode = self.mode
        self.lost = False
        if mode is FastDLLMMode.REPLAY:
            return
        if mode is FastDLLMMode.FINAL_COMMIT:
            next_token = int(choices[0][0])
            self.tokens += self.live
            self.live = [next_token] + [None] * (self.block - 1)
            self.stored = None
            return
        if mode is FastDLLMMode.FULL_BUFFER_INIT:
            self.stored = self._ids()
        positions = self._open(self._sub_block, self.settings.sub_block_size)
        self._accept(positions, choices, force=True)

    def lose_scratch(self) -> None:
        self.lost = True


class MultiBlock(BlockDiffusion):
    """Decodes several blocks in each forward pass, which also commits. A block starts before the last is done."""

    before: Tensor | None = None  # [1, vocabulary]: the last output of the newest committed block

    def __init__(self, prompt: Sequence[int], sampler: Sampler, mask_id: int, stop_ids: frozenset[int]) -> None:
        super().__init__(prompt, sampler, mask_id, stop_ids)
        self._add_block()

    @property
    def _due(self) -> int:
        """The number of positions in the leading finished blocks, which the next forward pass commits."""
        filled = self.live.index(None) if None in self.live else len(self.live)
        return filled // self.block * self.block

    def _progress(self, first: int) -> float:
        """The written fraction of the block that starts at `first`. A block before `live` is complete."""
        if first < 0:
            return 1.0
        return 1 - len(self._open(first, self.block)) / self.block

    def window(self) -> Window:
        start = len(self.tokens)
        due = self._due
        rows = [at - 1 for at in self._open(0, len(self.live)) if at > 0]  # `before` predicts position 0.
        if due:
            rows.append(due - 1)  # It becomes the next `before`.
        return Window(start, self._ids(), context=start + len(self.live), logits=rows, settled=start + due)

    def choose(self, logits: Tensor) -> Tensor:
        if self._due:
            self.before = logits[-1:].clone()
            logits = logits[:-1]
        elif self.live[0] is None and self.before is not None:
            logits = torch.cat([self.before, logits])
        return super().choose(logits)

    def advance(self, choices: Choices) -> None:
        due = self._due
        firsts = range(0, len(self.live), self.block)
        # A block is forced to write a token if the previous block was nearly complete before this forward pass.
        forced = [self._progress(first - self.block) >= self.settings.semi_complete_threshold for first in firsts]
        for first, force in zip(firsts, forced, strict=True):
            positions = self._open(first, self.block)
            self._accept(positions, choices[: len(positions)], force=force)
            choices = choices[len(positions) :]
        self.tokens += self.live[:due]
        del self.live[:due]
        self._add_block()

    def _add_block(self) -> None:
        has_room = len(self.live) < self.settings.buffer_size * self.block
        is_ripe = self._progress(len(self.live) - self.block) >= self.settings.add_block_threshold
        at_limit = len(self.tokens) + len(self.live) >= self.longest
        is_over = at_limit or not self.stop_ids.isdisjoint(self.draft)
        if has_room and is_ripe and not is_over:
            self.live += [None] * self.block
