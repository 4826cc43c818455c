"""One copy of the model, which turns groups of jobs into the bytes of their files."""

import dataclasses
import gc
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from omni_pipelines import Cosmos3Pipeline, is_out_of_memory
from omni_pipelines.apps.batch.groups import shape_of, varying_arguments
from omni_pipelines.apps.batch.jobs.input_files import map_inputs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.public_names import bare_name

_NO_COPIES: Mapping[str, Path] = MappingProxyType({})


class Outcome(NamedTuple):
    job: Job
    files: dict[str, bytes] = {}
    settings: dict[str, Any] | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a replica needs besides its jobs."""

    model: str | Cosmos3Pipeline
    load_options: Mapping[str, Any]
    step_cache: Any
    metadata: bool
    weights_digest: str | None = None  # of the weights that the manifest says made the files


class Replica:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.loaded: Any = setup.model
        if isinstance(setup.model, str):
            device = {"device_map": "cuda"} if torch.cuda.is_available() else {}
            options = {**device, **setup.load_options}
            self.loaded = pipeline_class("image").from_pretrained(setup.model, **options)
            if setup.weights_digest not in (None, self.loaded.weights_digest):
                raise OSError(f"The weights of {setup.model} changed during the batch, or differ between its machines.")
        self.pipelines: dict[str, Any] = {}
        self.fits: dict[str, int] = {}  # by shape, the largest batch still worth trying
        # Two groups at once would share forward passes by chance, and a resumed batch could then round differently.
        self.one_at_a_time = threading.Lock()

    def render_all(
        self, groups: Iterable[list[Job]], copies: Mapping[str, Path] = _NO_COPIES
    ) -> Iterator[list[Outcome]]:
        """A group is encoded while the next renders. A group that fails is halved, down to the job at fault."""
        waiting = deque(groups)
        finished: list[tuple[Job, Any]] = []  # each with its output, or the reason why it has none
        while waiting:
            group = waiting.popleft()
            if len(group) > self.fits.get(shape_of(group[0]), len(group)):
                waiting.extendleft(reversed(_halves(group)))
                continue
            with self._rendering(group, copies) as future:
                yield [self._encode(*pair) for pair in finished]
                error = future.exception()

            if error is None:
                finished = [(job, future.result().select(index)) for index, job in enumerate(group)]
                continue
            self._recover(group, error)
            if len(group) == 1:
                finished = [(group[0], _describe(error))]
            else:
                finished = []
                waiting.extendleft(reversed(_halves(group)))
        yield [self._encode(*pair) for pair in finished]

    def render(self, group: list[Job], inputs: Mapping[str, bytes]) -> list[Outcome]:
        """For a machine that does not have the input files. `inputs` holds them, by path."""
        with TemporaryDirectory() as folder:
            copies = {}
            for number, (path, data) in enumerate(inputs.items()):
                copies[path] = Path(folder, str(number), bare_name(path))  # The saved settings hold this name.
                copies[path].parent.mkdir()
                copies[path].write_bytes(data)
            return [outcome for outcomes in self.render_all([group], copies) for outcome in outcomes]

    @contextmanager
    def _rendering(self, group: list[Job], copies: Mapping[str, Path]) -> Iterator[Future[Any]]:
        """If the block is left early, as by Ctrl-C, the call is cancelled."""
        with self.one_at_a_time:
            future = self._submit(group, copies)
            try:
                yield future
            finally:
                future.cancel()
                wait([future])

    def _submit(self, group: list[Job], copies: Mapping[str, Path]) -> Future[Any]:
        per_job = [map_inputs(job.arguments, lambda _, path: str(copies.get(path, path))) for job in group]
        arguments = per_job[0] | {"step_cache": self.setup.step_cache}
        for name in varying_arguments(group[0]):
            arguments[name] = [job_arguments[name] for job_arguments in per_job]

        ended: Future[Any] = Future()
        try:
            pipeline = self._pipeline_for(group[0].pipeline)
            if pipeline.transformer.ranks is None:
                return pipeline.submit(**arguments)
            ended.set_result(pipeline(**arguments))  # With `parallel`, nothing runs in the background.
        except Exception as error:
            ended.set_exception(error)
        return ended

    def _pipeline_for(self, mode: str) -> Any:
        if mode not in self.pipelines:
            self.pipelines[mode] = pipeline_class(mode).from_pipe(self.loaded)
            self.pipelines[mode].set_progress_bar_config(disable=True)
        return self.pipelines[mode]

    def _recover(self, group: list[Job], error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        if is_out_of_memory(error):
            self.fits[shape_of(group[0])] = len(_halves(group)[0])
            error.__traceback__ = error.__context__ = error.__cause__ = None  # They hold the call's tensors.
            gc.collect()
            torch.cuda.empty_cache()

    def _encode(self, job: Job, result: Any) -> Outcome:
        if isinstance(result, str):
            return Outcome(job, error=result)
        with TemporaryDirectory() as folder:
            try:
                paths = result.save(Path(folder, job.name), metadata=self.setup.metadata)
            except (ValueError, OSError) as error:
                return Outcome(job, error=_describe(error))
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return Outcome(job, files, result.settings[0])


def _halves(group: list[Job]) -> list[list[Job]]:
    middle = (len(group) + 1) // 2
    return [group[:middle], group[middle:]]


def _describe(error: BaseException) -> str:
    if isinstance(error, ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"
