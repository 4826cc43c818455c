"""Runs a batch: plans what is missing, renders it here or on a cluster, and records each result as it comes."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from omni_pipelines import identify_model, step_cache_settings
from omni_pipelines.apps.batch import cluster
from omni_pipelines.apps.batch.groups import group_jobs
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.jobs.load import Source, load_jobs
from omni_pipelines.apps.batch.replica import Outcome, Replica, Setup
from omni_pipelines.apps.batch.shards import Shard
from omni_pipelines.apps.batch.store.folder import Folder
from omni_pipelines.apps.batch.store.keys import Origin
from omni_pipelines.apps.batch.store.log import recorded_dtypes
from omni_pipelines.apps.batch.store.manifest import Manifest
from omni_pipelines.apps.batch.store.migrate import Version1
from omni_pipelines.apps.batch.store.sheet import SHEET
from omni_pipelines.apps.pipelines import TAKES_NO_STEP_CACHE, is_world_model
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike


@dataclass(frozen=True)
class JobResult:
    """What `progress` is called with."""

    job: Job
    files: list[Path]  # none if it failed
    error: str | None
    done: int  # the jobs that have ended so far, those of earlier runs included
    total: int


@dataclass(frozen=True)
class BatchReport:
    folder: Path
    rendered: list[Path]
    skipped: list[Path]  # done by an earlier run
    failed: dict[str, str]  # the reason, by file name
    pruned: list[Path] = field(default_factory=list)
    pruning_waits: bool = False  # It was asked for, but a job has failed or another shard is not done.

    def __repr__(self) -> str:
        counts = f"{len(self.rendered)} rendered, {len(self.skipped)} already done, {len(self.failed)} failed"
        if self.pruned:
            counts += f", {len(self.pruned)} removed"
        if self.pruning_waits:
            counts += ". Nothing is removed until every job is done"
        return f"{counts}. See {self.folder / SHEET}"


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
    **load_options: Any,
) -> BatchReport:
    """Render the jobs that `folder` does not hold yet. A job that fails is reported, and the rest go on.

    Args:
        jobs: What `load_jobs` returns or takes.
        model: A Hub id, a folder, "mini", or a loaded pipeline. By name it goes to a GPU if there is one.
        batch_size: The most jobs in one call. If left out, 16 images or one video.
        step_cache: What `enable_cache` takes.
        metadata: Keep the prompt and settings inside each file.
        overwrite: Render every job again, and replace files of the same names whoever wrote them.
        workers: Replicas of the model on a local Ray cluster, or on the one at `ray_address`.
        ray_address: A Ray cluster to join. Without `workers`, each of its GPUs gets a replica.
        progress: Show a progress bar; or a function to call in its place, on this thread, after each job.
        shard: Render only this part of the jobs, such as "2/8". Shards count from 1, and may share the folder.
        prune: Once every job is done, remove the files that a batch wrote for jobs that are no longer among `jobs`.
        allow_urls: As for `load_jobs`.
        load_options: For `from_pretrained`. Without a dtype, a batch that is resumed keeps its own.
    """
    for name, value in (("batch_size", batch_size), ("workers", workers)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ArgumentError("`{}` should be at least 1 (got {!r}).", name, value)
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
        store = Folder(target, part)
        stack.enter_context(store.locked())
        manifest = Manifest(store, origin, checked, overwrite=overwrite)
        own_jobs = part.select(manifest.jobs) if part else manifest.jobs
        pending = manifest.plan(own_jobs)
        setup = replace(setup, adapter_digests=manifest.adapter_digests)
        # Group before removing the finished jobs, so that a resumed run forms the same batches.
        groups = [[job for job in group if job.name in pending] for group in group_jobs(own_jobs, batch_size)]
        outcomes = _outcomes(setup, list(filter(None, groups)), workers, ray_address)
        with closing(outcomes), manifest.published():
            failed = _record_all(manifest, outcomes, progress, done=len(own_jobs) - len(pending), total=len(own_jobs))
            pruned = manifest.prune() if prune else []
    rendered = [target / job.name for job in own_jobs if job.name in pending and job.name not in failed]
    skipped = [target / job.name for job in own_jobs if job.name not in pending]
    return BatchReport(target, rendered, skipped, failed, pruned or [], pruning_waits=pruned is None)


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


def _outcomes(
    setup: Setup, groups: list[list[Job]], workers: int | None, ray_address: str | None
) -> Generator[list[Outcome], None, None]:
    if not groups:
        return  # without loading the model
    if workers is None and ray_address is None:
        replica = Replica(setup)
        with closing(replica.adapters):
            yield from replica.render_all(groups)
    else:
        yield from cluster.render_on_ray(setup, groups, workers)


def _record_all(
    manifest: Manifest, outcomes: Iterable[list[Outcome]], progress: Any, done: int, total: int
) -> dict[str, str]:
    """Returns the failures. A group is recorded before it is reported, so an error in `progress` loses no work."""
    failed = {}
    with tqdm(total=total, initial=done, unit="job", smoothing=0.05, disable=callable(progress) or not progress) as bar:
        for group in outcomes:
            for job, files, _, error in manifest.record(group):
                done += 1
                if error is not None:
                    failed[job.name] = f"{job.place}: {error}"
                    bar.set_postfix(failed=len(failed), refresh=False)
                bar.update()
                if callable(progress):
                    progress(JobResult(job, [manifest.folder.path / name for name in files], error, done, total))
    return failed
