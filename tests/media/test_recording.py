"""A video that branches in a temporary file."""

import numpy as np

from omni_pipelines.media.recording import record


def frames(*values):
    return np.array(values, np.uint8)[:, None, None, None].repeat(3, -1)


def values_of(recording):
    return [frame[0, 0, 0] for frame in recording.frames()]


def test_branches_keep_their_frames_while_the_slots_of_others_are_reused():
    trunk = record(None, frames(1, 2))
    kept, dropped = record(trunk, frames(3)), record(trunk, frames(4, 5))
    del trunk, dropped
    longer = record(kept, frames(6, 7))
    assert (values_of(kept), values_of(longer)) == ([1, 2, 3], [1, 2, 3, 6, 7])
    assert longer.slot < 5


def test_the_longest_video_is_freed_without_deep_recursion():
    video = record(None, np.zeros((100_000, 1, 1, 3), np.uint8))
    file = video.file
    del video
    assert len(file.free_slots) == 100_000
