"""Which rows the events of a realtime client give to each step."""

from omni_pipelines.dialects.realtime import ActionQueue, read_event

STILL, LEFT, UP = [0, 0], [-1, 0], [0, 1]


def queue_after(*payloads):
    queue = ActionQueue(STILL)
    for payload in payloads:
        queue.add(read_event({"type": "event", "kind": "action", "payload": payload, "client_sent_epoch_ms": 1}))
    return queue


def test_a_tap_between_two_steps_counts_for_one_row():
    queue = queue_after(LEFT, STILL)
    assert [queue.take(2), queue.take(2)] == [[LEFT, STILL], [STILL, STILL]]


def test_a_script_replaces_a_held_row_and_ends_standing_still():
    queue = queue_after(LEFT, [UP] * 3)
    assert [queue.take(2), queue.take(2)] == [[UP, UP], [UP, STILL]]


def test_a_held_row_replaces_a_script():
    queue = queue_after([UP] * 3, LEFT)
    assert queue.take(2) == queue.take(2) == [LEFT, LEFT]
