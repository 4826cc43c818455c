"""The engine's queue, with real threads and with lists in place of tensors."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from omni_pipelines.diffusion import turns as turns_module
from omni_pipelines.diffusion.turns import Job, Turns


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A pass always waits for the runs that are on their way, however busy the machine is."""
    monkeypatch.setattr(turns_module, "_WAIT_SECONDS", 60)


def passes_of(runs, turns=None, compute=None):
    """Each run is (tokens, key, steps), by name. Returns the names in each pass, and what each run got or raised."""
    turns, passes = turns or Turns(), []

    def noting(names):
        passes.append("".join(sorted(names)))
        return compute(names) if compute else [name.upper() for name in names]

    def steps_of(name, member, joined):
        tokens, key, steps = runs[name]
        with joined:
            try:
                return "".join(turns.run(member, Job(name, tokens, key), noting) for _ in range(steps))
            except BaseException as error:
                return type(error)

    stacks = [ExitStack() for _ in runs]
    members = [stack.enter_context(turns.joined()) for stack in stacks]
    with ThreadPoolExecutor(len(runs)) as pool:
        results = dict(zip(runs, pool.map(steps_of, runs, members, stacks), strict=True))
    assert turns._leader is None and not turns._members
    return passes, results


def test_small_runs_of_any_size_and_length_share_every_pass():
    passes, results = passes_of({"a": (10, 0, 3), "b": (500, 0, 2), "c": (64, 0, 4)})
    assert passes == ["abc", "abc", "ac", "c"]
    assert results == {"a": "AAA", "b": "BB", "c": "CCCC"}


def test_only_equal_keys_share_and_none_never_does():
    passes, _ = passes_of({"a": (8, "x", 2), "b": (8, "y", 2), "c": (8, "x", 2), "d": (8, None, 2), "e": (8, None, 2)})
    assert passes == ["ac", "b", "d", "e"] * 2


@pytest.mark.parametrize(("max_tokens", "expected"), [(200, ["ab", "c", "d"]), (0, ["a", "b", "c", "d"])])
def test_the_limit_on_tokens_holds_and_a_larger_job_runs_alone(max_tokens, expected):
    turns = Turns()
    turns.max_tokens = max_tokens
    passes, _ = passes_of({"a": (100, 0, 1), "b": (100, 0, 1), "c": (100, 0, 1), "d": (900, 0, 1)}, turns)
    assert passes == expected


def test_a_picture_takes_many_steps_for_each_of_a_clip_and_neither_starves():
    passes, _ = passes_of({"c": (5000, 0, 3), "p": (100, 0, 120)})
    assert "".join(passes) == "c" + "p" * 50 + "c" + "p" * 50 + "c" + "p" * 20


def test_a_clip_that_fits_joins_only_its_share_of_a_pictures_passes():
    passes, _ = passes_of({"p": (100, 0, 30), "c": (1000, 0, 9)})
    assert passes.count("cp") == 4


def test_a_newcomer_gets_no_credit_for_the_time_before_it():
    turns = Turns()
    with turns.joined() as old:
        for _ in range(9):
            turns.run(old, Job("a", 100, None), list)
        with turns.joined() as new:
            assert new.served_tokens == 800


def test_after_a_failed_pass_each_tries_alone_and_only_the_culprit_fails():
    def compute(names):
        if "b" in names:
            raise ZeroDivisionError
        return names

    passes, results = passes_of({"a": (8, 0, 2), "b": (8, 0, 2), "c": (8, 0, 2)}, compute=compute)
    assert passes == ["abc", "a", "b", "c", "a", "c"]
    assert results == {"a": "aa", "b": ZeroDivisionError, "c": "cc"}


def test_ctrl_c_ends_only_the_run_whose_thread_was_computing():
    interrupts = [KeyboardInterrupt]

    def compute(names):
        if interrupts:
            raise interrupts.pop()
        return names

    passes, results = passes_of(dict.fromkeys("abc", (8, 0, 2)), compute=compute)
    survivors = [name for name, result in results.items() if result is not KeyboardInterrupt]
    assert passes == ["abc", *["".join(survivors)] * 2] and len(survivors) == 2
    assert [results[name] for name in survivors] == [name * 2 for name in survivors]


def test_nobody_waits_for_a_run_whose_callback_is_slow():
    turns, finished = Turns(), threading.Event()

    def steps():
        with turns.joined() as member:
            turns.run(member, Job("a", 8, 0), list)
        finished.set()

    with turns.joined() as slow:
        slow.callback_seconds = 1
        threading.Thread(target=steps).start()
        assert finished.wait(30)


def test_a_run_that_stays_away_is_given_up_on(monkeypatch):
    monkeypatch.setattr(turns_module, "_WAIT_SECONDS", 0.01)
    turns = Turns()
    with turns.joined() as absent, turns.joined() as member:
        assert turns.run(member, Job("a", 8, 0), list) == "a"
        assert time.perf_counter() >= absent.away_since + 0.01
