"""SigLIP and CLIP as judges, through transformers: how well an image and its prompt match."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel, AutoProcessor

from omni_models.loading.files import HUB_OPTIONS, CheckpointError, chosen_dtype, locate
from omni_pipelines.judging.samples import Brief, Sample, as_pil
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.prompts import json_object

_MODEL_TYPES = ("siglip", "siglip2", "clip")
_FILES = ["*.json", "*.model", "merges.txt", "model*.safetensors"]
_FRAMES = 8  # of a video


def is_contrastive(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in _MODEL_TYPES


class ContrastiveScorer:
    """SigLIP's probability of a match, or CLIP's cosine similarity. A sample runs alone, so no batch changes it."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor
        self._tokenizing = threading.Lock()  # A call changes the tokenizer's padding.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.processor)

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device_map: str | torch.device | None = None,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        **hub_options: Any,
    ) -> Self:
        if unknown := hub_options.keys() - set(HUB_OPTIONS):
            raise ArgumentError("The judge {} takes no `{}`.", name, min(unknown))
        folder = locate(name, _FILES, **hub_options)
        try:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except ImportError:  # transformers' own message does not name our extra.
            require("sentencepiece", "siglip")
            require("google.protobuf", "siglip")
            raise
        chosen = chosen_dtype(torch_dtype, dtype) or torch.float32
        model, loading = AutoModel.from_pretrained(
            folder, dtype=chosen, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):  # transformers would leave them random.
            raise CheckpointError(f"{name} lacks {len(missing)} weights, such as {missing[0]}.")
        return cls(model.to(device_map), processor)

    def check(self, brief: Brief) -> None:
        if not _words_of(brief.prompt):
            raise ArgumentError("This `judge` compares a sample with its prompt, and the prompt is empty.")

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        with torch.inference_mode(), torch.autocast(self.model.device.type, enabled=False):
            return torch.stack([self._score(sample) for sample in samples]).tolist()

    def _score(self, sample: Sample) -> Tensor:
        images = [as_pil(frame) for frame in sample.spaced_frames(_FRAMES)]
        inputs = self._inputs(images, sample.brief.prompt).to(self.model.device, self.model.dtype)
        logit = self.model(**inputs).logits_per_image.float().mean()  # over frames and pieces of the prompt
        if self.model.config.model_type == "clip":
            return logit / self.model.logit_scale.exp().float().squeeze()
        return logit.cpu().double().sigmoid()  # In float32, all good matches would tie at 1.

    def _inputs(self, images: list[Image.Image], prompt: str) -> Any:
        length = self.model.config.text_config.max_position_embeddings
        with self._tokenizing:
            # These models were trained on lower case, and SigLIP on padded texts. It reads its last position.
            texts = list(self._pieces(_words_of(prompt.lower()), length))
            return self.processor(
                text=texts, images=images, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )

    def _pieces(self, words: list[str], length: int) -> Iterator[str]:
        """A caption is far longer than the model's 64 or 77 tokens. It is halved until the pieces fit."""
        text = " ".join(words)
        if len(text) == 1 or len(self.processor.tokenizer(text, verbose=False)["input_ids"]) <= length:
            yield text
        elif len(words) > 1:
            yield from self._pieces(words[: len(words) // 2], length)
            yield from self._pieces(words[len(words) // 2 :], length)
        else:  # Chinese has no spaces.
            yield from self._pieces([text[: len(text) // 2], text[len(text) // 2 :]], length)


def _words_of(prompt: str) -> list[str]:
    """Of a JSON caption, only the words in its values."""
    caption = json_object(prompt)
    return " ".join(_texts_in(prompt if caption is None else caption)).split()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
