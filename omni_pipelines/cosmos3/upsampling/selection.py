"""Finds the language model that a call's `upsample` argument means, and makes room for it if need be."""

import gc
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from omni_models.llm.models import Cosmos3Reasoner
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.cosmos3.reasoner import room_for_reasoner
from omni_pipelines.cosmos3.upsampling.upsampler import Upsampler
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike
from omni_pipelines.text.pipeline import TextPipeline


class Upsamplers:
    """Keeps the one model that it last had to load or build."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[tuple[Any, ...], TextPipeline] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def drop_reasoner(self) -> None:
        """Lets go of the text tower, if that is what it keeps."""
        if any(isinstance(source, nn.Module) for source, *_ in list(self._kept)):
            self._kept = {}
            gc.collect()

    def upsampled(self, plan: Plan[Any], context: CallContext) -> Plan[Any]:
        """The plan with a caption for each sample. It follows that sample's seed, so it is the same in any batch."""
        request, generator = plan.request, context.noise.generator
        generators = request.per_sample(generator if isinstance(generator, list) else [generator])
        seeds = [generator.initial_seed() % 2**63 for generator in generators]
        if request.upsample_seed is not None:
            seeds = [request.upsample_seed] * len(seeds)
        with context.timed("upsample"):
            captions = self._captions(plan, context, seeds)
        return replace(plan, request=request.model_copy(update={"prompt": captions, "copies": 1}))

    def _captions(self, plan: Plan[Any], context: CallContext, seeds: Sequence[int]) -> list[str]:
        request, transformer = plan.request, context.transformer
        choice, prompts = request.upsample, request.per_sample(request.prompt)
        seconds = request.num_frames / request.fps if request.kind == "video" else None
        options = {"seeds": seeds, "seconds": seconds, "cancel": request.cancel, "cache_salt": request.cache_salt}
        options["media"] = _shown_inputs(plan)

        uses_reasoner = choice is True and not context.checkpoint.defaults.upsampler
        if not uses_reasoner:
            return self._find(choice, context)(prompts, **options)
        with room_for_reasoner(transformer, context.engine):
            # A reasoner that holds a streamed tower, or has this call's adapters, is not kept.
            if transformer.text_source is not None or request.lora is not None:
                return Upsampler(_build(None, context))(prompts, **options)
            return self._find(choice, context)(prompts, **options)

    def _find(self, choice: object, context: CallContext) -> Upsampler:
        if isinstance(choice, Upsampler):
            return choice
        if isinstance(choice, TextPipeline):
            return Upsampler(choice)
        if choice is not True and not isinstance(choice, str | os.PathLike):
            raise ArgumentError(
                "`upsample` should be True, a TextPipeline, its name or an Upsampler (got {!r}).", choice
            )
        name = context.checkpoint.defaults.upsampler if choice is True else choice
        key = (name or context.transformer, context.device, _uses_graphs(context))
        with self._lock:
            if (llm := self._kept.get(key)) is None:  # It is read once, since `drop_reasoner` takes no lock.
                self._kept = {}  # The old model is freed before the new one loads.
                llm = self._kept[key] = _build(name, context)
            return Upsampler(llm)


def _shown_inputs(plan: Plan[Any]) -> list[dict[str, Any]] | None:
    """For each sample, the message part with the frames that it starts from, cropped as they will be."""
    request = plan.request
    parts = [
        {"type": "image", "image": frames[0]}
        if len(frames) == 1
        else {"type": "video", "video": {"frames": [frames], "fps": request.fps}}
        for frames in plan.opening_frames()
    ]
    return request.per_sample(parts) if parts else None


def _build(name: PathLike | None, context: CallContext) -> TextPipeline:
    """The model of this name, or without a name the checkpoint's own reasoner."""
    if name:
        llm = TextPipeline.from_pretrained(name, device_map=context.device)
    else:
        reasoner = Cosmos3Reasoner.sharing(context.transformer)
        llm = TextPipeline(reasoner, context.tokenizer.tokenizer, vision=context.vision)
    return llm.enable_cuda_graphs() if _uses_graphs(context) else llm


def _uses_graphs(context: CallContext) -> bool:
    runner = context.transformer.graph_runner
    return runner is not None and runner.cuda_graphs and context.device.type == "cuda"
