"""Chooses the scorer for a model, by its name or its config."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_models.loading.files import HUB_OPTIONS, locate, read_optional_json
from omni_pipelines.cosmos3.pipeline import Cosmos3Pipeline
from omni_pipelines.judging.contrastive import ContrastiveScorer, is_contrastive
from omni_pipelines.judging.llm import LLMScorer
from omni_pipelines.judging.mini.scorer import MiniScorer
from omni_pipelines.judging.motion import MOTION, MotionScorer
from omni_pipelines.judging.questions import Question, read_questions
from omni_pipelines.judging.reasoner import ReasonerScorer
from omni_pipelines.judging.samples import Scorer
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path
from omni_pipelines.text.pipeline import TextPipeline


def scorer_for(model: Any, ask: str | Sequence[str] | None, options: Mapping[str, Any]) -> Scorer:
    if not is_path(model):
        return _scorer_of_loaded(model, read_questions(ask), options)
    if model == MOTION:
        _require_unused(model, ask, options)
        return MotionScorer()

    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    folder = locate(model, [], ["config.json"], **hub_options)
    config = read_optional_json(folder / "config.json")
    if config.get("model_type") == MiniScorer.model_type:
        _require_unused(model, ask, options)
        return MiniScorer(folder)
    if is_contrastive(config):
        _require_unused(model, ask, {})
        return ContrastiveScorer.from_pretrained(model, **options)
    return LLMScorer.from_pretrained(model, read_questions(ask), options)


def _scorer_of_loaded(model: Any, questions: Sequence[Question], options: Mapping[str, Any]) -> Scorer:
    if not isinstance(model, TextPipeline | Cosmos3Pipeline):
        raise ArgumentError(
            "`model` should be a name, a folder, a TextPipeline or a Cosmos3 pipeline (got {}). A function is a judge "
            "as it is.",
            shown(model),
        )
    if options:
        raise ArgumentError("A judge uses a loaded model as it is, so it takes no `{}`.", min(options))
    if isinstance(model, TextPipeline):
        return LLMScorer(model, questions, owns_cache=False)
    return ReasonerScorer(model, questions)


def _require_unused(model: Any, ask: object, options: Mapping[str, Any]) -> None:
    """`device_map` is allowed, so that one program can load any judge. A judge without a network needs no GPU."""
    if ask is not None:
        raise ArgumentError("`ask` is for a vision LLM, and the judge {} takes no question.", model)
    if unused := options.keys() - {"device_map"}:
        raise ArgumentError("The judge {} has no network, so it takes no `{}`.", model, min(unused))
