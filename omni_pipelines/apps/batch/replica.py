"""One copy of the model, which turns groups of jobs into the bytes of their files, and of the judge."""

import dataclasses
import gc
import shutil
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, wait
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from omni_pipelines import Cosmos3Pipeline, Workload, is_out_of_memory
from omni_pipelines.apps.batch.adapters import JobAdapters
from omni_pipelines.apps.batch.groups import varying_arguments
from omni_pipelines.apps.batch.jobs.input_files import map_inputs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.judge import JudgeSetup, require_judgeable_jobs, scores_of
from omni_pipelines.apps.batch.tasks import Outcome, Task
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.public_names import bare_name
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.modes import parameters_of


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a replica needs besides its jobs."""

    model: str | Cosmos3Pipeline
    load_options: Mapping[str, Any]
    step_cache: Any
    metadata: bool
    weights_digest: str | None = None  # of the weights that the manifest says made the files
    adapter_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)  # likewise, of the jobs' adapters
    judge: JudgeSetup | None = None

    @property
    def device(self) -> str | None:
        """The model's, or None if that is left to each machine."""
        device = self.load_options.get("device_map") if isinstance(self.model, str) else self.model.device
        if device == "auto":
            named = list(self.load_options.get("max_memory") or ())
            device = named[0] if len(named) == 1 else None
        if isinstance(device, int):
            return f"cuda:{device}"
        return None if device is None else str(device)


class Replica:
    """The model is loaded when it is first needed, so scoring a finished batch does without it."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.model: Any = None
        self.adapters: Any = None  # the jobs' own
        self.pipelines: dict[str, Any] = {}
        self.fits: dict[Workload | None, int] = {}  # by a sample's workload, the largest batch still worth trying
        # Two groups at once would share forward passes by chance, and a resumed batch could then round differently.
        self.one_at_a_time = threading.Lock()
        self.judge = None if setup.judge is None else setup.judge.load(self.loaded_model)

    def loaded_model(self) -> Any:
        if self.model is None:
            self.model = _load(self.setup)
            self.adapters = JobAdapters(self.model, self.setup.adapter_digests)
        return self.model

    def run_all(self, waiting: deque[Task]) -> Iterator[list[Outcome]]:
        """Works until `waiting` is empty. The caller may add to it after each list of outcomes.

        A group is encoded while the next renders. A task that fails is halved, down to the job at fault.
        """
        if self.judge is not None:
            require_judgeable_jobs(self.judge, [job for task in waiting for job in task.jobs])
        finished: list[tuple[Job, Any]] = []  # each with its output, or the reason why it has none
        while waiting or finished:
            if not waiting:
                yield [self._encode(*pair) for pair in finished]
                finished = []
            elif waiting[0].samples:
                yield self._score(waiting.popleft())
            else:
                finished = yield from self._render(waiting, finished)

    def run(self, task: Task, files: Mapping[str, bytes]) -> list[Outcome]:
        """For a machine that does not have the files that the task reads. `files` holds them, by path."""
        with TemporaryDirectory() as folder:
            copies = {}
            for number, (path, data) in enumerate(files.items()):
                copies[path] = Path(folder, str(number), bare_name(path))  # The saved settings hold this name.
                copies[path].parent.mkdir()
                copies[path].write_bytes(data)
            samples = {name: str(copies.get(path, path)) for name, path in task.samples.items()}
            local = Task([_with_copies(job, copies) for job in task.jobs], samples)
            outcomes = chain.from_iterable(self.run_all(deque([local])))  # in the jobs' order
            pairs = zip(task.jobs, outcomes, strict=True)
            return [outcome._replace(job=job, scored=task.samples.get(job.name)) for job, outcome in pairs]

    def close(self) -> None:
        if self.adapters is not None:
            self.adapters.close()

    def _render(
        self, waiting: deque[Task], earlier: list[tuple[Job, Any]]
    ) -> Generator[list[Outcome], None, list[tuple[Job, Any]]]:
        """Renders the first task, and meanwhile yields the outcomes of the one before. Returns what it finished."""
        task = waiting.popleft()
        with self.one_at_a_time:
            future, workload = self._submit(task.jobs)
            try:
                yield [self._encode(*pair) for pair in earlier]
                error = future.exception()
            finally:  # If the caller leaves early, as by Ctrl-C, the call stops.
                future.cancel()
                wait([future])

        if error is None:
            return [(job, future.result().select(index)) for index, job in enumerate(task.jobs)]
        if not isinstance(error, Exception):
            raise error
        first, second = task.halves()
        if is_out_of_memory(error):
            self.fits[workload] = len(first.jobs)
            _release_memory(error)
        if not second.jobs:
            return [(task.jobs[0], _describe(error))]
        waiting.extendleft([second, first])
        return []

    def _score(self, task: Task) -> list[Outcome]:
        """The judge never runs beside a render, so their activations do not have to fit in memory together."""
        assert self.judge is not None
        try:
            with self.one_at_a_time:
                scores = scores_of(self.judge, task)
        except Exception as error:
            reason = f"The judge failed: {_describe(error)}"
            if is_out_of_memory(error):
                _release_memory(error)
        else:
            pairs = zip(task.jobs, scores, strict=True)
            return [Outcome(job, scored=task.samples[job.name], score=score) for job, score in pairs]
        if len(task.jobs) == 1:
            return [task.failure(reason)]
        return [outcome for half in task.halves() for outcome in self._score(half)]

    def _submit(self, group: list[Job]) -> tuple[Future[Any], Workload | None]:
        """The group's call, and the workload of one of its samples if it could be planned."""
        self.loaded_model()  # An error here is no job's fault, and ends the run.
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
            self.pipelines[mode] = pipeline_class(mode).from_pipe(self.model)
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


def _load(setup: Setup) -> Cosmos3Pipeline:
    if not isinstance(setup.model, str):
        return setup.model
    device = {"device_map": "cuda"} if torch.cuda.is_available() else {}
    pipeline = Cosmos3Pipeline.from_pretrained(setup.model, **{**device, **setup.load_options})
    if setup.weights_digest not in (None, pipeline.weights_digest):
        raise OSError(f"The weights of {setup.model} changed during the batch, or differ between its machines.")
    return pipeline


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
