"""Raises `KeyboardInterrupt` at chosen points of a call."""

import signal
import sys
from contextlib import contextmanager
from itertools import count
from random import Random


@contextmanager
def ctrl_c_at(number, files, *, can_be_held_back=False):
    """At the start of the `number`th function that is called in those files. Yields the count of such calls.

    With `can_be_held_back` it goes through the handler of SIGINT, as a real one does.
    """
    calls = count(1)

    def watch(frame, event, _):
        if frame.f_code.co_name == "<genexpr>":  # Closing one is a call too, whose exception nobody could catch.
            return
        if event == "call" and any(part in frame.f_code.co_filename for part in files) and next(calls) == number:
            handler = signal.getsignal(signal.SIGINT) if can_be_held_back else signal.default_int_handler
            handler(signal.SIGINT, frame)

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def interrupt_everywhere(run, check, files, points):
    with ctrl_c_at(0, files) as calls:
        run(0)
    stopped = 0
    for number in Random(0).sample(range(1, next(calls)), points):
        try:
            with ctrl_c_at(number, files):
                run(number)
        except KeyboardInterrupt:
            stopped += 1
        check(number)
    assert stopped > points / 2
