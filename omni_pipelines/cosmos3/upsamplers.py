"""Finds the language model that a call's `upsample` argument means, and makes room for it if need be."""

import gc
import os
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

from diffusers.utils.accelerate_utils import apply_forward_hook

from omni_models.llm.models import Cosmos3Reasoner
from omni_pipelines.cosmos3.components import Components
from omni_pipelines.cosmos3.given import opening_frames
from omni_pipelines.cosmos3.upsampling import Upsampler
from omni_pipelines.media.fit import fit
from omni_pipelines.media.read import read_image
from omni_pipelines.text.pipeline import TextPipeline


class Upsamplers:
    """Keeps the one model that it last had to load or build."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[tuple[Any, ...], TextPipeline] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def captions(self, request: Any, components: Components, seeds: Sequence[int], seconds: float | None) -> list[str]:
        choice, prompts, transformer = request.upsample, request.per_sample(request.prompt), components.transformer
        uses_reasoner = choice is True and not components.checkpoint.defaults.upsampler
        if uses_reasoner:
            # The reasoner bypasses the transformer's `forward`, which is where model offload would fetch the weights.
            apply_forward_hook(lambda _: None)(transformer)

        options: dict[str, Any] = {"seeds": seeds, "seconds": seconds}
        for name in ("cancel", "cache_salt"):
            if getattr(request, name) is not None:  # A user's subclass of `Upsampler` may not take it.
                options[name] = getattr(request, name)

        media = _shown_inputs(request, components)

        def captions_by(upsampler: Upsampler) -> list[str]:
            if "media" in signature(upsampler.__call__).parameters:
                return upsampler(prompts, **options, media=media)
            return upsampler(prompts, **options)

        def with_a_new_reasoner() -> list[str]:
            return captions_by(Upsampler(_build(None, components)))

        def with_towers_swapped() -> list[str]:
            with _generation_tower_on_the_host(transformer):
                return with_a_new_reasoner()

        if uses_reasoner and transformer.text_source is not None:
            return components.engine.exclusively(with_towers_swapped)
        if uses_reasoner and request.lora is not None:  # It has this call's adapters, so it is not kept.
            return with_a_new_reasoner()
        return captions_by(self._find(choice, components))

    def _find(self, choice: Any, components: Components) -> Upsampler:
        if isinstance(choice, Upsampler):
            return choice
        if isinstance(choice, TextPipeline):
            return Upsampler(choice)
        if choice is not True and not isinstance(choice, str | os.PathLike):
            raise ValueError(f"`upsample` should be True, a TextPipeline, its name or an Upsampler (got {choice!r}).")
        name = components.checkpoint.defaults.upsampler if choice is True else choice
        key = (name or components.transformer, components.device, _uses_graphs(components))
        with self._lock:
            if key not in self._kept:
                self._kept = {}  # The old model is freed before the new one loads.
                self._kept[key] = _build(name, components)
            return Upsampler(self._kept[key])


def _shown_inputs(request: Any, components: Components) -> list[dict[str, Any]] | None:
    """For each sample, the message part with the frames that it starts from, cropped as they will be."""
    if request.kind == "video":
        clips = opening_frames(request, components.checkpoint)
    else:
        clips = [[fit(read_image(source), request.height, request.width)] for source in request.image or ()]
    parts = [
        {"type": "image", "image": frames[0]}
        if len(frames) == 1
        else {"type": "video", "video": {"frames": [frames], "fps": request.fps}}
        for frames in clips
    ]
    return request.per_sample(parts) if parts else None


def _build(name: Any, components: Components) -> TextPipeline:
    """The model of this name, or without a name the checkpoint's own reasoner."""
    if name:
        llm = TextPipeline.from_pretrained(name, device_map=components.device)
    else:
        reasoner = Cosmos3Reasoner.sharing(components.transformer)
        llm = TextPipeline(reasoner, components.tokenizer.tokenizer, vision=components.vision)
    return llm.enable_cuda_graphs() if _uses_graphs(components) else llm


def _uses_graphs(components: Components) -> bool:
    fixed = components.transformer.fixed
    return fixed is not None and fixed.cuda_graphs and components.device.type == "cuda"


@contextmanager
def _generation_tower_on_the_host(transformer: Any) -> Iterator[None]:
    """Makes room on a GPU for a streamed text tower, which is read in whole to write captions."""
    if transformer.shards is not None:  # Sharded weights already leave enough room.
        yield
        return
    device = transformer.device
    transformer.release_graphs()
    try:
        transformer.gen_layers.to("cpu")
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the text tower while the other comes back.
        raise
    finally:
        gc.collect()
        transformer.gen_layers.to(device)
