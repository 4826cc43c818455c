"""How a judge is called. It is any function from images or videos and their prompts to one float each."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from PIL import Image

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError

JudgeFunction = Callable[..., Any]
Media = Image.Image | Sequence[Image.Image]  # an image, or the frames of a video
Labels = Mapping[str, Any]


def score(
    judge: JudgeFunction,
    samples: Sequence[Media],
    prompts: Sequence[str],
    *,
    labels: Sequence[Labels] | None = None,
    sources: Sequence[Any] | None = None,
    fps: Sequence[float | None] | None = None,
) -> list[float]:
    """One finite float for each sample, or an error. The judge gets copies, so it may resize or draw on them.

    The other arguments have an entry for each sample, and go only to a judge that has a parameter of their name.
    """
    if not samples:
        return []
    copies = [_copy(sample) for sample in samples]
    extras = _extras_for(judge, len(samples), labels, sources, fps)
    return _checked(judge(copies, list(prompts), **extras), len(samples))


def require_judgeable(
    judge: JudgeFunction,
    prompts: Sequence[str],
    *,
    labels: Sequence[Labels] | None = None,
    sources: Sequence[Any] | None = None,
) -> None:
    """Raises the errors that show before anything is rendered. A judge adds its own in `check_arguments`."""
    if not callable(judge) or inspect.isclass(judge):
        raise ArgumentError(
            "`judge` should be a function of (samples, prompts), or come from Judge.from_pretrained (got {}).",
            shown(judge),
        )
    try:
        inspect.signature(judge).bind([], [], **_extras_for(judge, 0, None, None, None))
    except TypeError as error:
        raise ArgumentError("`judge` should take two lists, (samples, prompts): {}.", error) from None
    if hasattr(judge, "check_arguments"):
        judge.check_arguments(list(prompts), **_extras_for(judge.check_arguments, len(prompts), labels, sources, None))


def source_of(arguments: Mapping[str, Any]) -> Any:
    """The video that a call's result should follow: its `video`, or else its first control's. None without either."""
    controls = arguments.get("controls")
    videos = [arguments.get("video"), *(controls.values() if isinstance(controls, Mapping) else ())]
    return next((video for video in videos if video is not None), None)


def _copy(sample: Media) -> Media:
    return sample.copy() if isinstance(sample, Image.Image) else [frame.copy() for frame in sample]


def _extras_for(
    function: Callable[..., Any],
    count: int,
    labels: Sequence[Labels] | None,
    sources: Sequence[Any] | None,
    fps: Sequence[float | None] | None,
) -> dict[str, list[Any]]:
    extras: dict[str, list[Any]] = {
        "labels": [dict(own) for own in labels or [{}] * count],
        "sources": list(sources or [None] * count),
        "fps": list(fps or [None] * count),
    }
    parameters = inspect.signature(function).parameters
    bound = function.keywords if isinstance(function, partial) else {}  # What the user has fixed stays.
    return {name: values for name, values in extras.items() if name in parameters and name not in bound}


def _checked(result: Any, count: int) -> list[float]:
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        raise ArgumentError("`judge` should return a list with a score for each sample (got {}).", shown(result))
    scores = [_number(value) for value in result]
    if len(scores) != count:
        raise ArgumentError("`judge` returned {} scores for {} samples.", len(scores), count)
    return scores


def _number(value: Any) -> float:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list) and len(plain) == 1:  # A reward model's head gives [samples, 1].
        (plain,) = plain
    if not isinstance(plain, numbers.Real) or not math.isfinite(plain):
        raise ArgumentError("`judge` should give each sample a finite number (got {}).", shown(value))
    return float(plain)
