"""The one denoising loop. It lets the runs of separate calls share passes of the generation tower.

Each run steps on its own caller's thread: embedding, the step cache, guidance, the scheduler and the callback. Only the
tower, which is nearly all of the work and has no side effects, is shared. So no call can damage another's state.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch, Layers, join_kv, length_of
from omni_models.cosmos3.stack_input import StackInput, merge
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.runtime.precision import autocast_dtype
from omni_pipelines.diffusion.baton import Baton
from omni_pipelines.diffusion.guidance import Velocities
from omni_pipelines.diffusion.lockstep import call_back_together, require_same_run
from omni_pipelines.diffusion.run import Run
from omni_pipelines.diffusion.step_caches.predictor import Stack, Tower
from omni_pipelines.diffusion.turns import Job, Member, Turns
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter

T = TypeVar("T")
_ENGINES: WeakKeyDictionary[Cosmos3VFMTransformer, "Engine"] = WeakKeyDictionary()


class Engine:
    def __init__(self) -> None:
        self.turns = Turns()
        self._baton = Baton()
        # The texts of the last shared pass and their joined K/V, which serves until the set of runs changes.
        self._joined_text: tuple[list[Layers], Layers] | None = None

    @classmethod
    def of(cls, transformer: Cosmos3VFMTransformer) -> "Engine":
        """A transformer has one engine, whichever pipelines use it."""
        return _ENGINES.setdefault(transformer, cls())

    def denoise(self, run: Run, cached_text: Cosmos3StateAdapter) -> list[Tensor]:
        """Steps the run until it is done, and returns its latents."""
        ranks, sampling = run.model.ranks, run.sampling
        if ranks is not None:
            require_same_run(ranks, run)

        try:
            with (
                sampling.timed("denoise"),
                cached_text.pinned(),
                sampling.progress_bar(total=len(run.times)) as progress,
                self.turns.joined() as member,
            ):
                tower = partial(self._run_tower, member, run)
                self._baton.take()
                while not run.done:
                    run.advance(_predict(run, tower, cached_text))
                    progress.update()
                    if sampling.on_step is not None or ranks is not None:
                        self._call_back(member, run)
        finally:
            self._baton.drop()
            self._joined_text = None
        run.require_finite()
        return run.latents

    def exclusively(self, work: Callable[[], T]) -> T:
        """Does `work` as a turn of its own, so that no run uses the generation tower meanwhile."""
        with self.turns.joined() as member:
            return self.turns.run(member, Job(None, tokens=0, key=None), lambda _: [work()])

    def _call_back(self, member: Member, run: Run) -> None:
        self._baton.drop()
        started = time.perf_counter()
        if run.model.ranks is None:
            run.call_back()
        else:
            call_back_together(run.model.ranks, run)
        member.callback_seconds = time.perf_counter() - started
        self._baton.take()

    def _run_tower(self, member: Member, run: Run, inputs: StackInput, own_stack: Stack | None = None) -> Tensor:
        """A run's `Tower`. It blocks until some thread, perhaps this one, has computed these rows."""
        key = _sharing_key(run, inputs) if own_stack is None else None
        job = Job(inputs, len(inputs.hidden_states), key)
        self._baton.drop()
        output = self.turns.run(member, job, partial(self._one_pass, own_stack or run.model._gen_stack))
        self._baton.take()
        run.sampling.stats.steps_shared += job.was_shared
        return output

    def _one_pass(self, stack: Stack, parts: Sequence[StackInput]) -> Sequence[Tensor]:
        if len(parts) == 1:
            return [stack(parts[0])]
        # A fixed order keeps the joined K/V, and a CUDA graph's shape, the same from one pass to the next.
        ordered = sorted(parts, key=lambda part: (len(part.hidden_states), id(part.text[0][0])))
        output = stack(merge(ordered, self._join_texts([part.text for part in ordered])))
        outputs = output.split([len(part.hidden_states) for part in ordered])
        by_part = {id(part): own for part, own in zip(ordered, outputs, strict=True)}
        return [by_part[id(part)] for part in parts]

    def _join_texts(self, texts: list[Layers]) -> Layers:
        last = self._joined_text
        if last is not None and _identities(last[0]) == _identities(texts):
            return last[1]
        self._joined_text = last = None  # The old K/V is freed before the new one is made.
        joined = join_kv(texts)
        self._joined_text = (texts, joined)
        return joined


def _identities(texts: list[Layers]) -> list[int]:
    return [id(text[0][0]) for text in texts]


def _sharing_key(run: Run, inputs: StackInput) -> Hashable:
    """Everything besides the rows that decides what a pass computes, including the state of the calling thread."""
    if run.model.ranks is not None or inputs.has_control_weights:
        return None  # Processes have to agree on every pass, and control weights would slow the others' attention.
    device, adapters = inputs.hidden_states.device, run.request.lora
    return (
        None if adapters is None else frozenset(adapters.items()),
        inputs.quantized_matmuls,
        autocast_dtype(device),
        torch.is_inference_mode_enabled(),
        torch.cuda.current_stream(device) if device.type == "cuda" else None,
    )


def _predict(run: Run, tower: Tower, cached_text: Cosmos3StateAdapter) -> list[Velocities]:
    """A branch's text is looked up just before its first pass and stored after it, so an unused guide costs nothing."""
    branches = run.branches()
    new = {place: branch for place, branch in branches.items() if branch.cache.cached_kv is None}
    for place, branch in new.items():
        cached_text.restore(place, branch)
    found = {text: length_of(kv) for branch in new.values() for text, kv in branch.cache.known.items()}

    velocities = run.predict(list(branches.values()), tower)

    for place, branch in new.items():
        cached_text.capture(place, branch)
    new_texts = {text for branch in new.values() for text in _texts_of(branch)}
    computed = sum(len(text) - found.get(text, 0) for text in new_texts)
    read = sum(len(text) for branch in branches.values() for text in _texts_of(branch))
    run.sampling.stats.text_tokens_computed += computed
    run.sampling.stats.text_tokens_reused += read - computed
    return velocities


def _texts_of(branch: Branch) -> tuple[tuple[int, ...], ...]:
    assert branch.cache.cached_kv is not None
    return branch.cache.cached_kv.texts
