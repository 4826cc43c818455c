"""The optional safety checker. It has the interface of NVIDIA's guardrail, as diffusers uses it."""

import warnings
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from omni_models.loading.files import CheckpointError
from omni_pipelines.media.pixels import to_bytes
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError, Message

_GUARDRAIL = "nvidia/Cosmos-1.0-Guardrail"
_REMEMBERED_PROMPTS = 1024


class UnsafeContentError(ArgumentError):
    """The safety checker refused a prompt or a result.

    A `safety_checker` has the two methods of NVIDIA's guardrail. `check_text_safety(prompt)` returns whether a prompt
    is safe. It sees every prompt that is not empty, and the negative prompt only if a guider or a guidance scale below
    1 can steer towards it, because NVIDIA's default one trips the guardrail. `check_video_safety(frames)` gets uint8
    frames, a decoded chunk at a time, and returns them or None. A checker that is a module moves with `.to()`, but
    keeps its dtype.
    """


@runtime_checkable
class SafetyChecker(Protocol):
    def check_text_safety(self, prompt: str) -> bool: ...

    def check_video_safety(self, frames: np.ndarray) -> np.ndarray | None:
        """Takes uint8 [frames, height, width, 3]. Returns them, perhaps with faces blurred, or None to refuse."""


def load_guardrail() -> SafetyChecker | None:
    if find_spec("cosmos_guardrail") is None:
        warnings.warn(
            "This checkpoint asks for NVIDIA's guardrail, which is not installed, so nothing is checked. "
            "Get it with `pip install cosmos_guardrail`, or pass enable_safety_checker=False.",
            stacklevel=1,  # always the same location, so Python shows the warning only once
        )
        return None
    from cosmos_guardrail import CosmosSafetyChecker

    try:
        return CosmosSafetyChecker()
    except OSError as error:  # The Hub's errors are of this kind too.
        raise CheckpointError(
            f"NVIDIA's guardrail cannot be loaded. Its weights are gated: accept the terms of {_GUARDRAIL} on the Hub "
            f"and run `hf auth login`, or pass enable_safety_checker=False (--no-safety-checker). The cause: {error}"
        ) from error


def check_prompts(checker: SafetyChecker | None, prompts: Iterable[str], subject: object = "the prompt") -> None:
    for prompt in dict.fromkeys(prompts):
        # The guardrail calls an empty prompt unsafe, but actions and unconditional samples have one.
        if checker is not None and prompt.strip() and not checker.check_text_safety(prompt):
            raise UnsafeContentError("The safety checker refused {} {!r}.", subject, prompt[:80])


def check_negative_prompts(checker: SafetyChecker | None, prompts: Iterable[str]) -> None:
    """Only for guidance below 1. They cannot always be checked, since NVIDIA's own trips its blocklist."""
    check_prompts(checker, prompts, Message("`negative_prompt`, which a `guidance_scale` below 1 would draw:"))


def drawable_prompts(prompts: Iterable[str], checkpoint: Checkpoint) -> list[str]:
    """The texts to check where the user's own code may steer towards any of them. NVIDIA's own is exempt."""
    return [prompt for prompt in prompts if prompt != checkpoint.video_negative_prompt]


class PassedPrompts:
    """The prompts that a safety checker has passed. A sampler gives the same ones on every step."""

    def __init__(self) -> None:
        self._passed: deque[tuple[SafetyChecker, str]] = deque(maxlen=_REMEMBERED_PROMPTS)

    def check(self, checker: SafetyChecker | None, prompts: Iterable[str]) -> None:
        for prompt in prompts:
            if checker is not None and (checker, prompt) not in self._passed.copy():
                check_prompts(checker, [prompt])
                self._passed.append((checker, prompt))


def check_frames(checker: SafetyChecker | None, frames: Tensor) -> Tensor:
    """Checks one sample's frames, [frames, 3, height, width] in 0..1, and returns them as the checker left them."""
    if checker is None:
        return frames
    checked = checker.check_video_safety(to_bytes(frames))
    if checked is None:
        raise UnsafeContentError("The safety checker refused the result.")
    return torch.from_numpy(np.array(checked)).to(frames.device).permute(0, 3, 1, 2) / 255
