"""Tells whether a finished file is still what its job asks for."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines import adapter_digest
from omni_pipelines.apps.batch.jobs.input_files import map_adapters, map_inputs
from omni_pipelines.apps.batch.jobs.job import Job, first_seed_of
from omni_pipelines.apps.batch.store.attempts import first_seed
from omni_pipelines.apps.batch.store.migrate import Version1
from omni_pipelines.media.files import file_digest, file_version, json_digest
from omni_pipelines.media.weights import weights_digest
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.modes import input_paths

_NOT_ALWAYS_KNOWN = {"checksum", "config"}  # of the facts in `weights`


class Origin(NamedTuple):
    """What every output of a batch depends on."""

    keyed: Mapping[str, Any]  # the batch's options, which are part of each job's key
    weights: Mapping[str, Any]  # the model and the adapters by content, and their dtype
    names: Mapping[str, Any]  # of the model, its revision and the adapters, for people to read
    version_1: Version1

    @property
    def fields(self) -> dict[str, Any]:
        """What an entry says of it."""
        return {**self.names, **self.keyed, "weights": self.weights}

    def has_weights_of(self, entry: Mapping[str, Any]) -> bool:
        own, recorded = self.weights, entry.get("weights", {})
        unknown = _NOT_ALWAYS_KNOWN - (own.keys() & recorded.keys())
        return all(own.get(fact) == recorded.get(fact) for fact in {*own, *recorded} - unknown)

    def is_another_model_than(self, entry: Mapping[str, Any]) -> bool:
        """Another revision of the same name does not count, since it is asked for on purpose."""
        if "version_1" in entry:
            return not self.version_1.has_model_of(entry)
        if entry.get("weights", {}).get("digest") == self.weights.get("digest"):
            return False
        return entry.get("model") != self.names.get("model") or entry.get("revision") == self.names.get("revision")


class JobKeys:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._inputs: dict[str, tuple[object, str]] = {}  # by path: its version when it was hashed, and the hash
        self.adapters: dict[str, str] = {}  # the digest of each adapter that a job names
        self._upsampler = cache(_upsampler_by_content)

    def of(self, job: Job, entry: Mapping[str, Any] | None = None) -> str:
        """With the entry of a finished file, the key that this has if it is current."""
        by_content = self._by_content(job, entry or {})
        if isinstance(by_content.get("upsample"), str):
            by_content["upsample"] = self._upsampler(by_content["upsample"])
        return json_digest([self.origin.keyed, job.pipeline, by_content])

    def is_current(self, entry: Mapping[str, Any], job: Job) -> bool:
        if "version_1" in entry:
            return self.origin.version_1.is_current(entry, job.pipeline, self._by_content(job, entry))
        return self.origin.has_weights_of(entry) and entry.get("key") == self.of(job, entry)

    def input_digests(self, job: Job) -> dict[str, str]:
        """By argument or control. They tell inputs of the same name apart, without naming their folders."""
        return {name: self._content_of(path)[:16] for name, path in input_paths(job.arguments).items()}

    def changed_input(self, job: Job) -> str | None:
        """An input that was written to after the job's key was made, so that the job may have read other content."""
        paths = input_paths(job.arguments).values()
        return next((path for path in paths if file_version(path) not in (None, self._inputs[path][0])), None)

    def _by_content(self, job: Job, entry: Mapping[str, Any]) -> dict[str, Any]:
        arguments = map_adapters(_with_kept_seed(entry, job), self._adapter_digest)
        return map_inputs(arguments, lambda _, path: self._content_of(path))

    def _adapter_digest(self, source: str) -> str:
        if source not in self.adapters:
            self.adapters[source] = adapter_digest(source)
        return self.adapters[source]

    def _content_of(self, path: str) -> str:
        if path not in self._inputs:
            self._inputs[path] = (file_version(path), file_digest(path))
        return self._inputs[path][1]


def _with_kept_seed(entry: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Equal rows count their seeds up. A file keeps its seed when a row above its own is added or removed."""
    if not (job.has_default_seed and isinstance(entry.get("seed"), int)):
        return job.arguments
    seed = first_seed(entry)
    is_default = 0 <= seed - first_seed_of(job.arguments["prompt"]) < limit("jobs")
    return job.arguments | {"seed": seed} if is_default else job.arguments


def _upsampler_by_content(name: str) -> str:
    """A folder counts by its weights. A Hub id counts as it is, since only the replicas download it."""
    folder = Path(name).expanduser()
    return weights_digest(folder, parts=["."]) if folder.is_dir() else name
