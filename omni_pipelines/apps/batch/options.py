"""Checks a batch's options, which the command also does in a dry run."""

import math
import numbers
from typing import Any

from omni_pipelines.judging.loading import REASONER, names_code
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import require_within


def check_options(
    *, batch_size: Any, workers: Any, judge: Any, ask: Any, judge_device: Any, min_score: Any, attempts: Any
) -> None:
    optional = {"batch_size": batch_size, "workers": workers}
    counts = {name: value for name, value in optional.items() if value is not None} | {"attempts": attempts}
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise ArgumentError("`{}` should be at least 1 (got {!r}).", name, value)
    require_within("attempts", attempts, "A job")
    if min_score is not None and not (isinstance(min_score, numbers.Real) and math.isfinite(min_score)):
        raise ArgumentError("`min_score` should be a finite number (got {!r}).", min_score)

    of_loading = {"ask": ask, "judge_device": judge_device}
    given = [name for name, value in (of_loading | {"min_score": min_score}).items() if value is not None]
    if judge is None and given:
        raise ArgumentError("`{}` needs a `judge`.", given[0])
    if attempts > 1 and min_score is None:
        raise ArgumentError("`attempts` needs a `judge` and a `min_score`, below which a sample is rendered again.")
    if judge == REASONER and judge_device is not None:
        raise ArgumentError("The reasoner runs where the model does, so it takes no `judge_device`.")
    if isinstance(judge, str) and names_code(judge) and judge_device is not None:
        raise ArgumentError("The function {} chooses its own device, so it takes no `judge_device`.", judge)
    if not isinstance(judge, str) and (unused := [name for name in given if name in of_loading]):
        raise ArgumentError("`{}` is for a `judge` that is given by name, and this one is loaded already.", unused[0])
