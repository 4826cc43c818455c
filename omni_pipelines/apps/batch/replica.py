"""One copy of the model, which turns groups of jobs into the bytes of their files."""

import dataclasses
import gc
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from omni_pipelines import Cosmos3Pipeline, Workload, is_out_of_memory
from omni_pipelines.apps.batch.adapters import JobAdapters
from omni_pipelines.apps.batch.groups import varying_arguments
from omni_pipelines.apps.batch.jobs.input_files import map_inputs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.public_names import bare_name
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.modes import parameters_of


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
    adapter_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)  # likewise, of the jobs' adapters


class Replica:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.loaded: Any = setup.model
        if isinstance(setup.model, str):
            device = {"device_map": "cuda"} if torch.cuda.is_available() else {}
            options = {**device, **setup.load_options}
            self.loaded = Cosmos3Pipeline.from_pretrained(setup.model, **options)
            if setup.weights_digest not in (None, self.loaded.weights_digest):
                raise OSError(f"The weights of {setup.model} changed during the batch, or differ between its machines.")
        self.adapters = JobAdapters(self.loaded, setup.adapter_digests)
        self.pipelines: dict[str, Any] = {}
        self.fits: dict[Workload | None, int] = {}  # by a sample's workload, the largest batch still worth trying
        # Two groups at once would share forward passes by chance, and a resumed batch could then round differently.
        self.one_at_a_time = threading.Lock()

    def render_all(self, groups: Iterable[list[Job]]) -> Iterator[list[Outcome]]:
        """A group is encoded while the next renders. A group that fails is halved, down to the job at fault."""
        waiting = deque(groups)
        finished: list[tuple[Job, Any]] = []  # each with its output, or the reason why it has none
        while waiting:
            group = waiting.popleft()
            with self.one_at_a_time:
                future, workload = self._submit(group)
                try:
                    yield [self._encode(*pair) for pair in finished]
                    error = future.exception()
                finally:  # If the caller leaves early, as by Ctrl-C, the call stops.
                    future.cancel()
                    wait([future])

            middle = (len(group) + 1) // 2
            if error is None:
                finished = [(job, future.result().select(index)) for index, job in enumerate(group)]
            elif not isinstance(error, Exception):
                raise error
            elif len(group) == 1:
                finished = [(group[0], _describe(error))]
            else:
                finished = []
                waiting.extendleft([group[middle:], group[:middle]])
            if error is not None and is_out_of_memory(error):
                self.fits[workload] = middle
                _release_memory(error)
        yield [self._encode(*pair) for pair in finished]

    def render(self, group: list[Job], inputs: Mapping[str, bytes]) -> list[Outcome]:
        """For a machine that does not have the input files. `inputs` holds them, by path."""
        with TemporaryDirectory() as folder:
            copies = {}
            for number, (path, data) in enumerate(inputs.items()):
                copies[path] = Path(folder, str(number), bare_name(path))  # The saved settings hold this name.
                copies[path].parent.mkdir()
                copies[path].write_bytes(data)
            local = [_with_copies(job, copies) for job in group]
            outcomes = chain.from_iterable(self.render_all([local]))  # in the group's order
            return [outcome._replace(job=job) for job, outcome in zip(group, outcomes, strict=True)]

    def _submit(self, group: list[Job]) -> tuple[Future[Any], Workload | None]:
        """The group's call, and the workload of one of its samples if it could be planned."""
        arguments = dict(group[0].arguments)
        if "step_cache" in parameters_of(group[0].pipeline):
            arguments["step_cache"] = self.setup.step_cache
        for name in varying_arguments(group[0]):
            arguments[name] = [job.arguments[name] for job in group]

        ended: Future[Any] = Future()
        workload = None
        try:
            pipeline = self._pipeline_for(group[0].pipeline)
            arguments["lora"] = self.adapters.switch_to(arguments.get("lora"))
            plan = pipeline.plan(**arguments)
            workload = plan.workload._replace(samples=1)
            if len(group) > self.fits.get(workload, len(group)):
                raise ValueError("So many samples of this size have run out of memory before.")
            if pipeline.transformer.ranks is None:
                return pipeline.submit(plan), workload
            ended.set_result(pipeline(**arguments))  # With `parallel`, nothing runs in the background.
        except Exception as error:
            ended.set_exception(error)
        return ended, workload

    def _pipeline_for(self, mode: str) -> Any:
        if mode not in self.pipelines:
            self.pipelines[mode] = pipeline_class(mode).from_pipe(self.loaded)
            self.pipelines[mode].set_progress_bar_config(disable=True)
        return self.pipelines[mode]

    def _encode(self, job: Job, result: Any) -> Outcome:
        if isinstance(result, str):
            return Outcome(job, error=result)
        with TemporaryDirectory() as folder:
            try:
                paths = result.save(Path(folder, job.name), metadata=self.setup.metadata)
                if "actions" in job.arguments:  # They are the video's labels, as predicted ones are.
                    paths.append(shutil.copyfile(job.arguments["actions"], paths[0].with_suffix(ACTIONS_SUFFIX)))
            except (ValueError, OSError) as error:
                return Outcome(job, error=_describe(error))
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return Outcome(job, files, result.settings[0])


def _with_copies(job: Job, copies: Mapping[str, Path]) -> Job:
    return dataclasses.replace(job, arguments=map_inputs(job.arguments, lambda _, path: str(copies.get(path, path))))


def _release_memory(error: BaseException) -> None:
    error.__traceback__ = error.__context__ = error.__cause__ = None  # They hold the call's tensors.
    gc.collect()
    torch.cuda.empty_cache()


def _describe(error: BaseException) -> str:
    if isinstance(error, ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"
