"""A reasoning model thinks between two tags before it answers. Some chat templates write the first tag themselves."""

import re

OPEN, CLOSE = "<think>", "</think>"
_OPENING = re.compile(rf"^{OPEN}|{OPEN}\s*\Z", re.MULTILINE)  # A sentence that only mentions the tag opens nothing.


def ends_in_thought(turn: str) -> bool:
    """Whether a prompt's last turn leaves a thought open."""
    return _OPENING.search(turn.rpartition(CLOSE)[2]) is not None


def with_thought_closed(prompt: str) -> str:
    """As Qwen3's template closes the empty thought when thinking is off."""
    return f"{prompt}\n{CLOSE}\n\n"
