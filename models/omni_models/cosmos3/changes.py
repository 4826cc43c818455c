"""A model whose weights change only between calls, and are put back if the change fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from diffusers import ModelMixin

from omni_models.runtime.rollback import restored_on_error
from omni_models.runtime.weights_lock import WeightsLock


class GuardedWeights(ModelMixin):
    """diffusers' model, under a `weights_lock` that every call holds while it runs."""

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

    @wraps(ModelMixin.load_state_dict)
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self.weights_lock.changing():  # This is the exception: its writes into the tensors cannot be undone.
            return super().load_state_dict(*args, **kwargs)
