"""Shuffles the samples and splits them, so that related ones lie on one side."""

import json
import unicodedata
from collections.abc import Iterable

from omni_pipelines.apps.batch.export.samples import Sample, Samples
from omni_pipelines.media.files import digest_of
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import input_paths

Splits = dict[str, list[int]]  # the samples' numbers
# These inputs often serve many unrelated jobs. So the first are never sources, and the others only for want of one.
_NO_SOURCES = ("mask_image", "action_statistics")
_WEAK_SOURCES = ("audio", "actions")


def split_samples(samples: Samples, share: float | None, by: str | None, seed: int) -> Splits:
    """`share` of the samples go to "train", as nearly as whole groups allow, and the others to "test"."""
    ranks = [_rank(seed, sample.name) for sample in samples]
    shuffled = sorted(range(len(samples)), key=ranks.__getitem__)
    if share is None:
        return {"train": shuffled}

    groups = _groups(_sources(samples) if by is None else _values(samples, by))
    if len(groups) < 2:
        shared = "a source file or a prompt" if by is None else f"their {by}"
        advice = "`split_by` names a column to keep together instead, such as prompt or file_name."
        raise ArgumentError("All samples are linked by {}, so they cannot be split. " + advice, shared)
    in_train = _first_groups([groups[key] for key in sorted(groups, key=lambda key: _rank(seed, key))], share)
    return {
        "train": [number for number in shuffled if number in in_train],
        "test": [number for number in shuffled if number not in in_train],
    }


def _rank(seed: int, key: str) -> str:
    """Unlike a shuffle, it keeps two keys in the same order when others are added."""
    return digest_of(f"{seed} {key}")[:16]


def _sources(samples: Samples) -> Iterable[list[str]]:
    """For each sample, its source files or else its prompt, and then its own file, which may be another's source."""
    by_name = any("inputs" not in sample.entry and _source_names(sample) for sample in samples)  # an older manifest
    for sample in samples:
        names = _source_names(sample)
        if by_name:
            sources, own = list(names.values()), sample.path.name
        else:
            sources = [sample.entry["inputs"][argument] for argument in names]
            own = sample.entry.get("hashes", {}).get(sample.name, sample.name)
        yield [*(sources or [_prompt_key(sample)]), own]


def _source_names(sample: Sample) -> dict[str, str]:
    inputs = input_paths(sample.entry.get("settings", {}))
    sources = {argument: name for argument, name in inputs.items() if argument not in _NO_SOURCES}
    return {argument: name for argument, name in sources.items() if argument not in _WEAK_SOURCES} or sources


def _prompt_key(sample: Sample) -> str:
    """Of the job's own prompt. The upsampler and the user may each have written another for every sample."""
    prompt = sample.entry.get("job_prompt") or sample.entry.get("settings", {}).get("prompt") or sample.prompt
    return digest_of(" ".join(unicodedata.normalize("NFC", prompt).casefold().split()))[:16]


def _values(samples: Samples, column: str) -> Iterable[list[str]]:
    for sample in samples:
        if sample.row.get(column) is None:
            known = ", ".join(name for name, value in sample.row.items() if value is not None)
            raise ArgumentError("`split_by` is {!r}, which {} has no value for. It has {}.", column, sample.name, known)
        yield [_prompt_key(sample) if column == "prompt" else json.dumps(sample.row[column], sort_keys=True)]


def _groups(keys_of_samples: Iterable[list[str]]) -> dict[str, list[int]]:
    """The samples that are connected by shared keys, by union-find. A group's name is the least of its first keys."""
    parents: dict[str, str] = {}

    def root_of(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]
            key = parent
        return key

    first_keys = []
    for first, *others in keys_of_samples:
        first_keys.append(first)
        for other in others:
            parents[root_of(other)] = root_of(first)

    groups: dict[str, list[int]] = {}
    for number, key in enumerate(first_keys):
        groups.setdefault(root_of(key), []).append(number)
    return {min(first_keys[number] for number in group): group for group in groups.values()}


def _first_groups(groups: list[list[int]], share: float) -> set[int]:
    """The samples of as many groups as come closest to the share. Neither side is left empty."""
    wanted = share * sum(map(len, groups))
    chosen = set(groups[0])
    for group in groups[1:-1]:
        if len(chosen) + len(group) / 2 > wanted:
            break
        chosen.update(group)
    return chosen
