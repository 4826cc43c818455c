"""Networks and checkpoint reading. Modules hold weights, never the state of a request."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from omni_models.runtime.import_noise import silence_torchao_import

if TYPE_CHECKING:
    from omni_models.cosmos3.inputs import Branch, Segment, TextCache
    from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
    from omni_models.loading.files import CheckpointError
    from omni_models.runtime.ranks import Parallelism

silence_torchao_import()

__all__ = ["Branch", "CheckpointError", "Cosmos3VFMTransformer", "Parallelism", "Segment", "TextCache"]

# Each name is imported on first use, so that a language model does not wait for diffusers to load.
_MODULES = {
    "Branch": "cosmos3.inputs",
    "CheckpointError": "loading.files",
    "Cosmos3VFMTransformer": "cosmos3.transformer",
    "Parallelism": "runtime.ranks",
    "Segment": "cosmos3.inputs",
    "TextCache": "cosmos3.inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
