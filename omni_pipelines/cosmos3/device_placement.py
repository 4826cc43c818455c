"""Where and how each component runs."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import accelerate
import torch
from diffusers import DiffusionPipeline

from omni_models.cosmos3 import residency
from omni_models.runtime.memory import free_bytes, is_offloaded
from omni_models.runtime.rollback import dtype_among, moved_wholly
from omni_pipelines.cosmos3.auto_placement import AutoPlacement
from omni_pipelines.cosmos3.ways import Way
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.scheduler import DEFAULT_MAX_TOKENS
from omni_pipelines.spec.errors import ArgumentError

PLACED = ("transformer", "vae", "sound_tokenizer")


class DevicePlacement(DiffusionPipeline):
    """diffusers' ways to move and offload a pipeline, with those that do not go together refused."""

    # Our VAE code reads weights directly, so hooks on single layers would never fetch them.
    _exclude_from_cpu_offload = ["vae", "sound_tokenizer", "safety_checker"]
    model_cpu_offload_seq = "transformer->vae->sound_tokenizer"

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> Self:
        """Compile the generation transformer, for every pipeline that shares it. The next call does the work.

        One compiled layer serves every prompt and size, until the dtype or the set of adapters changes. Calls with
        `control_weights`, `lora` or a chosen attention backend are not compiled or replayed, and warn of that.

        Args:
            cuda_graphs: On a GPU, replay it as a graph for small inputs, where launch overhead dominates.
            options: For `torch.compile`.
        """
        self._require_no_offload("compile")
        self.transformer.compile(cuda_graphs=cuda_graphs, **options)
        return self

    def enable_cuda_graphs(self) -> Self:
        """On a GPU, replay the generation transformer and the upsampler as graphs, without compiling.

        It pays for small inputs, where launch overhead dominates, and holds for all pipelines on this transformer.
        A graph covers samples of under 1,024 media tokens, and each new mix of sizes records one. With `parallel`, it
        goes with split guidance, but not with split tokens or sharded weights.
        """
        self._require_no_offload("cuda_graphs")
        self.transformer.enable_cuda_graphs()
        return self

    def _require_no_offload(self, feature: str) -> None:
        if self.is_offloaded:
            raise ArgumentError(
                "`{}` does not go with an offload, whose weights keep moving. `low_memory` does.", feature
            )

    def enable_pass_sharing(self, max_tokens: int = DEFAULT_MAX_TOKENS) -> Self:
        """Let calls from several threads share forward passes, as they do by default.

        It holds for every pipeline that shares the transformer. Calls share only if they have the same `lora` and
        autocast state, and never with cache-dit, `control_weights` or `parallel`.

        Args:
            max_tokens: The most media tokens in a shared forward pass. A call that has more by itself runs alone.
        """
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, numbers.Integral) or max_tokens < 1:
            raise ArgumentError("`max_tokens` should be a whole number of at least 1 (got {!r}).", max_tokens)
        Engine.of(self.transformer).scheduler.max_tokens = int(max_tokens)
        return self

    def disable_pass_sharing(self) -> Self:
        """Give each call forward passes of its own, so that not even its rounding depends on other calls."""
        Engine.of(self.transformer).scheduler.max_tokens = 0
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As in diffusers, once the running calls have ended. If one component fails to move, all stay as they were."""
        modules = [part for part in self.components.values() if isinstance(part, torch.nn.Module)]
        dtype = dtype_among(*args, *kwargs.values())
        with self.transformer.weights_lock.changing(), ExitStack() as stack:
            if self.placement is not None and _names_another_device(self.device, *args, kwargs.get("device")):
                self._upsamplers.drop_reasoner()
                residency.release_towers(self.transformer)  # The next call brings in what fits there.
            stack.enter_context(moved_wholly(*modules, dtype=dtype))
            if not hasattr(self, "_offload_device"):  # Model offload comes through here after every call.
                self.sessions.clear()  # Its K/V would never be served again, but would hold the old device's memory.
            without_checker: Any = copy.copy(self)
            vars(without_checker)["safety_checker"] = None  # NVIDIA's guardrail fails on faces in bfloat16.
            DiffusionPipeline.to(without_checker, *args, **kwargs)
            if isinstance(self.safety_checker, torch.nn.Module):
                self.safety_checker.to(self.vae.device)
        return self

    def enable_model_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._require_movable()
        with self.transformer.weights_lock.changing():
            super().enable_model_cpu_offload(*args, **kwargs)

    def enable_sequential_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._require_resident()
        with self.transformer.weights_lock.changing():
            if not str(kwargs.get("device")).startswith("cpu"):
                super().enable_sequential_cpu_offload(*args, **kwargs)
                return
            # diffusers would ask for "cpu:0", on which accelerate's hooks turn parameters into plain tensors.
            self.remove_all_hooks()
            accelerate.cpu_offload(self.transformer, torch.device("cpu"), offload_buffers=True)

    def enable_group_offload(
        self, *args: Any, exclude_modules: str | Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        """As in diffusers, for the transformer. The VAE and `sound_tokenizer` stay on the device."""
        self._require_resident()
        excluded = [exclude_modules] if isinstance(exclude_modules, str) else list(exclude_modules or ())
        present = [name for name in self._exclude_from_cpu_offload if isinstance(getattr(self, name), torch.nn.Module)]
        with self.transformer.weights_lock.changing():
            super().enable_group_offload(*args, exclude_modules=[*excluded, *present], **kwargs)

    def _require_movable(self) -> None:
        if self.placement is not None:
            raise ArgumentError("With `device_map` auto the weights move as needed, so an offload has nothing to do.")
        if self.transformer.graph_runner or self.transformer.ranks:
            raise ArgumentError(
                "An offload does not go with `compile`, `cuda_graphs` or `parallel`. `low_memory` does."
            )

    def _require_resident(self) -> None:
        self._require_movable()
        if self.transformer.text_source is not None:
            raise ArgumentError("This offload streams both towers itself, so load the model without `low_memory`.")

    @property
    def placement(self) -> Way | None:
        """What `device_map="auto"` chose for the last call, or at first for the default one."""
        placement = AutoPlacement.of(self.transformer)
        return placement.way if placement else None

    @property
    def is_offloaded(self) -> bool:
        return is_offloaded(self.transformer)

    @property
    def execution_device(self) -> torch.device:
        """Where calls compute. Under an offload, `device` is where the weights wait."""
        # diffusers finds it by walking every module of every component, which would slow each call.
        return super()._execution_device if self.is_offloaded else self.device

    _execution_device = execution_device

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.dtype


def _names_another_device(current: torch.device, *arguments: Any) -> bool:
    named = [argument for argument in arguments if isinstance(argument, str | int | torch.device)]
    return any(torch.empty(0, device=device).device != current for device in named)


def devices_for(device_map: Any) -> dict[str, torch.device]:
    """The device of each component that `device_map` places."""
    if device_map == "balanced":
        return _balanced_devices()
    given = device_map if isinstance(device_map, Mapping) else dict.fromkeys(PLACED, device_map)
    if given.keys() <= set(PLACED):
        with suppress(RuntimeError, TypeError):  # These are torch's errors for something that names no device.
            return {name: torch.device(device) for name, device in given.items() if device is not None}
    raise ArgumentError(
        "`device_map` should be one device such as 'cuda', 'auto', 'balanced', or a dict from {} to a device "
        "(got {!r}).",
        ", ".join(PLACED),
        device_map,
    )


def _balanced_devices() -> dict[str, torch.device]:
    """As in diffusers, the transformer gets the emptiest GPU, and the rest get the next one if there is one."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpus.sort(key=free_bytes, reverse=True)
    first = gpus[0] if gpus else torch.device("cpu")
    second = gpus[1] if len(gpus) > 1 else first
    return dict.fromkeys(PLACED, second) | {"transformer": first}
