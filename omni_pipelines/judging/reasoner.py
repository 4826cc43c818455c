"""A loaded Cosmos3's own reasoner as a judge, with no second copy of its weights."""

from collections.abc import Sequence

from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.cosmos3.reasoner import room_for_reasoner
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.judging.llm import JUDGES_CACHE, LLMScorer, require_vision
from omni_pipelines.judging.questions import Question
from omni_pipelines.judging.samples import Brief, Sample
from omni_pipelines.text.pipeline import TextPipeline


class ReasonerScorer:
    """It follows the pipeline: its device, its offload and the adapters that are active."""

    def __init__(self, pipeline: Cosmos3Pipeline, questions: Sequence[Question]) -> None:
        require_vision(pipeline._vision, pipeline.name_or_path)
        self.pipeline = pipeline
        self.questions = questions
        self._kept: dict[object, LLMScorer] = {}  # at most one, by its transformer

    def check(self, brief: Brief) -> None:
        for question in self.questions:
            question.text_for(brief)

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        transformer = self.pipeline.transformer
        with transformer.weights_lock.using(), room_for_reasoner(transformer, Engine.of(transformer)):
            scores = self._scorer().scores(samples)
        self.pipeline._free_offloaded_models()
        return scores

    def _scorer(self) -> LLMScorer:
        transformer = self.pipeline.transformer
        if transformer.text_source is not None:  # Its reasoner holds a copy of the streamed tower, so it is not kept.
            self._kept = {}
            return self._build()
        if transformer not in self._kept:
            self._kept = {transformer: self._build()}
        return self._kept[transformer]

    def _build(self) -> LLMScorer:
        llm = TextPipeline.from_pipe(self.pipeline, kv_cache_config=JUDGES_CACHE)
        return LLMScorer(llm, self.questions, owns_cache=True)
