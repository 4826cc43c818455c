"""Replicas as Ray actors. Inputs travel with their jobs and files come back as bytes, so no disk is shared."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.columns import input_paths
from omni_pipelines.apps.batch.jobs import Job
from omni_pipelines.apps.batch.replica import DEPTH, Outcome, Replica, Setup
from omni_pipelines.spec.extras import require

ATTEMPTS = 3
# For the processes of a cluster that we start. Even with reports off, Ray asks the clouds' metadata addresses where
# it runs; a proxy without a host makes those requests fail before they open a socket.
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback everywhere
    "http_proxy": "http://",
    "no_proxy": "localhost,127.0.0.1",
}


class _Task(NamedTuple):
    group: list[Job]
    deaths: int = 0


class _Worker:
    def load(self, setup: Setup, environment: Mapping[str, str | None]) -> None:
        _set_environment(environment)  # the user's own proxy settings again, for downloads
        self.replica = Replica(setup)

    def render(self, group: list[Job], inputs: dict[str, bytes]) -> list[Outcome]:
        return self.replica.render(group, inputs)


def render_on_ray(
    setup: Setup, groups: list[list[Job]], workers: int | None, address: str | None
) -> Iterator[list[Outcome]]:
    with _connected(address) as (ray, environment):
        count, resources = _replicas(ray, workers, on_cpu=str(setup.load_options.get("device_map")) == "cpu")
        pool = _Pool(ray, ray.remote(max_concurrency=DEPTH, **resources)(_Worker), (setup, environment), groups)
        try:
            yield from pool.run(min(count, len(groups)))
        finally:
            for actor in pool.alive:
                ray.kill(actor)


class _Pool:
    """Ray's own restarts would hold a dead worker's jobs until its machine is back. Here the others take them."""

    def __init__(self, ray: Any, worker: Any, to_load: tuple[Any, ...], groups: list[list[Job]]) -> None:
        self.ray, self.worker, self.to_load = ray, worker, to_load
        self.waiting = deque(map(_Task, groups))
        self.running: dict[Any, tuple[Any, _Task | None]] = {}  # a worker with no task is loading
        self.alive: list[Any] = []
        self.ready: list[Any] = []

    def run(self, count: int) -> Iterator[list[Outcome]]:
        for _ in range(count):
            self._start()
        lost_loading = 0
        while self.waiting or any(task for _, task in self.running.values()):
            (reference,), _ = self.ray.wait(list(self.running))
            actor, task = self.running.pop(reference)
            outcomes: list[Outcome] = []
            try:
                outcomes = self.ray.get(reference) or []
                self.ready += [actor] * (task is None)
            except self.ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except self.ray.exceptions.RayError as error:
                lost_loading += task is None
                if lost_loading >= ATTEMPTS * count:
                    raise ChildProcessError(f"Workers keep dying while they load the model: {error}") from None
                outcomes = self._bury(actor, task, str(error).splitlines()[0])
            self._hand_out()
            yield outcomes

    def _start(self) -> None:
        self.alive.append(actor := self.worker.remote())
        self.running[actor.load.remote(*self.to_load)] = (actor, None)

    def _bury(self, actor: Any, task: _Task | None, cause: str) -> list[Outcome]:
        if actor in self.alive:
            self.alive.remove(actor)
            self.ready = [other for other in self.ready if other != actor]
            self.ray.kill(actor)
            self._start()
        if task is None:
            return []
        group, deaths = task.group, task.deaths + 1
        if deaths == 1:
            self.waiting.appendleft(_Task(group, deaths))
        elif len(group) > 1:  # twice is no accident: the group is too large, or one of its jobs is at fault
            self.waiting.extendleft(_Task(half, 1) for half in (group[len(group) // 2 :], group[: len(group) // 2]))
        elif deaths < ATTEMPTS:
            self.waiting.appendleft(_Task(group, deaths))
        else:
            return [Outcome(group[0], error=f"Its worker died {deaths} times. {cause}")]
        return []

    def _hand_out(self) -> None:
        """A retry has its worker to itself, so that it takes no other job down with it."""
        for depth in range(DEPTH):
            for actor in self.ready:
                held = [task for owner, task in self.running.values() if owner == actor and task]
                if self.waiting and len(held) == depth and not (held and (held[0].deaths or self.waiting[0].deaths)):
                    task = self.waiting.popleft()
                    inputs = {}
                    for path in {path for job in task.group for path in input_paths(job.arguments)}:
                        with suppress(OSError):  # the worker then fails the job that needs it
                            inputs[path] = Path(path).read_bytes()
                    self.running[actor.render.remote(task.group, inputs)] = (actor, task)


def _replicas(ray: Any, workers: int | None, *, on_cpu: bool) -> tuple[int, dict[str, Any]]:
    """How many, and what each takes: a GPU, or else its share of a machine's cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise ValueError("The Ray cluster has no machine that takes work.")
    if gpus := 0 if on_cpu else int(sum(node.get("GPU", 0) for node in nodes)):
        if workers and workers > gpus:
            raise ValueError(f"`workers` is {workers}, but a worker takes a GPU and there are {gpus}.")
        return workers or gpus, {"num_gpus": 1, "num_cpus": 1}
    count = workers or len(nodes)
    cores = min(node["CPU"] for node in nodes) / -(-count // len(nodes))
    return count, {"num_cpus": int(cores) or int(cores * 100) / 100}


@contextmanager
def _connected(address: str | None) -> Iterator[tuple[Any, dict[str, str | None]]]:
    """Ray, and the variables that its workers should put back."""
    before = _set_environment({} if address else LOCAL_ENVIRONMENT)
    try:
        ray = require("ray", extra="ray")
        if borrowed := ray.is_initialized():  # the caller's own connection
            if address not in (None, "auto"):
                raise ValueError("This process has already joined a Ray cluster, so `ray_address` can only be 'auto'.")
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
    try:
        yield ray, {} if borrowed else {name: value for name, value in before.items() if name.endswith("proxy")}
    finally:
        if not borrowed:
            ray.shutdown()


def _set_environment(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Returns what they were."""
    before = {name: os.environ.pop(name, None) for name in values}
    os.environ.update({name: value for name, value in values.items() if value is not None})
    return before
