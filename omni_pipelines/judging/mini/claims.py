"""Reads what a plain prompt asks of `mini`: its solids, their places, the table and a motion."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError

Vocabulary = Mapping[str, Mapping[str, Sequence[str]]]  # for each kind of word, the ways to say each meaning
_MOST_SOLIDS = 3
_MOST_WORDS = 1000
_COUNTS = {"two": 2, "2": 2, "three": 3, "3": 3}
_OPPOSITE = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Solid:
    """None is left open."""

    colour: str | None
    shape: str | None
    place: str | None


@dataclass(frozen=True)
class Claims:
    solids: list[Solid]
    is_ordered: bool  # The solids are listed from left to right.
    table: str | None
    motion: str | None


class _Word(NamedTuple):
    at: int
    kind: str
    meaning: str


def read_claims(prompt: str, vocabulary: Vocabulary) -> Claims:
    """Words outside the vocabulary are ignored, as `mini` ignores them."""
    text = _Text(prompt, vocabulary)
    nouns, places = text.nouns(), text.of_kind("place")
    counts = [text.count_of(noun) for noun in nouns]
    if not 1 <= sum(counts) <= _MOST_SOLIDS or 0 in counts or len(text.words) > _MOST_WORDS:
        raise ArgumentError(
            "mini-judge, the `judge`, reads plain prompts that name one to three solids ({}), such as 'a red cube on "
            "the left' (got {}).",
            ", ".join(vocabulary["shape"]),
            shown(prompt),
        )

    motion, places = text.motion(places) if counts == [1] else (None, places)
    side = text.side_of_first(nouns, places)
    colours = text.for_each(nouns, text.colours())
    own_places = text.for_each(nouns, [] if side else places)
    solids = []
    for noun, count, colour, place in zip(nouns, counts, colours, own_places, strict=True):
        solid = Solid(colour, noun.meaning if noun.kind == "shape" else None, place)
        solids += [solid] if count == 1 else [replace(solid, place=None)] * count
    return Claims(solids[::-1] if side == "right" else solids, side is not None, text.table(), motion)


class _Text:
    def __init__(self, prompt: str, vocabulary: Vocabulary) -> None:
        self.words = re.findall(r"\w+|[,.;/]", prompt.lower())[: _MOST_WORDS + 1]
        meanings = {
            saying: (kind, meaning)
            for kind, sayings_by_meaning in vocabulary.items()
            for meaning, sayings in sayings_by_meaning.items()
            for saying in sayings
        }
        self.known = [_Word(at, *meanings[word]) for at, word in enumerate(self.words) if word in meanings]
        self._kinds = {word.at: word.kind for word in self.known}

    def of_kind(self, *kinds: str) -> list[_Word]:
        return [word for word in self.known if word.kind in kinds]

    def nouns(self) -> list[_Word]:
        """In "a solid red cube" there is one."""
        nouns = self.of_kind("shape", "anything")
        return [noun for noun in nouns if noun.kind == "shape" or not self._is_adjective(noun)]

    def count_of(self, noun: _Word) -> int:
        """0 for "no cube", or for cubes of no stated number."""
        before = self._before(noun, 3)
        if {"no", "not", "without"} & set(before) and not {",", ".", ";"} & set(before):
            return 0
        is_plural = self.words[noun.at].endswith("s")
        return max((_COUNTS.get(word, 0) for word in before), default=0) if is_plural else 1

    def colours(self) -> list[_Word]:
        """Those of the solids. A white cube is claimed too, though it will never be seen."""
        words = [(word, self._kinds.get(word.at + 1)) for word in self.of_kind("colour", "finish")]
        return [word for word, after in words if after == "shape" or (word.kind == "colour" and after != "surface")]

    def table(self) -> str | None:
        for first, second in pairwise(self.known):
            is_before = first.kind == "finish" or (first.kind == "colour" and second.at == first.at + 1)
            if is_before and second.kind == "surface":
                return first.meaning
            is_after = second.kind == "finish" and self._kinds.get(second.at + 1) not in ("colour", "shape")
            if first.kind == "surface" and is_after:
                return second.meaning
        return None

    def motion(self, places: list[_Word]) -> tuple[str | None, list[_Word]]:
        """The direction, and the places that are left to say where the solid starts."""
        verbs = self.of_kind("verb")
        places = [place for place in places if not (verbs and "from" in self._before(place, 2))]
        ways = [place for place in places if place.meaning in _OPPOSITE]
        if not verbs or not ways:
            return None, places
        way = next((way for way in ways if way.at > verbs[0].at), ways[-1])
        return way.meaning, [place for place in places if place != way]

    def side_of_first(self, nouns: Sequence[_Word], places: Sequence[_Word]) -> str | None:
        """Where one of two solids is placed by the other: "left" if the first is to the left of the second."""
        if len(nouns) != 2 or len(places) != 1 or places[0].meaning not in _OPPOSITE:
            return None
        (place,), (first, second) = places, nouns
        after = self.words[place.at + 1 : place.at + 4]
        if "its" in self._before(place, 2) or after[:2] == ["of", "it"]:
            return _OPPOSITE[place.meaning]
        if "of" not in after[:2] or place.at > second.at or {"picture", "image", "frame", "table"} & set(after):
            return None
        return place.meaning if place.at > first.at else _OPPOSITE[place.meaning]

    def for_each(self, nouns: Sequence[_Word], attributes: Sequence[_Word]) -> list[str | None]:
        """If every noun has one, they come in the same order. Otherwise each goes to the nearest noun in its clause."""
        if len(attributes) == len(nouns):
            return [attribute.meaning for attribute in attributes]
        owned: dict[_Word, str] = {}
        for attribute in attributes:
            owner = min(nouns, key=lambda noun: self._distance(noun, attribute))
            owned.setdefault(owner, attribute.meaning)
        return [owned.get(noun) for noun in nouns]

    def _distance(self, one: _Word, other: _Word) -> tuple[int, int]:
        between = self.words[min(one.at, other.at) : max(one.at, other.at)]
        return sum(word in ("and", "with", "while", ",", ".", ";", "/") for word in between), len(between)

    def _is_adjective(self, word: _Word) -> bool:
        following = [self._kinds.get(word.at + step) for step in (1, 2)]
        return following[0] == "shape" or following == ["colour", "shape"]

    def _before(self, word: _Word, count: int) -> list[str]:
        return self.words[max(word.at - count, 0) : word.at]
