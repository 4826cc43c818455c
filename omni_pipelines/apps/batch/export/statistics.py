"""The statistics by which LeRobot normalizes a feature, in the shapes that it stores."""

from collections.abc import Mapping
from typing import IO, Any

import numpy as np

Statistics = dict[str, Any]
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def of_numbers(values: np.ndarray) -> Statistics:
    """Of [frames] or [frames, width]. It takes a column at a time, so `values` may be a file that exceeds memory."""
    facts = []
    for stored in values.reshape(len(values), -1).T:
        column = np.array(stored, np.float64)
        quantiles = np.quantile(column, list(_QUANTILES.values()))
        facts.append([column.min(), column.max(), column.mean(), column.std(), *quantiles])
    return _named(np.transpose(facts), len(values))


def of_colours(histograms: np.ndarray, frames: int) -> Statistics:
    """From the counts [3, 256] of each channel's levels. The results are [3, 1, 1], from 0 to 1."""
    levels = np.arange(256) / 255
    facts = []
    for counts in histograms:
        mean = np.average(levels, weights=counts)
        std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        quantiles = np.quantile(levels, list(_QUANTILES.values()), weights=counts, method="inverted_cdf")
        facts.append([levels[counts > 0].min(), levels[counts > 0].max(), mean, std, *quantiles])
    return _named(np.transpose(facts)[..., None, None], frames)


def _named(facts: np.ndarray, count: int) -> Statistics:
    return dict(zip(("min", "max", "mean", "std", *_QUANTILES), facts.tolist(), strict=True)) | {"count": [count]}


class NumberSpool:
    """Keeps every frame's numbers in a file, since a data set's quantiles do not follow from those of its episodes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []

    def add(self, frames: Mapping[str, np.ndarray]) -> None:
        self.fields = [(name, values.dtype, values.shape[1:]) for name, values in frames.items()]
        records = np.empty(len(frames["index"]), self.fields)
        for name, values in frames.items():
            records[name] = values
        self.file.write(records.tobytes())

    def statistics(self) -> dict[str, Statistics]:
        self.file.flush()
        records = np.memmap(self.file, np.dtype(self.fields), mode="r")
        return {name: of_numbers(records[name]) for name, _, _ in self.fields}
