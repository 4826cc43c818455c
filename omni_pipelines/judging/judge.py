"""The judges that come with the package: `Judge.from_pretrained(name)(images, prompts)`."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch

from omni_pipelines.judging.model_identity import model_identity
from omni_pipelines.judging.samples import Brief, Scorer, open_sample, split_samples
from omni_pipelines.judging.scorers import scorer_for
from omni_pipelines.media.public_names import source_name
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.judges import Labels
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.values import Prompt

_SAMPLES_AT_ONCE = 16  # Only these are decoded at one time, however long the list of files is.


class Judge:
    """Gives each image or video one float, and higher is better."""

    def __init__(self, scorer: Scorer, name: str, identify: Callable[[], dict[str, Any]]) -> None:
        self.scorer = scorer
        self.name = name
        self._identify = identify

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        *,
        ask: str | Sequence[str] | None = None,
        device_map: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """Load a judge, or make one from a model that is loaded.

        A vision LLM scores a yes-or-no question by the probability of yes, out of yes and no. It scores a 1-to-5
        question by the expected grade, where 1 counts as 0 and 5 as 1. A sentence that asks for that form of answer is
        added. The model sees a video as it does in a chat. A Cosmos3's reasoner judges with the adapters that are
        active on its pipeline.

        SigLIP and SigLIP 2 give the probability of a match, and CLIP gives the cosine similarity, so a threshold does
        not carry over between them. They see up to eight evenly spaced frames of a video. A long prompt is cut into
        pieces, and of a JSON caption only the values are read. The logits of all frames and pieces are averaged.

        "motion" needs the extra `controls`. It compares a transfer with its source, which is the call's `video` or
        else its first control. A pixel's motion is invented if nothing moves within 7 pixels of it in the source, and
        the score is 1 minus the invented share. Missing motion does not count, so a frozen video scores 1.

        "mini-judge" reads the colours, shapes, places, table and direction that a plain prompt names for one to three
        of `mini`'s solids. If all are right, nothing else is there and the table is not smeared, it scores how true the
        outlines are, from 0.88 to 1. Any other sample gets at most 0.5.

        Args:
            model: The Hub id or folder of a vision LLM or of a model like SigLIP, "mini-judge" or "motion". A
                `TextPipeline`, or a Cosmos3 pipeline for its reasoner, is used with no second copy of its weights.
            ask: For an LLM, a yes-or-no or 1-to-5 question, or a list of them whose lowest score counts. `{prompt}`
                and labels are filled in, and `{{` is a brace. "adherence", the default, asks whether the sample shows
                all that its prompt names. "physics" grades whether objects last, fall and move as real ones do.
            device_map: The device for a model that is given by name.
            options: `torch_dtype` and the Hub's options. For an LLM, any of `TextPipeline.from_pretrained`.
        """
        if device_map is not None:
            options["device_map"] = device_map
        scorer = scorer_for(model, ask, options)
        name = model if is_path(model) else model.name_or_path or type(model).__name__
        return cls(scorer, source_name(name), partial(model_identity, model, ask, options))

    def __call__(
        self,
        samples: Any,
        prompts: Prompt | Sequence[Prompt],
        *,
        labels: Labels | Sequence[Labels] | None = None,
        sources: Any = None,
        fps: float | Sequence[float | None] | None = None,
    ) -> list[float]:
        """Score each sample. Every other argument is one value for all samples, or a list with one for each.

        Args:
            samples: A pipeline's output, or a list of images, videos or their files. A video is a list of frames.
            prompts: What the samples should show.
            labels: The values of the other `{names}` in `ask`.
            sources: For "motion", the video that a sample was to follow.
            fps: The rate of a video that is given as frames.
        """
        media = split_samples(samples)
        briefs = self._briefs(len(media), prompts, labels, sources)
        entries = list(zip(media, briefs, _for_each("fps", fps, len(media)), strict=True))
        scores = []
        for start in range(0, len(entries), _SAMPLES_AT_ONCE):
            batch = [open_sample(*entry) for entry in entries[start : start + _SAMPLES_AT_ONCE]]
            scores += self.scorer.scores(batch)
        return scores

    def check_arguments(
        self, prompts: Sequence[Prompt], *, labels: Labels | Sequence[Labels] | None = None, sources: Any = None
    ) -> None:
        """Raise the errors that a call with these arguments would, as far as they show without the samples."""
        self._briefs(len(prompts), prompts, labels, sources)

    @property
    def identity(self) -> dict[str, Any]:
        """All that its scores depend on, as plain data."""
        return self._identify()

    def __repr__(self) -> str:
        return f"Judge({self.name!r})"

    def _briefs(self, count: int, prompts: Any, labels: Any, sources: Any) -> list[Brief]:
        texts = [_text_of(prompt) for prompt in _for_each("prompts", prompts, count)]
        all_labels = [_checked_labels(own) for own in _for_each("labels", labels, count)]
        briefs = list(map(Brief, texts, all_labels, _for_each("sources", sources, count)))
        for brief in briefs:
            self.scorer.check(brief)
        return briefs


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ArgumentError("`{}` should have an entry for each of {} samples (got {}).", name, count, len(value))
    return list(value)


def _text_of(prompt: Any) -> str:
    if isinstance(prompt, Mapping):
        prompt = json.dumps(prompt, ensure_ascii=False)
    if not isinstance(prompt, str):
        raise ArgumentError("`prompts` should be text (got {}).", shown(prompt))
    require_within("prompt_characters", len(prompt), Message("`prompts`"))
    return prompt


def _checked_labels(labels: Any) -> Labels:
    if not isinstance(labels, Mapping | None):
        raise ArgumentError("`labels` should be a dict for each sample (got {}).", shown(labels))
    return labels or {}
