"""The ways to change a transformer's weights. Each waits for running calls, and is undone if it fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from diffusers import ModelMixin
from diffusers.loaders import PeftAdapterMixin

from omni_models.layers.sublayer import Sublayer
from omni_models.loading.adapters import merges_undone_on_error, require_fusable
from omni_models.runtime.rollback import deferred_interrupts, restored_on_error
from omni_models.runtime.weights_lock import WeightsLock


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guarded(self: "GuardedWeights", *args: Any, **kwargs: Any) -> Any:
        with self._changing_weights():
            return method(self, *args, **kwargs)

    return guarded


class GuardedWeights(ModelMixin, PeftAdapterMixin):
    """diffusers' model and its adapter methods, under a `weights_lock` that every call holds while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.weights_lock = WeightsLock()

    def release_graphs(self) -> None:
        raise NotImplementedError

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        with self.weights_lock.changing(), restored_on_error(self):
            self.release_graphs()
            yield

    add_adapter = _guarded(PeftAdapterMixin.add_adapter)
    load_lora_adapter = _guarded(PeftAdapterMixin.load_lora_adapter)
    delete_adapters = _guarded(PeftAdapterMixin.delete_adapters)
    unload_lora = _guarded(PeftAdapterMixin.unload_lora)
    set_adapter = _guarded(PeftAdapterMixin.set_adapter)
    set_adapters = _guarded(PeftAdapterMixin.set_adapters)
    enable_adapters = _guarded(PeftAdapterMixin.enable_adapters)
    disable_adapters = _guarded(PeftAdapterMixin.disable_adapters)
    enable_lora = _guarded(PeftAdapterMixin.enable_lora)
    disable_lora = _guarded(PeftAdapterMixin.disable_lora)

    @wraps(ModelMixin.load_state_dict)
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self.weights_lock.changing():  # This is the exception: its writes into the tensors cannot be undone.
            return super().load_state_dict(*args, **kwargs)

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Sequence[str] | None = None
    ) -> None:
        """As in diffusers, except that the result is always checked, before any weight changes."""
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names and list(adapter_names)
        with self.weights_lock.changing():
            require_fusable(self, lora_scale, names)
            with self._merging():
                super().fuse_lora(lora_scale, safe_fusing, names)

    def unfuse_lora(self) -> None:
        with self.weights_lock.changing(), self._merging():
            super().unfuse_lora()

    @contextmanager
    def _merging(self) -> Iterator[None]:
        """Keeping the old weights would double their memory, and undoing a merge rounds. So Ctrl-C has to wait."""
        with deferred_interrupts(), restored_on_error(self, weights=False), merges_undone_on_error(self):
            self.release_graphs()
            yield
            for module in self.modules():
                if isinstance(module, Sublayer):  # peft may have put a merged weight in a tensor of its own.
                    module.pack_weights()
