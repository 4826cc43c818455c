"""Where and how each component runs."""

import gc
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline

from omni_models.memory import free_bytes, is_offloaded

PLACED = ("transformer", "vae", "sound_tokenizer")


class PlacedPipeline(DiffusionPipeline):
    """diffusers' ways to move and offload a pipeline, with those that do not go together refused."""

    _exclude_from_cpu_offload = ["vae", "sound_tokenizer", "safety_checker"]  # we read their weights past any hook
    model_cpu_offload_seq = "transformer->vae->sound_tokenizer"

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> Self:
        """Compile the generation tower, for every pipeline that shares it. The next call does the work.

        Args:
            cuda_graphs: On a GPU, replay the tower as a graph for pictures and short clips, which launches bound.
            options: For `torch.compile`.
        """
        self._require_no_offload("`compile`")
        self.transformer.compile(cuda_graphs=cuda_graphs, **options)
        return self

    def enable_cuda_graphs(self) -> Self:
        """On a GPU, replay the generation tower and the upsampler as graphs, without compiling.

        It holds for every pipeline that shares the transformer. Pictures and short clips gain, which launches bound.
        """
        self._require_no_offload("`cuda_graphs`")
        self.transformer.enable_cuda_graphs()
        return self

    def _require_no_offload(self, feature: str) -> None:
        if is_offloaded(self.transformer):
            raise ValueError(f"{feature} does not go with an offload, whose weights keep moving. `low_memory` does.")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        if not hasattr(self, "_offload_device"):  # model offload comes by here after every call
            self.sessions.clear()  # it would never be served again, but it would hold the old device's memory
        return super().to(*args, **kwargs)

    def enable_model_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._require_movable()
        super().enable_model_cpu_offload(*args, **kwargs)

    def enable_sequential_cpu_offload(self, *args: Any, **kwargs: Any) -> None:
        self._require_resident()
        super().enable_sequential_cpu_offload(*args, **kwargs)

    def enable_group_offload(
        self, *args: Any, exclude_modules: str | Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        """As in diffusers, for the transformer. The VAE and the sound tokenizer stay on the device."""
        self._require_resident()
        excluded = [exclude_modules] if isinstance(exclude_modules, str) else list(exclude_modules or ())
        present = [name for name in self._exclude_from_cpu_offload if isinstance(getattr(self, name), torch.nn.Module)]
        super().enable_group_offload(*args, exclude_modules=[*excluded, *present], **kwargs)

    def _require_movable(self) -> None:
        if self.transformer.fixed or self.transformer.ranks:
            raise ValueError("An offload does not go with `compile`, `cuda_graphs` or `parallel`. `low_memory` does.")

    def _require_resident(self) -> None:
        self._require_movable()
        if self.transformer.text_source is not None:
            raise ValueError("This offload streams both towers itself, so load the model without `low_memory`.")

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.dtype


def devices_for(device_map: Any) -> dict[str, torch.device]:
    """By component. "balanced" gives the transformer the emptiest GPU to itself, as in diffusers."""
    if device_map == "balanced":
        gpus = sorted((torch.device("cuda", n) for n in range(torch.cuda.device_count())), key=free_bytes, reverse=True)
        first, second = (*gpus, *gpus, "cpu", "cpu")[:2]
        device_map = dict.fromkeys(PLACED, second) | {"transformer": first}
    try:
        given = device_map if isinstance(device_map, Mapping) else dict.fromkeys(PLACED, device_map)
        if given.keys() <= set(PLACED):
            return {name: torch.device(device) for name, device in given.items() if device is not None}
    except (RuntimeError, TypeError):
        pass
    raise ValueError(
        f"`device_map` should be one device such as 'cuda', 'balanced', or a dict from {', '.join(PLACED)} to a "
        f"device (got {device_map!r})."
    )


@contextmanager
def generation_tower_aside(transformer: Any) -> Iterator[None]:
    """Makes room on a GPU for a streamed text tower, while that writes a caption."""
    device = transformer.device
    if transformer.shards is not None:  # it is a fraction of itself already
        yield
        return
    transformer.release_graphs()
    transformer.gen_layers.to("cpu")
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # which would hold the text tower while the other comes back
        raise
    finally:
        gc.collect()
        transformer.gen_layers.to(device)
