"""The settings that torch keeps for each thread, and that decide how a call computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch


class ThreadState(NamedTuple):
    device_type: str
    autocast: torch.dtype | None
    is_inference: bool
    stream: torch.cuda.Stream | None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The block computes as it would on the thread that this state was taken from."""
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(self.is_inference))
            if self.autocast is not None:
                modes.enter_context(torch.autocast(self.device_type, self.autocast))
            if self.stream is not None:
                modes.enter_context(torch.cuda.stream(self.stream))
            yield


def thread_state(device: torch.device) -> ThreadState:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return ThreadState(device.type, autocast_dtype(device), torch.is_inference_mode_enabled(), stream)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off. Results that were computed under different answers must not be mixed."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
