"""One sample of a batch."""

from dataclasses import dataclass, field
from typing import Any

from omni_pipelines.dialects.columns import header_for_label
from omni_pipelines.media.files import digest_of


@dataclass(frozen=True, slots=True)
class Job:
    """One sample: `pipeline` is called with `arguments`, and the result is saved as `name`."""

    name: str
    pipeline: str
    arguments: dict[str, Any]
    place: str = field(default="", compare=False)
    """The job's file and line, for messages."""
    labels: dict[str, Any] = field(default_factory=dict)
    """The row's columns that are not settings."""
    has_default_seed: bool = field(default=False, compare=False)
    """Whether the seed was derived from the prompt."""

    def as_row(self) -> dict[str, Any]:
        """A row that gives this job again."""
        labels = {header_for_label(name, value): value for name, value in self.labels.items()}
        return {"name": self.name, "pipeline": self.pipeline, **self.arguments, **labels}


def first_seed_of(prompt: str) -> int:
    return int(digest_of(prompt)[:7], 16)
