"""A reasoning model thinks between two tags before it answers. Some chat templates write the first tag themselves."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
_OPENING = re.compile(rf"^{OPEN}|{OPEN}\s*\Z", re.MULTILINE)  # A sentence that only mentions the tag opens nothing.


class ReplyParts(NamedTuple):
    thought: str
    answer: str


def ends_in_thought(turn: str) -> bool:
    """Whether a prompt's last turn leaves a thought open."""
    return _OPENING.search(turn.rpartition(CLOSE)[2]) is not None


def with_thought_closed(prompt: str) -> str:
    """As Qwen3's template closes the empty thought when thinking is off."""
    return f"{prompt}\n{CLOSE}\n\n"


def split_reply(text: str, *, starts_in_thought: bool, is_whole: bool = True) -> ReplyParts:
    """Until the text is whole, what may become a tag is held back, so that both parts only ever grow."""
    if not starts_in_thought:
        start = text.lstrip()
        if not is_whole and OPEN.startswith(start):
            return ReplyParts("", "")
        if not start.startswith(OPEN):
            return ReplyParts("", text)
        text = start.removeprefix(OPEN)
    thought, closing, answer = text.partition(CLOSE)
    if not closing and not is_whole:
        before, bracket, after = thought.rpartition("<")
        if bracket and CLOSE.startswith(bracket + after):
            thought = before
    return ReplyParts(thought.strip(), answer.lstrip())
