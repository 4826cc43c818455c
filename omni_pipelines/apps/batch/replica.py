"""One copy of the model, which turns groups of jobs into the bytes of their files."""

import dataclasses
import gc
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from omni_models.runtime.memory import is_out_of_memory
from omni_pipelines.apps.batch.groups import shape_of, varying_arguments
from omni_pipelines.apps.batch.jobs.input_files import map_inputs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.public_names import bare_name

DEPTH = 2  # groups in a replica at once: one renders while the other's files are encoded


class Outcome(NamedTuple):
    job: Job
    files: dict[str, bytes] = {}
    settings: dict[str, Any] | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a replica needs besides its jobs."""

    model: Any  # a name or a loaded pipeline
    load_options: Mapping[str, Any]
    step_cache: Any
    metadata: bool
    weights_digest: str | None = None  # of the weights that the manifest says made the files


class Replica:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.loaded = setup.model
        if isinstance(setup.model, str):
            device = {"device_map": "cuda"} if torch.cuda.is_available() else {}
            options = {**device, **setup.load_options}
            self.loaded = pipeline_class("image").from_pretrained(setup.model, **options)
            if setup.weights_digest not in (None, self.loaded._published.weights.digest):
                raise OSError(f"The weights of {setup.model} changed during the batch, or differ between its machines.")
        self.pipelines: dict[str, Any] = {}
        self.fits: dict[str, int] = {}  # by shape, the largest batch still worth trying
        self.rendering = threading.Lock()
        self.stopped = threading.Event()

    def render_all(self, groups: Iterable[list[Job]]) -> Iterator[list[Outcome]]:
        waiting = iter(groups)
        with ThreadPoolExecutor(DEPTH) as pool:
            try:
                running = {pool.submit(self.render, group) for group in islice(waiting, DEPTH)}
                while running:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    running |= {pool.submit(self.render, group) for group in islice(waiting, len(done))}
                    yield from (future.result() for future in done)
            finally:
                self.stopped.set()

    def render(self, group: list[Job], inputs: Mapping[str, bytes] | None = None) -> list[Outcome]:
        """`inputs` holds the input files by path, for a machine that does not have them."""
        with TemporaryDirectory() as folder:
            copies = {}
            for number, (path, data) in enumerate((inputs or {}).items()):
                copies[path] = Path(folder, f".{number}", bare_name(path))  # The saved settings hold this name.
                copies[path].parent.mkdir()
                copies[path].write_bytes(data)
            with self.rendering:
                results = self._isolating(group, copies)
            return [self._encode(job, result, Path(folder)) for job, result in zip(group, results, strict=True)]

    def _isolating(self, group: list[Job], copies: Mapping[str, Path]) -> list[Any]:
        """An output or an error message for each job. A group that fails is bisected to find the job at fault."""
        shape = shape_of(group[0])
        if self.stopped.is_set():
            return ["Stopped."] * len(group)
        if len(group) <= self.fits.get(shape, len(group)):
            try:
                output = self._call(group, copies)
                return [output.select(index) for index in range(len(group))]
            except Exception as error:
                message = _describe(error)
                too_large = is_out_of_memory(error)
            # Free memory outside the handler, because inside it the traceback still holds the call's tensors.
            if too_large:
                gc.collect()
                torch.cuda.empty_cache()
                self.fits[shape] = (len(group) + 1) // 2
            if len(group) == 1:
                return [message]
        half = (len(group) + 1) // 2
        return self._isolating(group[:half], copies) + self._isolating(group[half:], copies)

    def _call(self, group: list[Job], copies: Mapping[str, Path]) -> Any:
        mode = group[0].pipeline
        if mode not in self.pipelines:
            self.pipelines[mode] = pipeline_class(mode).from_pipe(self.loaded)
            self.pipelines[mode].set_progress_bar_config(disable=True)
        per_job = [map_inputs(job.arguments, lambda _, path: str(copies.get(path, path))) for job in group]
        arguments = dict(per_job[0])
        for name in varying_arguments(group[0]):
            arguments[name] = [job_arguments[name] for job_arguments in per_job]
        cancel = None if self.loaded.transformer.ranks else self.stopped  # Parallel processes cannot stop alone.
        return self.pipelines[mode](**arguments, step_cache=self.setup.step_cache, cancel=cancel)

    def _encode(self, job: Job, result: Any, folder: Path) -> Outcome:
        if isinstance(result, str):
            return Outcome(job, error=result)
        try:
            paths = result.save(folder / job.name, metadata=self.setup.metadata)
        except (ValueError, OSError) as error:
            return Outcome(job, error=_describe(error))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return Outcome(job, files, result.settings[0])


def _describe(error: Exception) -> str:
    if isinstance(error, ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"
