"""Runs a batch: plans what is missing, renders it here or on a cluster, and records each result as it comes."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from omni_pipelines import identify_model, step_cache_settings
from omni_pipelines.apps.batch import cluster
from omni_pipelines.apps.batch.groups import group_jobs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.jobs.load import Source, load_jobs
from omni_pipelines.apps.batch.judge import JudgeSetup
from omni_pipelines.apps.batch.options import check_options
from omni_pipelines.apps.batch.replica import Replica, Setup
from omni_pipelines.apps.batch.report import BatchReport, JobResult, read_report
from omni_pipelines.apps.batch.shards import Shard
from omni_pipelines.apps.batch.store.attempts import Criteria
from omni_pipelines.apps.batch.store.folder import Folder
from omni_pipelines.apps.batch.store.keys import Origin
from omni_pipelines.apps.batch.store.log import Entry, recorded_dtypes
from omni_pipelines.apps.batch.store.manifest import Manifest
from omni_pipelines.apps.batch.store.migrate import Version1
from omni_pipelines.apps.batch.tasks import Outcome, Task
from omni_pipelines.apps.pipelines import TAKES_NO_STEP_CACHE, is_world_model
from omni_pipelines.judging.identity import identify_judge
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.judges import JudgeFunction


def render_batch(
    jobs: "Source | Iterable[Source]",
    folder: PathLike,
    model: Any = "mini",
    *,
    batch_size: int | None = None,
    step_cache: Any = None,
    metadata: bool = True,
    overwrite: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: bool | Callable[[JobResult], object] = True,
    shard: str | tuple[int, int] | None = None,
    prune: bool = False,
    allow_urls: bool = False,
    judge: JudgeFunction | PathLike | None = None,
    ask: str | Sequence[str] | None = None,
    judge_device: str | None = None,
    min_score: float | None = None,
    attempts: int = 1,
    **load_options: Any,
) -> BatchReport:
    """Render the jobs that `folder` does not hold yet. A job that fails is reported, and the rest go on.

    Jobs that differ only in prompt, negative prompt, seed and input images or audio share a call. A call that runs out
    of memory is halved, and later calls of that size start that small. A job whose input is written to during the run
    fails, and a second run on a busy folder is refused.

    A judge sees each file as it was written, after any compression, with the job's own prompt. It runs between
    renders, and the model is loaded only if a job needs a render or the judge is its reasoner. If a judge raises or
    returns NaN, the job fails, and the next run scores its file without rendering it. A run without a judge leaves
    earlier scores and verdicts as they are.

    Attempt N has the job's seed plus (N - 1) × 2,654,435,769, and moves to `rejected/attempt-N/` if it is rejected.
    So shards, Ray and a resumed run keep the same samples, unless float rounding takes a score across the threshold.
    A changed job starts again from its own seed. You may delete `rejected/`, since the manifest keeps the verdicts.

    Args:
        jobs: What `load_jobs` returns or takes.
        folder: Where the files, `manifest.jsonl`, `metadata.jsonl` and `index.html` go.
        model: A Hub id, a folder, "mini", or a loaded pipeline. By name it goes to a GPU if there is one.
        batch_size: The most jobs in one call. If left out, 16 images or one video.
        step_cache: What `enable_cache` takes.
        metadata: Keep the prompt and settings inside each file.
        overwrite: Render every job again, and replace files of the same names whoever wrote them.
        workers: Replicas of the model on a local Ray cluster, or on the one at `ray_address`. Each takes a GPU, or a
            share of the cores. A local cluster listens on loopback and sends no usage reports. A job that kills its
            worker three times fails.
        ray_address: A Ray cluster to join. Without `workers`, each GPU gets a replica, or else each machine.
        progress: Show a progress bar; or a function to call in its place, on this thread, after each job.
        shard: Render only this part of the jobs, such as "2/8". Shards count from 1, and may share the folder.
        prune: Once every job is done, remove the files that a batch wrote for jobs that are no longer among `jobs`.
            It waits for other shards too. Files that you edited or added stay, as do those whose rows you corrected.
        allow_urls: As for `load_jobs`.
        judge: Scores every sample: a `Judge`, a function, or a name as for `omni batch --judge`.
        ask: For an LLM judge that is given by name, its question or questions.
        judge_device: Where a judge that is given by name runs. The model's device if left out.
        min_score: A sample that scores less moves to `rejected/`, and is left out of `metadata.jsonl`. If a job
            has no sample that passes a new threshold, its best rejected one that does comes back.
        attempts: The most samples to render for a job, each with a new seed, until one reaches `min_score`.
        load_options: For `from_pretrained`. Without a dtype, a batch that is resumed keeps its own.
    """
    judge = os.fspath(judge) if isinstance(judge, os.PathLike) else judge
    judging = {"judge": judge, "ask": ask, "judge_device": judge_device}
    check_options(batch_size=batch_size, workers=workers, min_score=min_score, attempts=attempts, **judging)
    part = None if shard is None else Shard.parse(shard)
    is_named = isinstance(model, str | os.PathLike)
    if not is_named and (workers is not None or ray_address is not None or load_options):
        raise ArgumentError("With Ray or with options for loading, `model` should be a name, not a loaded pipeline.")
    cache = step_cache_settings(step_cache, None if is_named else model)  # as data, since a worker may lack its file
    # A `Job` is checked again too: it may have been made by hand, or two lists may have been joined.
    is_world = is_world_model(model, load_options.get("revision")) if is_named else model.checkpoint.supports("world")
    if is_world and step_cache:
        raise ArgumentError(TAKES_NO_STEP_CACHE)
    checked = load_jobs(jobs, allow_urls=allow_urls, pipeline="world" if is_world else None)
    target = Path(folder).expanduser()

    setup = Setup(os.fspath(model) if is_named else model, load_options, step_cache and cache, metadata)
    resumed_dtypes = None if overwrite else recorded_dtypes(target, (job.name for job in checked))
    with ExitStack() as stack:
        if ray_address is not None:
            stack.enter_context(cluster.connected(ray_address))
        setup, origin = _identified(setup, {"cache": cache, "metadata": metadata}, ray_address, resumed_dtypes)
        criteria = None
        if judge is not None:
            criteria = Criteria(_judge_digest(judge, ask, ray_address), min_score, attempts)
            setup = replace(setup, judge=JudgeSetup(judge, ask, judge_device or setup.device, criteria.judge))
        store = Folder(target, part)
        stack.enter_context(store.locked())
        manifest = Manifest(store, origin, checked, criteria, overwrite=overwrite)
        unfinished = manifest.plan()
        setup = replace(setup, adapter_digests=manifest.adapter_digests)
        # Finished jobs are grouped too, so that a resumed run forms the same batches.
        queue = _Queue(manifest, group_jobs(manifest.own_jobs, batch_size))
        outcomes = _outcomes(setup, queue.waiting, workers, ray_address)
        with closing(outcomes), manifest.records.published():
            failed = _report_all(manifest, queue.record_all(outcomes), progress, remaining=len(unfinished))
            pruned = manifest.prune() if prune else []
        report = read_report(target, manifest.own_jobs, queue.rendered, failed)
    return replace(report, pruned=pruned or [], pruning_waits=pruned is None)


class _Queue:
    """Each group has one task at a time. The next goes to the front, so a group is settled soon after it starts."""

    def __init__(self, manifest: Manifest, groups: list[list[Job]]) -> None:
        self.manifest = manifest
        self.waiting: deque[Task] = deque()
        self.rendered: set[str] = set()  # the jobs that have a sample from this run
        self._awaited: dict[str, list[Job]] = {}  # the group of each job that is in a task
        for group in reversed(groups):
            self._add_next_task(group)

    def record_all(self, outcomes: Iterable[list[Outcome]]) -> Iterator[tuple[Job, Entry]]:
        """Yields the jobs that end. A task is recorded first, so an error in `progress` loses no work."""
        for of_task in filter(None, outcomes):
            entries = [(outcome.job, self.manifest.record(outcome)) for outcome in of_task]
            self.rendered.update(outcome.job.name for outcome in of_task if outcome.files)
            for outcome in of_task:
                group = self._awaited.pop(outcome.job.name)
            if not any(job.name in self._awaited for job in group):  # A task that was halved ends in parts.
                self._add_next_task(group)
            self.manifest.records.publish_if_due()
            yield from ((job, entry) for job, entry in entries if entry is not None)

    def _add_next_task(self, group: list[Job]) -> None:
        if task := self.manifest.next_task(group):
            self.waiting.appendleft(task)
            self._awaited |= dict.fromkeys((job.name for job in task.jobs), group)


def _identified(
    setup: Setup, options: dict[str, Any], ray_address: str | None, resumed_dtypes: dict[str, str] | None
) -> tuple[Setup, Origin]:
    """Identifies the model, and binds the setup to its weights. Unless a dtype is asked for, a batch keeps its own."""
    identify = partial(identify_model, setup.model, **setup.load_options)
    identity = identify() if ray_address is None else cluster.on_cluster(identify)
    keyed = options | identity.approximations
    weights = identity.weights
    if isinstance(setup.model, str):
        version_1 = Version1.of_named(setup.model, keyed, setup.load_options)
    else:
        version_1 = Version1.of_loaded(setup.model.name_or_path or "", keyed, identity.names | weights | keyed)

    if identity.has_default_dtype and resumed_dtypes and resumed_dtypes != weights["dtype"]:
        weights = weights | {"dtype": resumed_dtypes}
        torch_dtype = {"default": resumed_dtypes["transformer"], "vae": resumed_dtypes["vae"]}
        setup = replace(setup, load_options={**setup.load_options, "torch_dtype": torch_dtype})
    return replace(setup, weights_digest=weights["digest"]), Origin(keyed, weights, identity.names, version_1)


def _judge_digest(judge: str | JudgeFunction, ask: str | Sequence[str] | None, ray_address: str | None) -> str:
    """A cluster has the judge that a name stands for, whereas this machine may not."""
    identify = partial(identify_judge, judge, ask=ask)
    is_remote = ray_address is not None and isinstance(judge, str)
    identity = cluster.on_cluster(identify) if is_remote else identify()
    return str(identity["digest"])


def _outcomes(
    setup: Setup, waiting: deque[Task], workers: int | None, ray_address: str | None
) -> Generator[list[Outcome], None, None]:
    if not waiting:
        return  # without loading the model
    if workers is None and ray_address is None:
        with closing(Replica(setup)) as replica:
            yield from replica.run_all(waiting)
    else:
        yield from cluster.run_on_ray(setup, waiting, workers)


def _report_all(
    manifest: Manifest, ended: Iterable[tuple[Job, Entry]], progress: Any, remaining: int
) -> dict[str, str]:
    """Returns the failures."""
    failed, rejected = {}, 0
    total = len(manifest.own_jobs)
    earlier = total - remaining
    is_hidden = callable(progress) or not progress
    with tqdm(total=total, initial=earlier, unit="job", smoothing=0.05, disable=is_hidden) as bar:
        for done, (job, entry) in enumerate(ended, earlier + 1):
            result = JobResult(job, [], entry.get("error"), done, total)
            if result.error is not None:
                failed[job.name] = f"{job.place}: {result.error}"
            elif entry["status"] == "rejected":
                rejected += 1
                result = replace(result, is_rejected=True)
            else:
                files = [manifest.folder.path / name for name in entry["bytes"]]
                result = replace(result, files=files, score=entry.get("score"))
            if failed or rejected:
                bar.set_postfix(failed=len(failed), rejected=rejected, refresh=False)
            bar.update()
            if callable(progress):
                progress(result)
    return failed
