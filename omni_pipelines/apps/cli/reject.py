"""`omni reject`: takes samples out of a batch by hand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import omni_pipelines


@dataclass
class Reject:
    """Reject samples of a batch by hand.

    They move to the batch's rejected/ folder, and its next run replaces them with new seeds. The batch's index.html
    writes this command for the samples that you tick.
    """

    GROUPS = {"Samples": "files"}
    EXAMPLES = ("omni reject renders/cube-1.png renders/cube-3.png",)

    files: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="FILES ...")]
    """The images or videos to reject, which `omni batch` wrote."""

    def run(self) -> int:
        if not self.files:
            raise ValueError("Name the samples, as in: omni reject renders/cube-1.png")
        for path in omni_pipelines.reject_samples(self.files):
            print(f"Rejected: {path}")
        print("Run the batch again to replace what you rejected.")
        return 0
