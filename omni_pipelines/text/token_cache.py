"""Tokenizes a text in pieces and remembers each, cutting only where no token or merge can cross.

A `tokenizers` pipeline first splits the text at added tokens, then into pre-tokens, and runs BPE inside each of those.
So there are two safe cuts: before an added token, and, under the splitting rules listed here, between an ASCII letter
and a space. Neither depends on the text around it, so the pieces' ids in a row are exactly the whole text's.
"""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

from tokenizers import Tokenizer

from omni_pipelines.spec.errors import ArgumentError

_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KNOWN_SPLITS = (_SPLIT % r"\p{N}", _SPLIT % r"\p{N}{1,3}")  # Qwen's and Llama 3's
_WORD_END = re.compile("(?<=[A-Za-z]) ")


@dataclass(frozen=True)
class TokenizationCacheConfig:
    """The sizes of the tokenization cache, which `enable_tokenization_cache` turns on for a text or Cosmos3 pipeline.

    The cache tokenizes only what is new in a long chat or an edited caption. The ids are exactly the tokenizer's,
    because a text is split only where no token can cross. One such place is before an added token, unless those strip
    spaces or BPE dropout is on. The other is between an ASCII letter and a space, under the splitting rules of GPT-2,
    SmolLM2, Qwen and Llama 3. Other tokenizers, and calls that add special tokens or truncate, bypass the cache.
    """

    max_entries: int = 2**16
    """The most pieces of text to keep."""
    max_characters: int = 2**24
    """The most characters in all pieces together."""
    piece_characters: int = 1024
    """A long message is split into pieces of about this length."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ArgumentError("`{}` should be a whole number above 0 (got {!r}).", name, value)


@dataclass
class TokenizationStats:
    hits: int = 0  # pieces
    misses: int = 0
    bypassed: int = 0  # texts that were tokenized in full
    entries: int = 0
    characters: int = 0


class TextSplitter:
    """Cuts texts where that is provably safe for one tokenizer. The tokenizer must not be changed afterwards."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = list(tokenizer.get_added_tokens_decoder().values())
        has_dropout = bool(getattr(tokenizer.model, "dropout", None))
        depends_on_context = any(token.lstrip or token.rstrip or token.single_word for token in added)
        usable = not has_dropout and not depends_on_context
        # The library takes the leftmost and longest of the tokens that it matches on raw text, and so does this.
        raw = sorted((token.content for token in added if not token.normalized), key=len, reverse=True)
        at_added = usable and raw and not tokenizer.encode_special_tokens
        self.added = re.compile("|".join(map(re.escape, raw))) if at_added else None
        self.at_words = usable and _splits_at_spaces(tokenizer) and not any(" " in token.content for token in added)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def pieces(self, text: str, size: int) -> Iterator[str]:
        cuts = [match.start() for match in self.added.finditer(text)] if self.added else []
        for start, end in pairwise([0, *cuts, len(text)]):
            while self.at_words and end - start > size:
                word_end = _WORD_END.search(text, start + size, end)
                if word_end is None:
                    break
                yield text[start : word_end.start()]
                start = word_end.start()
            if start < end:
                yield text[start:end]


def _splits_at_spaces(tokenizer: Tokenizer) -> bool:
    def steps(part: Any, key: str) -> list[dict[str, Any]]:
        state = {} if part is None else json.loads(part.__getstate__())
        return state.get(key, [state] if state else [])

    if any(step["type"] != "NFC" for step in steps(tokenizer.normalizer, "normalizers")):
        return False
    match steps(tokenizer.pre_tokenizer, "pretokenizers"):
        case [*digits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return all(step["type"] == "Digits" for step in digits)
        case [
            {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return rule in KNOWN_SPLITS
    return False


_Key = tuple[TextSplitter, str, str | None]  # with a piece and a cache salt


class TokenizationCache:
    def __init__(self, config: TokenizationCacheConfig) -> None:
        self.config = config
        self._counts = TokenizationStats()
        self._lock = threading.Lock()
        self._ids: OrderedDict[_Key, list[int]] = OrderedDict()

    @property
    def stats(self) -> TokenizationStats:
        with self._lock:
            return replace(self._counts, entries=len(self._ids))

    def bypass(self) -> None:
        with self._lock:
            self._counts.bypassed += 1

    def encode(self, splitter: TextSplitter, text: str, salt: str | None = None) -> list[int]:
        """The text's ids, with no special tokens added. Tokenization runs outside the lock."""
        if not (splitter.added or splitter.at_words):
            self.bypass()
            return splitter.ids(text)
        keys = [(splitter, piece, salt) for piece in splitter.pieces(text, self.config.piece_characters)]
        with self._lock:
            found = {key: self._ids[key] for key in keys if key in self._ids}
        missing = set(keys) - found.keys()
        found |= {key: splitter.ids(key[1]) for key in missing}
        with self._lock:
            self._counts.hits += len(keys) - len(missing)
            self._counts.misses += len(missing)
            for key in reversed(keys):  # so that a text too long for the cache keeps its prefix cached
                self._keep(key, found[key])
        return list(chain.from_iterable(found[key] for key in keys))

    def _keep(self, key: _Key, ids: list[int]) -> None:
        _, piece, _ = key
        if key in self._ids:
            self._ids.move_to_end(key)
        elif len(piece) <= self.config.max_characters:
            self._ids[key] = ids
            self._counts.characters += len(piece)
            while len(self._ids) > self.config.max_entries or self._counts.characters > self.config.max_characters:
                (_, evicted, _), _ = self._ids.popitem(last=False)
                self._counts.characters -= len(evicted)
