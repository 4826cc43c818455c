"""The prefix tree. Blocks are found by their exact keys, so there is no hash of a prefix that could collide.

A position's key is its token id, or `tagged` if more than the id decides its K/V. What concerns a whole sequence, such
as its adapters, is its lease's salt instead.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

_BY_TOKENS = attrgetter("tokens")
_TOKEN_BITS = 32


def tagged(token: int, tag: bytes) -> int:
    """The key of a token that stands for other content, as a picture's placeholder does for that picture.

    It is still an integer, so keys stay sortable. It equals no token id, and no key with another token or tag.
    """
    return token | int.from_bytes(b"\x01" + tag) << _TOKEN_BITS


class Place(NamedTuple):
    tier: int  # 0 is the device
    page: int


@dataclass(eq=False, slots=True)
class Block:
    """One page of K/V. It is private to its lease until it is committed, which gives it tokens and a parent."""

    place: Place | None = None  # None once it is lost, and for a root
    tokens: tuple[int, ...] = ()
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)  # in the order of their tokens
    locks: int = 0  # by running leases: it has to stay on the device
    holds: int = 0  # by suspended ones: it may move down, and is the last to be dropped
    priority: int = 0

    def closest_child(self, tokens: tuple[int, ...]) -> tuple["Block | None", int]:
        """The child that starts with the most of these tokens, and how many. In sorted order it is a neighbour."""
        at = bisect_left(self.children, tokens, key=_BY_TOKENS)
        near = [(child, _shared(child.tokens, tokens)) for child in self.children[max(0, at - 1) : at + 1]]
        return max(near, key=lambda pair: pair[1], default=(None, 0))

    def adopt(self, child: "Block", tokens: tuple[int, ...]) -> None:
        child.parent, child.tokens = self, tokens
        insort(self.children, child, key=_BY_TOKENS)

    def detach(self) -> None:
        if self.parent is not None:
            del self.parent.children[bisect_left(self.parent.children, self.tokens, key=_BY_TOKENS)]
            self.parent = None

    def subtree(self) -> Iterator["Block"]:
        stack = [self]
        while stack:
            yield (block := stack.pop())
            stack += block.children


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    if one == other:
        return len(one)
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
