"""The prefix tree. Blocks are found by their exact keys, so there is no hash of a prefix that could collide.

A position's key is its token id, or a `tagged` id if its K/V depends on more than the id. Anything that affects the
whole sequence, such as its adapters, goes into its block table's salt instead.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

_BY_TOKENS = attrgetter("tokens")
_TOKEN_BITS = 32


def tagged(token: int, tag: bytes) -> int:
    """The key of a token that stands for other content, as an image's placeholder does for that image.

    It is still an integer, so keys stay sortable. It equals no token id, and no key with another token or tag.
    """
    tag_number = int.from_bytes(b"\x01" + tag)  # The leading 1 keeps the tag's leading zeros significant.
    return token | (tag_number << _TOKEN_BITS)


def untagged(key: int) -> int:
    return key & ((1 << _TOKEN_BITS) - 1)


class Place(NamedTuple):
    tier: int  # 0 is the device
    page: int


@dataclass(eq=False, slots=True)
class Block:
    """One page of K/V. It is private to its sequence until it is committed, which gives it tokens and a parent."""

    place: Place | None = None  # None once it is dropped, and for a root
    tokens: tuple[int, ...] = ()
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)  # in the order of their tokens
    locks: int = 0  # running sequences that use it. A locked block stays on the device.
    holds: int = 0  # suspended sequences that use it. A held block may be offloaded, and is dropped last.
    priority: int = 0

    @property
    def is_offloaded(self) -> bool:
        return self.place is not None and self.place.tier != 0

    def closest_child(self, tokens: tuple[int, ...]) -> tuple["Block | None", int]:
        """The child that has the longest common prefix with `tokens`, and that prefix's length."""
        # The children are sorted, so the best one is next to where `tokens` would be inserted.
        at = bisect_left(self.children, tokens, key=_BY_TOKENS)
        neighbours = self.children[max(0, at - 1) : at + 1]
        matches = [(child, common_prefix_length(child.tokens, tokens)) for child in neighbours]
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def adopt(self, child: "Block", tokens: tuple[int, ...]) -> None:
        child.parent = self
        child.tokens = tokens
        insort(self.children, child, key=_BY_TOKENS)

    def detach(self) -> None:
        if self.parent is not None:
            siblings = self.parent.children
            index = bisect_left(siblings, self.tokens, key=_BY_TOKENS)
            del siblings[index]
            self.parent = None

    def subtree(self) -> Iterator["Block"]:
        stack = [self]
        while stack:
            block = stack.pop()
            yield block
            stack += block.children


def common_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    if one == other:
        return len(one)
    for index, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return index
    return min(len(one), len(other))
