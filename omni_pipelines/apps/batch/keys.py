"""Tells whether a finished file is still what its job asks for."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from omni_pipelines.apps.batch import names
from omni_pipelines.apps.batch.input_files import map_inputs
from omni_pipelines.apps.batch.jobs import Job, first_seed_of
from omni_pipelines.spec.files import input_paths
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.resolve import layered, with_size_in_pixels


class Origin(NamedTuple):
    """What every output of a batch depends on."""

    keyed: Mapping[str, Any]  # the model's name and the batch's options, which are part of each job's key
    weights: Mapping[str, Any]  # adapters by content, and the like. Older entries lack this, so it is not in the key.


class JobKeys:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._inputs: dict[str, tuple[object, str]] = {}  # by path: its version when it was hashed, and the hash

    def of(self, job: Job, arguments: dict[str, Any] | None = None) -> str:
        by_content = map_inputs(arguments or job.arguments, lambda _, path: self._content_of(path))
        return names.digest(json.dumps([self.origin.keyed, job.pipeline, by_content], sort_keys=True))[:32]

    def is_current(self, entry: Mapping[str, Any], job: Job) -> bool:
        if entry.get("weights", self.origin.weights) != self.origin.weights:
            return False
        arguments = job.arguments
        if job.has_default_seed and _is_default_seed(entry.get("seed"), arguments["prompt"]):
            # Equal rows count their seeds up. A file keeps its seed when a row above its own is added or removed.
            arguments = arguments | {"seed": entry["seed"]}
        readings = [arguments] if "weights" in entry else _earlier_readings(job.pipeline, arguments, entry["settings"])
        return any(entry.get("key") == self.of(job, reading) for reading in readings)

    def changed_input(self, job: Job) -> str | None:
        """An input that was written to after the job's key was made, so that the job may have read other content."""
        paths = input_paths(job.arguments).values()
        return next((path for path in paths if _version(path) not in (None, self._inputs[path][0])), None)

    def _content_of(self, path: str) -> str:
        if path not in self._inputs:
            self._inputs[path] = (_version(path), names.file_digest(path))
        return self._inputs[path][1]


def _earlier_readings(mode: str, arguments: dict[str, Any], settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments that the same row may have given in the versions that wrote no `weights`.

    They took an `aspect_ratio` at tier 720, and did not fill in cosmos-framework's defaults. In its transfer jobs,
    which now have `max_frames`, they also took the length and the size from the row. `settings` are the file's own.
    """
    arguments = {name: value for name, value in with_size_in_pixels(mode, arguments).items() if name != "upsample_seed"}
    # Each choice lists the alternatives for some of the arguments, where None means that one was left out.
    choices = [[{}, {name: None}] for name in ("fps", "chunk_size") if arguments.get(name) == settings.get(name)]
    if arguments.pop("max_frames", None):
        choices.append([{}, {"num_frames": settings.get("num_frames")}])
        choices.append([{}, {"height": settings.get("height"), "width": settings.get("width")}])
    for changes in product(*choices):
        reading = layered(arguments, *changes)
        yield {name: value for name, value in reading.items() if value is not None}


def _is_default_seed(seed: Any, prompt: str) -> bool:
    return isinstance(seed, int) and 0 <= seed - first_seed_of(prompt) < limit("jobs")


def _version(path: str) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
