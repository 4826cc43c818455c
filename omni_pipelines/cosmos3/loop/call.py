"""The state of one call. The pipeline holds none, which is why threads can share it."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni_models import Branch, Segment
from omni_models.memory import is_out_of_memory
from omni_models.ranks import Ranks
from omni_pipelines.caches.settings import Choice, to_json
from omni_pipelines.cosmos3.inputs.prompts import Shot, format_negative, format_prompt
from omni_pipelines.cosmos3.inputs.recipes import find_recipe
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.schedule import start_scheduler
from omni_pipelines.cosmos3.results.outputs import Stats

if TYPE_CHECKING:
    from omni_pipelines.cosmos3.base import Cosmos3Pipeline
    from omni_pipelines.cosmos3.inputs.upsampling import Upsampler

R = TypeVar("R", bound=Request, covariant=True)


class Call(Generic[R]):
    def __init__(self, shared: "Cosmos3Pipeline", request: R, step_cache: Choice | None) -> None:
        self.step_cache = step_cache
        self.request, self.recipe = request, find_recipe(request.recipe)
        self.stats = Stats(approximate_attention=shared.transformer.approximate_attention)
        self.device: torch.device = shared._execution_device
        self.chat = shared._input_processor()
        self.captions: list[str] | None = None
        # Callbacks get this copy, so diffusers' idioms (`pipe._interrupt = True`) reach only their own call.
        self.pipeline = copy.copy(shared)
        self.pipeline.__dict__.update(_in_call=True, _interrupt=False, _guidance_scale=request.guidance_scale)
        self._template = shared.scheduler

        self.seeds: list[int] | None = None
        self.generator = request.generator
        if self.generator is None:
            seed = _random_seed(shared.transformer.ranks) if request.seed is None else request.seed
            self.seeds = seed if isinstance(seed, list) else list(range(seed, seed + request.batch))
            self.generator = [torch.Generator().manual_seed(seed) for seed in self.seeds]

    def use_captions(self, upsampler: "Upsampler") -> None:
        """Each sample gets a caption by its own seed, so it is the same alone and in any batch."""
        request, generators = self.request, self.generator if isinstance(self.generator, list) else [self.generator]
        seeds = request.per_sample([generator.initial_seed() % 2**63 for generator in generators])
        seconds = request.num_frames / request.fps if request.kind == "video" else None  # type: ignore[attr-defined]
        self.captions = upsampler(request.per_sample(request.prompt), seeds=seeds, seconds=seconds)
        self.request = request.model_copy(update={"prompt": self.captions, "copies": 1})

    def new_scheduler(self) -> SchedulerMixin:
        request, native_grid = self.request, self.pipeline.config.use_native_flow_schedule
        if self.recipe.native_grid:
            native_grid |= request.flow_shift != "scheduler"
        elif request.kind == "transfer":
            native_grid = False  # diffusers' transfer takes no notice of the checkpoint's flag
        return start_scheduler(self._template, request.num_inference_steps, request.flow_shift, native_grid=native_grid)

    def noise(self, shape: Sequence[int], given: Tensor | None, name: str = "latents") -> Tensor:
        """Float32 [batch, *shape]: the caller's tensor if there is one, else a fresh draw."""
        full = (self.request.batch, *shape)
        if given is None:
            return randn_tensor(full, self.generator, self.device, torch.float32)
        if given.shape != full:
            raise ValueError(f"`{name}` should have the shape {list(full)} for this call (got {list(given.shape)}).")
        return given.to(self.device, torch.float32)

    def branch(self, texts: list[str], system_prompt: str, segments: Sequence[Segment]) -> Branch:
        """Tokenize one text, or one per prompt. The ids stay on the host, where a cache miss reads them."""
        opening = [{"role": "system", "content": system_prompt}] if self.request.use_system_prompt else []
        closing = [self.chat.tokenizer.eos_token_id, self.chat.control_ids["<|vision_start|>"]]
        encoded = {
            text: self.chat.encode_chat([*opening, {"role": "user", "content": text}]) + closing for text in set(texts)
        }
        ids = pad_sequence([torch.tensor(encoded[text]) for text in self.request.per_sample(texts)], True, -1)
        return Branch(ids.clamp(min=0), ids >= 0, tuple(segments))

    def branches(self, shot: Shot, segments: Sequence[Segment]) -> tuple[Branch, Branch]:
        """The prompts' branch and the negative prompts', worded as the recipe says."""
        wanted = [format_prompt(text, shot, self.recipe) for text in self.request.prompt]
        stated = getattr(self.request, "add_negative_template", True)
        negative_shot = shot if stated else replace(shot, states_resolution=False, states_duration=False)
        unwanted = [format_negative(text, negative_shot, self.recipe) for text in self.request.negative_prompt]
        return self.branch(wanted, shot.system_prompt, segments), self.branch(unwanted, shot.system_prompt, segments)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                error.add_note(f"Out of memory in the phase {phase!r}. Try a smaller size or batch, or `low_memory`.")
            raise
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.stats.seconds[phase] = self.stats.seconds.get(phase, 0.0) + time.perf_counter() - started

    def record(self) -> dict[str, Any]:
        """The fields that every output carries."""
        request = self.request
        seeds = self.seeds if self.seeds and request.latents is None else [None] * request.batch
        shared = request.model_dump(exclude=request.unsaved, exclude_none=True, by_alias=True)
        samples = zip(
            request.per_sample(request.prompt), request.per_sample(request.negative_prompt), seeds, strict=True
        )
        settings = [
            {"prompt": text, "negative_prompt": negative, "seed": seed, **request.inputs_of(index), **shared}
            for index, (text, negative, seed) in enumerate(samples)
        ]
        origin = {"model": self.pipeline.name_or_path, "cache": self.step_cache and to_json(self.step_cache)}
        return {"seeds": seeds, "settings": settings, "stats": self.stats, "captions": self.captions, **origin}


def _random_seed(ranks: Ranks | None) -> int:
    own = int(torch.randint(2**31, ()))
    return int(ranks.first_ranks([own])[0]) if ranks else own
