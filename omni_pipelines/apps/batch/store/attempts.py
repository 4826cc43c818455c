"""A job's attempts: which sample is kept, which is scored or rendered next, and where the files of each lie.

An entry describes the sample under the job's own name, and lists the others in `rejected`. What to do next follows
from the entry alone, so a run may stop anywhere.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.store.folder import Folder
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, Entry
from omni_pipelines.media.files import json_digest

Sample = dict[str, Any]  # an entry, or an item of its `rejected`
_SAMPLE_FIELDS = ("attempt", "seed", "settings", "bytes", "hashes", "score", "judge")
# 2**32 divided by the golden ratio. Its multiples stay far apart in the low 32 bits, which are all that torch's CPU
# generator reads. So a retry does not repeat a job whose seed merely counts up.
_SEED_STRIDE = 0x9E3779B9
_SEED_RANGE = 2**63


class Criteria(NamedTuple):
    judge: str  # its digest
    min_score: float | None
    attempts: int

    def judge_of(self, entry: Entry) -> str:
        """What a score that still holds is marked with. The labels count, since a judge may read them."""
        return json_digest([self.judge, entry.get("labels", {})])[:16]

    def has_scored(self, sample: Sample, entry: Entry) -> bool:
        return "score" in sample and sample.get("judge") == self.judge_of(entry)

    def passes(self, sample: Sample) -> bool:
        return self.min_score is None or sample["score"] >= self.min_score


class Attempts:
    """Without `criteria`, nothing is scored and earlier verdicts stand."""

    def __init__(self, folder: Folder, criteria: Criteria | None) -> None:
        self.folder = folder
        self.criteria = criteria

    def following(self, entry: Entry) -> Entry:
        """The entry after the next decision. It is the same if the job is finished, or needs a score or a render."""
        criteria = self.criteria
        if criteria is None:
            return _accepted(entry) if entry["status"] == "unscored" else entry
        if entry["status"] in HAS_SAMPLE:
            if not criteria.has_scored(entry, entry):
                return entry
            return _accepted(entry) if criteria.passes(entry) else set_aside(entry)

        rejected = entry.get("rejected", [])
        if candidate := self._candidate(entry):
            others = [sample for sample in rejected if sample is not candidate]
            if not self._is_there(candidate):  # The user has deleted it, so it is rendered again.
                return awaiting_render(entry | {"rejected": others})
            if criteria.has_scored(candidate, entry):
                return _accepted(entry | candidate | {"rejected": others})
            return entry
        if not rejected:
            return entry
        # A sample that was rejected by hand uses up no attempt, and is always replaced.
        used = sum(not sample.get("by_hand") for sample in rejected)
        if used < criteria.attempts or rejected[-1].get("by_hand"):
            return awaiting_render(entry)
        return entry | {name: rejected[-1][name] for name in ("attempt", "seed", "settings")} | {"status": "rejected"}

    def to_score(self, entry: Entry) -> str | None:
        """The file that the judge has to see next."""
        if self.criteria is None:
            return None
        if entry["status"] in HAS_SAMPLE:
            return None if self.criteria.has_scored(entry, entry) else str(entry["file"])
        candidate = self._candidate(entry)
        return rejected_name(entry["file"], candidate) if candidate else None

    def with_score(self, entry: Entry, file: str, score: float) -> Entry:
        assert self.criteria is not None
        verdict = {"score": score, "judge": self.criteria.judge_of(entry)}
        if file == entry["file"]:
            return entry | verdict
        samples = {rejected_name(entry["file"], sample): sample for sample in entry["rejected"]}
        samples[file] = samples[file] | verdict
        return entry | {"rejected": list(samples.values())}

    def is_finished(self, entry: Entry) -> bool:
        return entry["status"] != "pending" and self.following(entry) == entry and self.to_score(entry) is None

    def misplaced_files(self, entry: Entry) -> Iterator[tuple[str, str]]:
        """Each file that is not yet where the entry says, with its place and its destination."""
        if entry["status"] in HAS_SAMPLE:
            for name in entry["bytes"]:
                aside = rejected_name(name, entry)
                if not self.folder.has(name) and self.folder.may_be_as_written(aside, as_rejected(entry)):
                    yield aside, name
        elif entry.get("rejected"):
            latest = entry["rejected"][-1]
            for name in latest["bytes"]:
                aside = rejected_name(name, latest)
                if not self.folder.has(aside) and self.folder.has_written_size(name, latest):
                    yield name, aside

    def _candidate(self, entry: Entry) -> Sample | None:
        """The best rejected sample that passes now, or may, since the judge or the threshold has changed."""
        assert self.criteria is not None
        ranked = sorted(entry.get("rejected", []), key=lambda sample: (-sample.get("score", 0), attempt_of(sample)))
        for sample in ranked:
            is_low = self.criteria.has_scored(sample, entry) and not self.criteria.passes(sample)
            if not (is_low or sample.get("by_hand")):
                return sample
        return None

    def _is_there(self, sample: Sample) -> bool:
        files = as_rejected(sample)
        return all(self.folder.may_be_as_written(name, files) for name in files["bytes"])


def attempt_of(sample: Mapping[str, Any]) -> int:
    return int(sample.get("attempt", 1))


def first_seed(sample: Mapping[str, Any]) -> int:
    """The job's own seed, which its first attempt has."""
    return (int(sample["seed"]) - (attempt_of(sample) - 1) * _SEED_STRIDE) % _SEED_RANGE


def rejected_name(name: str, sample: Sample) -> str:
    return f"rejected/attempt-{attempt_of(sample)}/{name}"


def job_name_of(file: str) -> str:
    """The inverse of `rejected_name`. Any other name stays as it is."""
    return re.sub(r"^rejected/attempt-\d+/", "", file)


def as_rejected(sample: Sample) -> Sample:
    """The sample's `bytes` and `hashes`, under the names that its files have while it is rejected."""
    return {
        field: {rejected_name(name, sample): value for name, value in sample.get(field, {}).items()}
        for field in ("bytes", "hashes")
    }


def set_aside(entry: Entry, *, by_hand: bool = False) -> Entry:
    """The entry once its sample is rejected."""
    sample = {"attempt": 1} | {name: entry[name] for name in _SAMPLE_FIELDS if name in entry}
    if by_hand:
        sample["by_hand"] = True
    return awaiting_render(entry | {"rejected": [*entry.get("rejected", []), sample], "bytes": {}, "hashes": {}})


def awaiting_render(entry: Entry) -> Entry:
    """The entry without a sample, and with the seed of the first attempt that it has no record of."""
    known = {attempt_of(sample) for sample in entry["rejected"]}
    attempt = min(set(range(1, len(known) + 2)) - known)
    seed = (first_seed(entry) + (attempt - 1) * _SEED_STRIDE) % _SEED_RANGE
    unscored = {name: value for name, value in entry.items() if name not in ("score", "judge", "error")}
    settings = entry["settings"] | {"seed": seed}
    return unscored | {"status": "pending", "attempt": attempt, "seed": seed, "settings": settings}


def _accepted(entry: Entry) -> Entry:
    return {name: value for name, value in entry.items() if name != "error"} | {"status": "done"}
