"""The count of a call's work."""

from dataclasses import dataclass, field
from typing import Any

from omni_pipelines.media.weights import LoadedWeights


@dataclass
class Stats:
    """An output's `.stats`. Here a pass is one sample under one guidance branch at one step."""

    steps: int = 0
    """The denoising steps that were taken."""
    passes_run: int = 0
    """The passes that ran."""
    passes_skipped: int = 0
    """The passes that a step cache or a step plan skipped."""
    text_tokens_computed: int = 0
    """The tokens that went through the text tower."""
    text_tokens_reused: int = 0
    """The tokens that passes read from the cache."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time of each phase."""
    approximate_attention: str | None = None
    """The attention backend, if it is one that changes the result."""
    steps_shared: int = 0
    """The steps whose forward pass was shared with another call."""
    changes: dict[str, Any] = field(default_factory=dict)  # what else shaped the result, as saved files record it
    input_digests: dict[str, str] = field(default_factory=dict)  # of the input files, by path
    weights: LoadedWeights | None = field(default=None, repr=False, compare=False)  # hashed only for a saved file

    def note_unrecorded(self, cause: str) -> None:
        """Notes that something shaped the result which a saved file cannot hold."""
        causes = self.changes.setdefault("not_recorded", [])
        if cause not in causes:
            causes.append(cause)
