"""The engine's scheduler, with letters for requests."""

import pytest

from omni_pipelines.diffusion.scheduler import MAX_SMALL_CALLS, Scheduler


def batches_of(requests, scheduler=None, fails=lambda batch: False):
    """Each request is (tokens, batch key, steps), by name. Returns the names in each forward pass."""
    scheduler, batches = scheduler or Scheduler(), []
    steps_left = {name: steps for name, (_, _, steps) in requests.items()}
    for name, (tokens, key, _) in requests.items():
        scheduler.add(name)
        scheduler.queue(name, tokens, key)
    while batch := scheduler.schedule():
        batches.append("".join(sorted(batch)))
        if fails(batch):
            if not scheduler.retry_alone(batch):
                del scheduler.accounts[batch[0]]
            continue
        scheduler.finish(batch)
        for name in batch:
            steps_left[name] -= 1
            if steps_left[name]:
                scheduler.queue(name, *requests[name][:2])
    return batches


def test_small_requests_of_any_size_and_length_share_every_batch():
    assert batches_of({"a": (10, 0, 3), "b": (500, 0, 2), "c": (64, 0, 4)}) == ["abc", "abc", "ac", "c"]


def test_only_equal_keys_share_and_none_never_does():
    requests = {"a": (8, "x", 2), "b": (8, "y", 2), "c": (8, "x", 2), "d": (8, None, 2), "e": (8, None, 2)}
    assert batches_of(requests) == ["ac", "b", "d", "e"] * 2


@pytest.mark.parametrize(("max_tokens", "expected"), [(200, ["ab", "c", "d"]), (0, ["a", "b", "c", "d"])])
def test_a_batch_keeps_to_the_token_budget(max_tokens, expected):
    scheduler = Scheduler()
    scheduler.max_tokens = max_tokens
    assert batches_of({"a": (100, 0, 1), "b": (100, 0, 1), "c": (100, 0, 1), "d": (900, 0, 1)}, scheduler) == expected


def test_an_image_takes_many_steps_for_each_of_a_video():
    batches = batches_of({"v": (5000, 0, 3), "i": (100, 0, 120)})
    assert "".join(batches) == "v" + "i" * 50 + "v" + "i" * 50 + "v" + "i" * 20


def test_a_video_that_fits_joins_only_its_share_of_an_images_batches():
    assert batches_of({"i": (100, 0, 30), "v": (1000, 0, 9)}).count("iv") == 4


def test_a_newcomer_gets_no_credit_for_the_time_before_it():
    scheduler = Scheduler()
    batches_of({"a": (100, None, 9)}, scheduler)
    scheduler.add("b")
    assert scheduler.accounts["b"].served_tokens == 900


def test_a_stream_of_newcomers_does_not_starve_a_video():
    scheduler = Scheduler()
    scheduler.add("video")
    scheduler.queue("video", 20_000, 0)
    scheduler.add(0)
    scheduler.finish(scheduler.schedule())
    scheduler.queue("video", 20_000, 0)
    for image in range(200):
        scheduler.queue(image, 400, 0)
        batch = scheduler.schedule()
        if batch == ["video"]:
            return
        scheduler.add(image + 1)  # during the forward pass
        scheduler.finish(batch)
    pytest.fail("The video never got its next step.")


def test_after_a_failed_batch_each_tries_alone():
    batches = batches_of(dict.fromkeys("abc", (8, 0, 2)), fails=lambda batch: "b" in batch)
    assert batches == ["abc", "a", "b", "c", "a", "c"]


def test_a_request_that_was_withdrawn_during_its_step_is_not_queued_again():
    scheduler = Scheduler()
    scheduler.add("a")
    scheduler.queue("a", 8, 0)
    batch = scheduler.schedule()
    del scheduler.accounts["a"]
    scheduler.finish(batch)
    scheduler.queue("a", 8, 0)
    assert scheduler.schedule() == []


def test_admission_lets_small_calls_pass_a_large_one_that_waits():
    waiting = {"large": 9000} | dict.fromkeys(range(20), 100)
    assert Scheduler().admit(waiting, running=[]) == ["large", *range(MAX_SMALL_CALLS)]
    assert Scheduler().admit(waiting, running=[5000, 100]) == list(range(MAX_SMALL_CALLS - 1))
