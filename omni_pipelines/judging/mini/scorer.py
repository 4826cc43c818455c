"""Compares the solids that an image or a video shows with those that its prompt names."""

from collections.abc import Sequence
from itertools import pairwise, permutations
from pathlib import Path
from statistics import fmean

from safetensors.torch import load_file
from torch import Tensor

from omni_models.loading.files import read_json
from omni_pipelines.judging.mini.claims import Claims, Solid, read_claims
from omni_pipelines.judging.mini.detection import MIN_TABLE, SIZE, Detection, detect, table_of
from omni_pipelines.judging.samples import Brief, Sample
from omni_pipelines.media.fit import stretch

_FRAMES = 33  # of a video
_MOST_SEEN = 5  # More than this many are wrong in any order.


class MiniScorer:
    """A sample that gets every fact right scores how true its worst outline is, which is above 0.8.

    Any other scores half of the share of the facts that it gets right.
    """

    model_type = "mini-judge"

    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / "config.json")
        self.shapes = load_file(folder / "model.safetensors")

    def check(self, brief: Brief) -> None:
        read_claims(brief.prompt, self.config["vocabulary"])

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        return [self._score(sample) for sample in samples]

    def _score(self, sample: Sample) -> float:
        claims = read_claims(sample.brief.prompt, self.config["vocabulary"])
        frames: list[Tensor] = [stretch(frame, SIZE, SIZE) / 255 for frame in sample.spaced_frames(_FRAMES)]
        seen = [detect(frame, self.config["colours"], self.shapes) for frame in frames]

        facts = []
        for index, detections in enumerate(seen):
            facts += _best_facts(claims, detections, is_in_place=index == 0 or claims.motion is None)
        table, share = table_of(frames[0], self.config["colours"], self.config["tables"])
        facts += [claims.table in (None, table), share >= MIN_TABLE]
        if claims.motion is not None and sample.is_video:
            facts.append(_travels(seen, claims.motion))
        if not all(facts):
            return fmean(facts) / 2
        return min(detection.overlap for detections in seen for detection in detections)


def _best_facts(claims: Claims, detections: Sequence[Detection], *, is_in_place: bool) -> list[bool]:
    """Which claims hold, with the solids paired with the detections in the way that makes the most hold."""
    count = len(claims.solids)
    candidates = [*detections[:_MOST_SEEN], *[None] * (count - len(detections))]

    def facts_of(pairing: Sequence[Detection | None]) -> list[bool]:
        facts = [len(detections) == count]
        for solid, detection in zip(claims.solids, pairing, strict=True):
            facts += _solid_facts(solid, detection, is_in_place=is_in_place)
        if claims.is_ordered:
            facts.append(all(left and right and left.x < right.x for left, right in pairwise(pairing)))
        return facts

    return max(map(facts_of, permutations(candidates, count)), key=fmean)


def _solid_facts(solid: Solid, detection: Detection | None, *, is_in_place: bool) -> list[bool]:
    if detection is None:
        return [False] * 3
    return [
        solid.colour in (None, detection.colour),
        detection.shape is not None and solid.shape in (None, detection.shape),
        solid.place in (None, detection.place) or not is_in_place,
    ]


def _travels(seen: Sequence[Sequence[Detection]], motion: str) -> bool:
    """Whether the solid never steps back, and crosses a quarter of the image."""
    columns = [detections[0].x for detections in seen if detections]
    steps = [after - before if motion == "right" else before - after for before, after in pairwise(columns)]
    return min(steps, default=0) >= 0 and sum(steps) >= SIZE / 4
