"""All that the scores of `Judge.from_pretrained(model)` depend on. A model that is named need not be loaded for it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omni_models.loading.files import HUB_OPTIONS, chosen_dtype, locate
from omni_models.runtime.checksum import checksum
from omni_pipelines.judging.motion import MOTION
from omni_pipelines.judging.questions import read_questions
from omni_pipelines.media.files import json_digest
from omni_pipelines.media.weights import shard_digest
from omni_pipelines.spec.files import PathLike, is_path
from omni_pipelines.text.pipeline import TextPipeline

_FILES = ["config.json", "*processor_config.json", "chat_template.*"]
_FILES += ["model*.safetensors", "transformer/*.safetensors", "vision_encoder/*.safetensors"]


def model_identity(model: Any, ask: str | Sequence[str] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    identity: dict[str, Any] = {"questions": asked(ask)}
    if is_path(model):
        return identity | _named(model, options)
    if isinstance(model, TextPipeline):
        return identity | _loaded_llm(model)
    return identity | _loaded_cosmos3(model)


def asked(ask: str | Sequence[str] | None) -> list[list[str]]:
    return [[question.template, question.scale.instruction] for question in read_questions(ask)]


def _named(name: PathLike, options: Mapping[str, Any]) -> dict[str, Any]:
    if name == MOTION:
        return {"name": MOTION}
    hub_options = {option: options[option] for option in HUB_OPTIONS if option in options}
    folder = locate(name, [], _FILES, **hub_options)
    return {
        "files": _digest(path for pattern in _FILES for path in sorted(folder.glob(pattern))),
        "dtype": str(chosen_dtype(options.get("torch_dtype"), options.get("dtype"))),
        "quantize": options.get("quantize"),
    }


def _loaded_llm(llm: Any) -> dict[str, Any]:
    return {
        "files": _digest(sorted(llm.vision.files().values())),
        "checksum": checksum(llm.model.parameters()),
        "quantize": llm.model.quantization,
        "chat_template": json_digest(llm.tokenizer.chat_template),
    }


def _loaded_cosmos3(pipeline: Any) -> dict[str, Any]:
    transformer = pipeline.transformer
    return {
        "files": _digest(sorted(pipeline._vision.files().values())),
        "weights": pipeline.weights_digest,
        "dtype": str(transformer.dtype),
        "quantize": transformer.quantization,
        "adapters": [[adapter.get("digest"), adapter["weight"]] for adapter in transformer.adapters_in_effect()],
    }


def _digest(paths: Iterable[Path]) -> str:
    return json_digest([shard_digest(path) for path in paths])
