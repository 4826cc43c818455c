"""Makes `cache_dit.enable_cache(pipe)` work, without importing cache-dit for the many programs that never use it."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

_ADAPTER_MODULE = "omni_pipelines.diffusion.step_caches.dbcache"  # Importing it registers our transformer.


@cache
def register_with_cache_dit() -> None:
    """Registers now if the program has imported cache-dit, and otherwise as soon as it does."""
    if "cache_dit" in sys.modules:
        import_module(_ADAPTER_MODULE)
    elif find_spec("cache_dit") is not None:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "cache_dit" else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        import_module(_ADAPTER_MODULE)
