"""Replicas as Ray actors. Inputs travel with their jobs and files come back as bytes, so no disk is shared."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omni_pipelines.apps.batch.replica import Replica, Setup
from omni_pipelines.apps.batch.tasks import Outcome, Task
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require

_MOST_DEATHS = 3  # of the workers that are given one job
_TASKS_PER_WORKER = 2  # One renders while the other's files are encoded.
# The environment of a cluster that we start. Even with usage stats off, Ray queries the cloud metadata addresses to
# learn where it runs. A proxy without a host makes those requests fail before they open a socket.
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on every system.
    "http_proxy": "http://",
    "no_proxy": "localhost,127.0.0.1",
}


class _Worker:
    def load(self, setup: Setup, environment: Mapping[str, str | None], will_render: bool) -> None:
        _set_environment(environment)  # Restore the user's proxy settings, which downloads need.
        self.replica = Replica(setup)
        if will_render:
            self.replica.loaded_model()

    def render(self, task: Task, files: dict[str, bytes]) -> list[Outcome]:
        return self.replica.run(task, files)


def run_on_ray(setup: Setup, waiting: deque[Task], workers: int | None) -> Iterator[list[Outcome]]:
    """On the cluster that this process has joined, or else on a new local one. The caller may add to `waiting`."""
    with connected(None) as (ray, environment):
        on_cpu = setup.device == "cpu"
        count, resources = _replicas(ray, workers, on_cpu=on_cpu)
        actor_class = ray.remote(max_concurrency=_TASKS_PER_WORKER, **resources)(_Worker)
        will_render = not all(task.samples for task in waiting)
        pool = _Pool(ray, actor_class, (setup, environment, will_render), waiting)
        try:
            yield from pool.run(min(count, len(waiting)))
        finally:
            for actor in pool.is_ready:
                ray.kill(actor)


def on_cluster(function: Callable[[], Any]) -> Any:
    """Calls the function on a machine of the cluster that was joined, which has the model whereas this one may not."""
    ray = require("ray", extra="ray")
    _replicas(ray, None, on_cpu=True)  # Ray itself would wait for ever if no machine takes work.
    return _result(ray, ray.remote(lambda: function()).remote())  # Ray takes no `partial`.


def _result(ray: Any, reference: Any) -> Any:
    """An error of the remote function is raised as itself."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


class _Pool:
    """Schedules tasks on actors, and gives a dead actor's jobs to the others.

    Ray's own actor restarts are not used, because they hold those jobs until the actor's machine is back.
    """

    def __init__(self, ray: Any, worker: Any, to_load: tuple[Any, ...], waiting: deque[Task]) -> None:
        self.ray = ray
        self.worker = worker
        self.to_load = to_load
        self.waiting = waiting
        self.running: dict[Any, tuple[Any, Task | None]] = {}  # a worker with no task is loading
        self.is_ready: dict[Any, bool] = {}  # for each actor that is alive

    def run(self, count: int) -> Iterator[list[Outcome]]:
        for _ in range(count):
            self._start()
        lost_loading = 0
        while self.waiting or any(task for _, task in self.running.values()):
            self._hand_out()  # what the caller has added
            (reference,), _ = self.ray.wait(list(self.running))
            actor, task = self.running.pop(reference)
            try:
                outcomes = _result(self.ray, reference) or []
                if task is None:
                    self.is_ready[actor] = True
            except self.ray.exceptions.RayError as error:
                if task is None:
                    lost_loading += 1
                if lost_loading >= _MOST_DEATHS * count:
                    raise ChildProcessError(f"Workers keep dying while they load the model: {error}") from None
                self._replace(actor)
                outcomes = self._retry(task, _cause_of_death(error)) if task else []
            self._hand_out()
            yield outcomes

    def _start(self) -> None:
        actor = self.worker.remote()
        self.is_ready[actor] = False
        self.running[actor.load.remote(*self.to_load)] = (actor, None)

    def _replace(self, actor: Any) -> None:
        if actor in self.is_ready:  # Each of its tasks reports its death.
            del self.is_ready[actor]
            self.ray.kill(actor)
            self._start()

    def _retry(self, task: Task, cause: str) -> list[Outcome]:
        """Requeues the task. Returns a failed outcome once too many workers have died on a job."""
        deaths = task.deaths + 1
        if deaths > 1 and len(task.jobs) > 1:
            # A second death suggests that the group is too large or that one of its jobs is at fault, so split it.
            self.waiting.extendleft(reversed(task._replace(deaths=1).halves()))
        elif deaths < _MOST_DEATHS:
            self.waiting.appendleft(task._replace(deaths=deaths))
        else:
            return [task.failure(f"Its worker died {deaths} times. {cause}")]
        return []

    def _hand_out(self) -> None:
        """Fills the ready actors evenly. A retry runs alone on its actor, so another crash affects no other job."""
        for depth in range(_TASKS_PER_WORKER):
            for actor, is_ready in self.is_ready.items():
                held = [task for owner, task in self.running.values() if owner == actor and task]
                if not is_ready or not self.waiting or len(held) != depth:
                    continue
                if held and (held[0].deaths or self.waiting[0].deaths):
                    continue
                task = self.waiting.popleft()
                reference = actor.render.remote(task, _read_files(task))
                self.running[reference] = (actor, task)


def _cause_of_death(error: Exception) -> str:
    """Ray's first line is always the same. The cause follows its indented lines of ids."""
    return " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))[:600]


def _read_files(task: Task) -> dict[str, bytes]:
    """The contents of the files that the task reads, by path."""
    files = {}
    for path in task.paths():
        with suppress(OSError):  # The worker then fails the job that needs this file.
            files[path] = Path(path).read_bytes()
    return files


def _replicas(ray: Any, workers: int | None, *, on_cpu: bool) -> tuple[int, dict[str, Any]]:
    """The number of replicas and the Ray resources of each: a GPU, or else a share of a machine's cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise ValueError("The Ray cluster has no machine that takes work.")
    gpus = 0 if on_cpu else int(sum(node.get("GPU", 0) for node in nodes))
    if gpus:
        if workers and workers > gpus:
            raise ArgumentError("`workers` is {}, but a worker takes a GPU and there are {}.", workers, gpus)
        return workers or gpus, {"num_gpus": 1, "num_cpus": 1}
    count = workers or len(nodes)
    replicas_per_node = math.ceil(count / len(nodes))
    cores = min(node["CPU"] for node in nodes) / replicas_per_node
    return count, {"num_cpus": int(cores) or int(cores * 100) / 100}  # Ray takes a fraction only below one.


@contextmanager
def connected(address: str | None) -> Iterator[tuple[Any, dict[str, str | None]]]:
    """Connects to Ray. Yields the module, and the environment variables that its workers should restore."""
    before = _set_environment({} if address else LOCAL_ENVIRONMENT)
    try:
        ray = require("ray", extra="ray")
        borrowed = ray.is_initialized()  # The caller has its own connection, which we leave open.
        if borrowed:
            if address not in (None, "auto"):
                raise ArgumentError(
                    "This process has already joined a Ray cluster, so `ray_address` can only be 'auto'."
                )
        elif address:
            ray.init(address, logging_level=logging.ERROR)
        elif ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise ValueError(
                "Ray was imported earlier, so a cluster started now would listen on the network. Call ray.init() "
                "yourself first, or set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing it."
            )
        else:
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    finally:
        _set_environment(before)
    proxies = {name: value for name, value in before.items() if name.endswith("proxy")}
    to_restore = {} if borrowed else proxies
    try:
        yield ray, to_restore
    finally:
        if not borrowed:
            ray.shutdown()


def _set_environment(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Sets the variables, or unsets those that are None. Returns their previous values."""
    before = {name: os.environ.pop(name, None) for name in values}
    os.environ.update({name: value for name, value in values.items() if value is not None})
    return before
