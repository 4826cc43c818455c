"""`device_map="auto"`. Before each phase of a call, as many weights are made resident as its budget leaves room for."""

import sys
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from tqdm import tqdm

from omni_models.cosmos3 import residency
from omni_models.cosmos3.checkpoint import TEXT_PARTS
from omni_models.cosmos3.inputs import Branch, real_texts
from omni_models.llm.models import Cosmos3Reasoner
from omni_models.loading.adapters import adapter_names
from omni_models.runtime import memory
from omni_models.runtime.streaming import is_streamed, stored_bytes
from omni_pipelines.cosmos3.context import Room
from omni_pipelines.cosmos3.demand import Demand, DemandModel, Weights
from omni_pipelines.cosmos3.memory import CAPTION_TOKENS, require_room_for_reasoner, usable_bytes
from omni_pipelines.cosmos3.plan import Plan, Workload
from omni_pipelines.cosmos3.ways import LAYERS_IN_FLIGHT, DoesNotFitError, Way, denoising_bytes, fastest_way
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import gib, parse_bytes
from omni_pipelines.spec.requests import Request

_CANCEL_CHECK_SECONDS = 0.1
_TEMPLATE_TOKENS = 64  # the system prompt, and the sentences on size and duration
_PLACEMENTS: WeakKeyDictionary[nn.Module, "AutoPlacement"] = WeakKeyDictionary()


class Limits(NamedTuple):
    """What `max_memory` says."""

    device: torch.device
    device_bytes: int | None = None  # Without a limit, whatever is free may be used.
    pinned_bytes: int | None = None

    @classmethod
    def read(cls, max_memory: Any) -> "Limits":
        """As in diffusers, a device that is not named is not used. Of several GPUs, that with the most room is."""
        if max_memory is None:
            gpus = range(torch.cuda.device_count())
            max_memory = dict.fromkeys(gpus or [memory.best_device()])
        if not isinstance(max_memory, Mapping) or not max_memory:
            raise ArgumentError("`max_memory` should be a dict such as {} (got {!r}).", "{0: '12GiB'}", max_memory)
        caps = {_named_device(key): None if size is None else parse_bytes(size) for key, size in max_memory.items()}
        host = torch.device("cpu")
        devices = [device for device in caps if device != host] or [host]
        device = max(devices, key=lambda one: usable_bytes(memory.free_bytes(one), caps[one]))
        return cls(device, caps[device], caps.get(host))


def _named_device(key: Any) -> torch.device:
    present = {"cpu": torch.device("cpu")}
    if memory.best_device().type == "mps":
        present["mps"] = torch.device("mps", 0)
    for index in range(torch.cuda.device_count()):
        present[str(index)] = present[f"cuda:{index}"] = torch.device("cuda", index)
    if torch.cuda.is_available():
        present["cuda"] = torch.device("cuda", torch.cuda.current_device())
    for name, device in present.items():
        if str(key) in (name, str(device)):
            return device
    names = ", ".join(sorted(set(map(str, present.values()))))
    raise ArgumentError("`max_memory` names {!r}, but this machine has {}.", key, names)


def demand_model_of(pipeline: Any) -> DemandModel:
    transformer, vae, sound = pipeline.transformer, pipeline.vae, pipeline.sound_tokenizer
    return DemandModel(
        checkpoint=pipeline.checkpoint,
        spec=transformer.spec,
        vae_config=vae.config,
        vae_values=sum(weight.numel() for weight in vae.parameters()),
        dtype=transformer.dtype,
        vae_dtype=vae.dtype,
        device=pipeline.execution_device,
        sound_config=sound.config if sound else None,
        unloaded_sound_bytes=sound.num_parameters() * sound.dtype.itemsize if _is_deferred(sound) else 0,
        is_quantized=transformer.has_quantized_weights,
        has_adapters=bool(adapter_names(transformer)),
        is_compiled=transformer.compiled is not None,
        has_fixed_buffers=transformer.graph_runner is not None,
    )


def _has_to_keep_text(pipeline: Any) -> bool:
    """Releasing the text tower frees nothing while a reasoner shares it. The upsampler's can be built again."""
    transformer = pipeline.transformer
    if transformer.text_source is not None:
        return False
    pipeline._upsamplers.drop_reasoner()
    return Cosmos3Reasoner.is_sharing(transformer)


def _likely_text_tokens(request: Request) -> int:
    """Before the texts are worded and tokenized. It errs on the long side for English and JSON."""
    texts = {str(text) for text in (*request.prompt, *request.negative_prompt)}
    captions = request.batch * CAPTION_TOKENS if getattr(request, "upsample", None) else 0
    return captions + sum(_TEMPLATE_TOKENS + len(text.encode(errors="replace")) // 3 for text in texts)


def _is_deferred(sound_tokenizer: Any) -> bool:
    return getattr(sound_tokenizer, "is_deferred", False)


@dataclass(eq=False, kw_only=True)
class _Share:
    """What one user of the model takes of the budget."""

    held: int = 0  # bytes, in its present phase
    most: int = 0  # bytes, in its largest phase
    may_wait_for_others: bool = True  # as a call may in its callback


@dataclass(eq=False, kw_only=True)
class _Claim(_Share, Room):
    placement: "AutoPlacement"
    pipeline: Any
    workload: Workload
    only_vae: bool = False
    phase: str | None = None
    cached_text: int = field(init=False)  # bytes, before the call has added its own

    def __post_init__(self) -> None:
        self.cached_text = self.pipeline.sessions.nbytes

    def enter(self, phase: str) -> None:
        self.placement.arrange(self, phase)

    def note_texts(self, branches: Sequence[Branch]) -> None:
        tokens = sum(len(text) for branch in branches for text in set(real_texts(branch)))
        self.workload = self.workload._replace(text_tokens=tokens)


class AutoPlacement:
    """A transformer has one, whichever pipelines use it. It holds no weights, so it does not keep them alive."""

    def __init__(self, limits: Limits, *, may_keep_text: bool) -> None:
        self.way: Way | None = None  # of the last call
        self._limits, self._may_keep_text = limits, may_keep_text
        self._free_at_start = memory.free_bytes(limits.device)
        self.budget = usable_bytes(self._free_at_start, limits.device_bytes)
        self._claims: set[_Share] = set()
        self._changed = threading.Condition()
        self._measured: tuple[Hashable, Weights, DemandModel] | None = None
        self._announced: set[str] = set()

    @staticmethod
    def of(transformer: nn.Module) -> "AutoPlacement | None":
        return _PLACEMENTS.get(transformer)

    def start(self, pipeline: Any, usual: Workload) -> None:
        """Takes over a pipeline whose towers are empty, and arranges them for the usual call."""
        _PLACEMENTS[pipeline.transformer] = self
        pipeline.transformer.stream.max_pinned_bytes = self._limits.pinned_bytes
        claim = _Claim(placement=self, pipeline=pipeline, workload=usual)
        way = self._way_for(claim)
        self._apply(pipeline, way, way.resident_layers, may_load_text=True)
        self._announce(pipeline, way, "its default call")

    @contextmanager
    def calling(self, pipeline: Any, plan: Plan[Any]) -> Iterator[Room]:
        """Refuses a call that cannot fit, and holds back one that does not fit beside those that are running."""
        request = plan.request
        workload = plan.workload._replace(text_tokens=_likely_text_tokens(request))
        claim = _Claim(placement=self, pipeline=pipeline, workload=workload)
        claim.may_wait_for_others = request.callback_on_step_end is not None
        try:
            with self._changed:
                weights, _ = self._measure(pipeline)
                demand = self._demand(claim)
                claim.most = demand.most(tiled=True) - demand.lasting
                in_flight = LAYERS_IN_FLIGHT * max(weights.layer, weights.text_layer)
                while self._has_to_wait(claim, shared=weights.fixed + in_flight + demand.lasting):
                    request.stop_if_cancelled()
                    self._changed.wait(_CANCEL_CHECK_SECONDS)
                self._claims.add(claim)
                claim.note_texts([])  # Their real lengths are known when denoising starts.
                self._measure_budget(claim)
                self._require_fit(claim)
                if getattr(request, "upsample", None) is True and not plan.checkpoint.defaults.upsampler:
                    require_room_for_reasoner(weights, self.budget)
            claim.enter("prepare")
            yield claim
        finally:
            self._drop(claim)

    @contextmanager
    def using(self, pipeline: Any, workload: Workload, phase: str) -> Iterator[Room]:
        """For a single phase outside a call, which may come from a call's callback and so never waits."""
        Engine.of(pipeline.transformer).require_outside_step()  # Another call may hold our lock until the step ends.
        claim = _Claim(placement=self, pipeline=pipeline, workload=workload, only_vae=phase != "denoise")
        try:
            self._claims.add(claim)
            claim.enter(phase)
            yield claim
        finally:
            self._drop(claim)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For a block that fills the device for a while. Calls that start meanwhile do not remeasure the budget."""
        share = _Share()
        try:
            self._claims.add(share)
            yield
        finally:
            self._claims.discard(share)

    def arrange(self, claim: _Claim, phase: str) -> None:
        """Moves the weights for a phase. Only denoising loads layers; the other phases may release some."""
        pipeline, transformer = claim.pipeline, claim.pipeline.transformer
        if Engine.of(transformer).frame_stores:  # An open world would take a change of residency for new weights.
            return
        with self._changed:
            if claim.phase in (None, "upsample"):  # Later, the call's own tensors would pass for other programs'.
                self._measure_budget(claim)
            claim.phase, is_alone = phase, self._claims == {claim}
            weights, demand = self._measure(pipeline)[0], self._demand(claim)
            way = self._way_for(claim)
            resident = residency.resident_layers(transformer)
            if phase == "denoise" or claim.workload.stored_frames:
                if is_alone:
                    self._require_fit(claim)
                claim.held = denoising_bytes(weights, demand, streams_layers=True)
                self._apply(pipeline, way, way.resident_layers, may_load_text=is_alone)
                self._announce(pipeline, way, "this call")
            elif phase == "decode":
                claim.held = demand.tiled_decode if way.tiled else demand.decode
                claim.tiled = way.tiled
                self._apply(pipeline, way, min(resident, way.layers_in_decode))
            elif phase == "upsample" and way.streams_text:  # A language model of any size may be loaded now.
                self._apply(pipeline, way, 0)
            else:
                claim.held = demand.encode
                self._apply(pipeline, way, min(resident, way.layers_in_encode))

    def _apply(self, pipeline: Any, way: Way, layers: int, *, may_load_text: bool = False) -> None:
        transformer = pipeline.transformer
        weights, _ = self._measure(pipeline)
        if not weights.layers:  # Streaming them would save nothing.
            layers = len(transformer.gen_layers)
        has_text = transformer.text_source is None
        releases_text = has_text and way.streams_text
        loads_text = may_load_text and not has_text and not way.streams_text
        if not (releases_text or loads_text or layers != residency.resident_layers(transformer)):
            return
        with Engine.of(transformer).paused():
            if releases_text:
                residency.release_text_tower(transformer)
            residency.keep_layers(transformer, layers)
            if loads_text:
                residency.load_text_tower(transformer)

    def _way_for(self, claim: _Claim, budget: int | None = None) -> Way:
        if budget is None:
            budget = self.budget - sum(other.held for other in self._claims.copy() - {claim})
        weights, _ = self._measure(claim.pipeline)
        demand = self._demand(claim)
        way = fastest_way(weights, demand, budget, may_keep_text=self._may_keep_text)
        if way.streams_text and _has_to_keep_text(claim.pipeline):
            with_text = weights._replace(fixed=weights.fixed + weights.text_tower, text_tower=0, text_layer=0)
            return fastest_way(with_text, demand, budget, may_keep_text=False)
        return way

    def _demand(self, claim: _Claim) -> Demand:
        _, model = self._measure(claim.pipeline)
        sessions = claim.pipeline.sessions
        if not claim.only_vae:
            return model.demand(claim.workload, claim.cached_text, sessions.max_bytes)
        return model.coding(claim.workload)._replace(lasting=min(2 * sessions.nbytes, sessions.max_bytes))

    def _require_fit(self, claim: _Claim) -> None:
        if (needed := self._way_for(claim, self.budget).peak) <= self.budget:
            return
        weights, model = self._measure(claim.pipeline)
        quantized = None
        if model.device.type == "cuda" and not model.is_quantized:
            in_8_bits = weights._replace(layer=weights.layer // model.dtype.itemsize)
            demand = replace(model, is_quantized=True).demand(claim.workload, 0, claim.pipeline.sessions.max_bytes)
            quantized = fastest_way(in_8_bits, demand, self.budget, may_keep_text=False).peak
        raise DoesNotFitError(needed, self.budget, quantized if quantized and quantized <= self.budget else None)

    def _has_to_wait(self, claim: _Claim, shared: int) -> bool:
        """It waits only for calls that end by themselves."""
        running = self._claims.copy()
        fits = shared + claim.most + sum(other.most for other in running) <= self.budget
        return not fits and not all(other.may_wait_for_others for other in running)

    def _drop(self, claim: _Share) -> None:
        self._claims.discard(claim)
        with self._changed:
            self._changed.notify_all()

    def _measure(self, pipeline: Any) -> tuple[Weights, DemandModel]:
        transformer, sound = pipeline.transformer, pipeline.sound_tokenizer
        others = [pipeline.vae, None if _is_deferred(sound) else sound, pipeline.safety_checker]
        state = (transformer.weights_lock.changes, id(transformer.graph_runner), *map(id, others))
        if self._measured is None or self._measured[0] != state:
            unstreamable: tuple[str, ...] = ()
            if transformer.quantization and transformer.device.type != "cuda":  # They would wait in the same memory.
                unstreamable = ("gen_layers.", *(TEXT_PARTS if self._may_keep_text else ()))
            modules = [module for module in others if isinstance(module, nn.Module)]
            weights = Weights.of(transformer, modules, lambda _, weight: stored_bytes(weight), unstreamable)
            self._measured = (state, weights, demand_model_of(pipeline))
        return self._measured[1:]

    def _measure_budget(self, claim: _Claim) -> None:
        """Other programs take and free a GPU's memory. That shows only while no other call runs."""
        if self._claims != {claim}:
            return
        transformer = claim.pipeline.transformer
        device = transformer.device
        cap = self._limits.device_bytes if device == self._limits.device else None
        if device.type == "cuda":
            weights, _ = self._measure(claim.pipeline)
            ours = weights.fixed + residency.resident_layers(transformer) * weights.layer
            ours += claim.pipeline.sessions.nbytes + (0 if is_streamed(transformer.norm) else weights.text_tower)
            self.budget = usable_bytes(memory.free_bytes(device) + ours, cap)
        else:  # The host counts mapped weights as free, so it is measured only without them.
            free = self._free_at_start if device == self._limits.device else memory.free_bytes(device)
            self.budget = usable_bytes(free, cap)

    def _announce(self, pipeline: Any, way: Way, call: str) -> None:
        """Each way is announced once."""
        self.way = way
        if str(way) in self._announced:
            return
        self._announced.add(str(way))
        where = f"on {pipeline.device} in {str(pipeline.dtype).removeprefix('torch.')}"
        need = f"{call} needs about {gib(way.peak)}, and there is room for {gib(self.budget)}"
        tqdm.write(f"omni: running {where}, {way}: {need}", file=sys.stderr)  # A progress bar may be showing.
