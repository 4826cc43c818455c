"""`omni reject`: takes samples out of a batch by hand."""

from dataclasses import dataclass
from pathlib import Path

import tyro

import omni_pipelines


@dataclass
class Reject:
    """Move a batch's samples to its rejected/ folder. The batch's next run replaces them, with new seeds."""

    files: tyro.conf.Positional[tuple[Path, ...]]
    """Images or videos that `omni batch` wrote. Its contact sheet writes this command for the ones that you tick."""

    def run(self) -> int:
        if not self.files:
            raise ValueError("Name the samples, as in: omni reject renders/cube-1.png")
        for path in omni_pipelines.reject_samples(self.files):
            print(f"Rejected: {path}")
        print("Run the batch again to replace them.")
        return 0
