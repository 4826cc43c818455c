"""What a finished render is turned into, for the page and for the API: files, a summary, or a readable error."""

import logging
from pathlib import Path

from av import FFmpegError

from omni_pipelines import is_out_of_memory
from omni_pipelines.apps.demo.backend import Output
from omni_pipelines.apps.demo.form import LABELS
from omni_pipelines.spec.errors import ArgumentError

_LOG = logging.getLogger(__name__)


def save_samples(mode: str, output: Output, folder: Path) -> list[Path]:
    """A file for each sample, with its settings inside and its own seed in its name."""
    assert output.seeds is not None
    suffix = ".mp4" if mode == "video" else ".png"
    return [output.select(index).save(folder / f"seed-{seed}{suffix}")[0] for index, seed in enumerate(output.seeds)]


def summary(output: Output) -> str:
    assert output.stats is not None and output.seeds is not None
    stats = output.stats
    phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in stats.seconds.items())
    skipped = f"{stats.passes_skipped} of {stats.passes_run + stats.passes_skipped} forward passes skipped"
    seeds = ", ".join(map(str, output.seeds))
    return f"Seed {seeds}\n{sum(stats.seconds.values()):.2f} s ({phases}); {skipped}"


def readable(error: Exception) -> str:
    """The error in the page's words, and without any path of the server."""
    if isinstance(error, OSError | FFmpegError):
        _LOG.error("A file could not be read or written", exc_info=error)
        return "The server could not read or write a file. Try again, or tell whoever runs it: its log has the cause."
    if isinstance(error, ValueError | FloatingPointError):
        message = str(error)
        if isinstance(error, ArgumentError):  # Its details are for whoever runs the server.
            message = error.render(LABELS, show_path=lambda _: "that file", details=False)
        return message[:1].upper() + message[1:]
    if is_out_of_memory(error):
        return "That does not fit in memory. Try a smaller size, or fewer frames."
    _LOG.error("A render failed", exc_info=error)
    return "The render failed. The server's log has the cause."
