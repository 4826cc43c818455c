"""A vision LLM as a judge. It writes nothing: a score is read from the probabilities of its first token."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from omni_models.loading.files import HUB_OPTIONS, CheckpointError
from omni_models.vision.source import VisionSource
from omni_pipelines.judging.questions import Question
from omni_pipelines.judging.samples import Brief, Sample
from omni_pipelines.kv.config import KVCacheConfig
from omni_pipelines.spec.files import PathLike
from omni_pipelines.text.pipeline import TextPipeline

# A language model would take most of a GPU for its K/V cache, and a judge shares its GPU with the generator.
JUDGES_CACHE = KVCacheConfig(free_gpu_memory_fraction=0.25, profile_memory=False)


class LLMScorer:
    """`owns_cache` is False for a model that its user also chats with."""

    def __init__(self, llm: TextPipeline, questions: Sequence[Question], *, owns_cache: bool) -> None:
        require_vision(llm.vision, llm.name_or_path)
        self.llm = llm
        self.questions = questions
        self.owns_cache = owns_cache

    @classmethod
    def from_pretrained(cls, name: PathLike, questions: Sequence[Question], options: Mapping[str, Any]) -> Self:
        hub_options = {option: options[option] for option in HUB_OPTIONS if option in options}
        require_vision(VisionSource(name, hub_options), name)  # before any weights are downloaded
        llm = TextPipeline.from_pretrained(name, **{"kv_cache_config": JUDGES_CACHE, **options})
        return cls(llm, questions, owns_cache=True)

    def check(self, brief: Brief) -> None:
        for question in self.questions:
            question.text_for(brief)

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        """The sample comes first in a chat, and the questions take turns, so each finds the sample's K/V cached."""
        parts = [_part_of(sample) for sample in samples]
        by_question = [self._answers(question, samples, parts) for question in self.questions]
        if self.owns_cache:
            self.llm.clear_cache()  # No later call is about these samples.
        return torch.stack(by_question).amin(0).tolist()

    def _answers(self, question: Question, samples: Sequence[Sample], parts: Sequence[Mapping[str, Any]]) -> Tensor:
        """For each sample, the expected worth of the answer, given that it is one of those that were asked for."""
        texts = [{"type": "text", "text": question.text_for(sample.brief)} for sample in samples]
        chats = [[{"role": "user", "content": list(content)}] for content in zip(parts, texts, strict=True)]
        worth = question.scale.worth
        logprobs = self.llm.next_token_logprobs(
            chats, self._first_tokens(list(worth)), chat_template_kwargs={"enable_thinking": False}
        )
        return logprobs.double().softmax(1) @ torch.tensor(list(worth.values()), dtype=torch.float64)

    def _first_tokens(self, answers: Sequence[str]) -> list[int]:
        ids = [self.llm.encode(answer, add_special_tokens=False)[0] for answer in answers]
        if len(set(ids)) < len(ids):
            raise CheckpointError(f"The judge's first token cannot tell the answers {', '.join(answers)} apart.")
        return ids


def require_vision(vision: VisionSource | None, name: object) -> None:
    if vision is None or vision.spec is None:
        raise CheckpointError(
            f"{name or 'This model'} has no vision tower that we can run, so it cannot judge. A judge is a vision LLM "
            "(Qwen or Cosmos3), a SigLIP or CLIP model, mini-judge, motion or a function."
        )


def _part_of(sample: Sample) -> dict[str, Any]:
    if sample.file is not None:  # The chat then keeps only the frames that the model is shown, within its limits.
        return {"type": "video", "video": sample.file}
    frames = list(sample.video.frames())
    if not sample.is_video:
        return {"type": "image", "image": frames[0]}
    return {"type": "video", "video": {"frames": [frames], "fps": sample.video.fps}}
