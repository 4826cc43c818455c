"""Decides whose rows make up the next pass of the generation tower, and which thread computes it. No tensors here.

One pass runs at a time, and there is no background thread. Each caller's thread hands in a `Job` and waits. When the
tower is free, one of the threads whose jobs were picked computes them all, and gives the others their results.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

DEFAULT_MAX_TOKENS = 4096
_SMALL_JOB_TOKENS = 512  # A job of up to this size joins any pass that has room, since it costs the others little.
# A pass is held back until each absent run has been away for the longer of these two.
_WAIT_SECONDS = 0.05
_WAIT_SHARE = 0.2  # of the last pass of the run that is next
_QUICK_CALLBACK_SECONDS = 0.001


@dataclass(eq=False)
class Job:
    """One run's part of one pass."""

    payload: Any
    tokens: int
    key: Hashable  # Jobs can share a pass if their keys are equal. None shares with nothing.
    result: Any = None
    done: bool = False
    was_shared: bool = False


@dataclass(eq=False)
class Member:
    """A run, as the queue sees it."""

    job: Job | None = None  # while its thread is inside `Turns.run`
    # Virtual time, as in fair queuing: it starts at the queue's clock, and each pass adds the job's tokens.
    served_tokens: int = 0
    may_share: bool = True
    away_since: float | None = None  # since its last pass, while it steps its scheduler and prepares the next job
    pass_seconds: float = 0.0  # of its last pass
    callback_seconds: float = 0.0  # of its last step

    @property
    def is_waiting(self) -> bool:
        return self.job is not None and not self.job.done


Compute = Callable[[Sequence[Any]], Sequence[Any]]  # from the jobs' payloads to their results


class Turns:
    """It is written to survive Ctrl-C, as `WeightsLock` is: no `finally` here calls one of our functions."""

    def __init__(self) -> None:
        self.max_tokens = DEFAULT_MAX_TOKENS  # in a shared pass. A larger job runs alone, and 0 turns sharing off.
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._members: list[Member] = []
        self._leader: Member | None = None  # whose thread is computing a pass
        self._clock = 0  # the `served_tokens` at which the last pass started. No run gets credit for the time before.

    @contextmanager
    def joined(self) -> Iterator[Member]:
        member = Member(served_tokens=self._clock, away_since=time.perf_counter())
        try:
            with self._mutex:
                self._members.append(member)
            yield member
        finally:
            with self._mutex:
                if member in self._members:
                    self._members.remove(member)
                self._changed.notify_all()

    def run(self, member: Member, job: Job, compute: Compute) -> Any:
        """The job's result, from this thread's `compute` or from that of another job with the same key."""
        try:
            with self._mutex:
                member.job, member.away_since = job, None
                member.served_tokens = max(member.served_tokens, self._clock)
            while jobs := self._wait_for_turn(member):
                self._lead(jobs, compute)
            return job.result
        finally:
            with self._mutex:
                member.job = None
                if self._leader is member:  # Its pass failed or was interrupted. The other jobs are still waiting.
                    self._leader = None
                    self._changed.notify_all()

    def _wait_for_turn(self, member: Member) -> dict[Member, Job]:
        """Returns the jobs that this thread is to compute, or none once its own job is done."""
        with self._mutex:
            while member.is_waiting:
                if self._leader is not None:
                    self._changed.wait()
                    continue
                jobs = self._next_pass()
                first = next(iter(jobs))
                if (seconds := self._seconds_to_hold_back(first)) > 0:
                    self._changed.wait(seconds)
                elif member in jobs:
                    self._leader, self._clock = member, first.served_tokens
                    return jobs
                else:  # It is the turn of other threads, which may be asleep.
                    self._changed.notify_all()
                    self._changed.wait()
            return {}

    def _next_pass(self) -> dict[Member, Job]:
        """The job of the run that was served least, and then those that can and should go with it."""
        waiting = {member: member.job for member in self._members if member.job and not member.job.done}
        first, *others = sorted(waiting, key=lambda member: member.served_tokens)
        first_job = waiting[first]
        jobs = {first: first_job}
        if first_job.key is None or not first.may_share:
            return jobs
        room = self.max_tokens - first_job.tokens
        for member in others:
            job = waiting[member]
            can_share = member.may_share and job.key == first_job.key and job.tokens <= room
            is_due = member.served_tokens <= first.served_tokens + first_job.tokens
            if can_share and (is_due or job.tokens <= _SMALL_JOB_TOKENS):
                jobs[member] = job
                room -= job.tokens
        return jobs

    def _seconds_to_hold_back(self, first: Member) -> float:
        """A run is away for a moment between two passes. Going on without it would make it wait for a whole pass.

        Nobody waits for a run whose callback is slow.
        """
        affordable = _WAIT_SHARE * first.pass_seconds
        departures = [
            member.away_since
            for member in self._members
            if member.away_since is not None and member.callback_seconds <= max(affordable, _QUICK_CALLBACK_SECONDS)
        ]
        if not departures:
            return 0
        return max(departures) + max(affordable, _WAIT_SECONDS) - time.perf_counter()

    def _lead(self, jobs: dict[Member, Job], compute: Compute) -> None:
        started = time.perf_counter()
        try:
            results = compute([job.payload for job in jobs.values()])
        except Exception:
            if len(jobs) == 1:
                raise
            # One job may be at fault, or all of them together may need too much memory. So each tries again alone.
            with self._mutex:
                for member in jobs:
                    member.may_share = False
                self._leader = None
                self._changed.notify_all()
            return

        now = time.perf_counter()
        with self._mutex:
            for (member, job), result in zip(jobs.items(), results, strict=True):
                job.result, job.was_shared, job.done = result, len(jobs) > 1, True
                member.served_tokens += job.tokens
                member.away_since, member.pass_seconds = now, now - started
            self._leader = None
            self._changed.notify_all()
