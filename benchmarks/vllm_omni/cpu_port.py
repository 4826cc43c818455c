"""Makes vLLM-Omni, which has no CPU platform, importable and runnable on one CPU rank without its server."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch.nn.functional as F

_SERVER_MODULES = (
    "ijson",
    "mistral_common",
    "model_hosting_container_standards",
    "partial_json_parser",
    "pydantic_settings",
    "setproctitle",
    "soundfile",
    "tiktoken",
    "torchaudio",
    "torchvision",
    "uvloop",
    "vllm_omni.entrypoints.openai",
    "watchfiles",
    "xgrammar",
)


class _ServerStubs(MetaPathFinder, Loader):
    """Stands in for the modules that only the server uses."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"{module}.") for module in _SERVER_MODULES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: ModuleType) -> None:
        pass


def import_for_cpu(site: Path) -> None:
    """Call this once, before any import from vLLM-Omni. `site` is where its wheels are unpacked."""
    if not (site / "vllm_omni").is_dir():
        sys.exit(f"vLLM-Omni is not in {site}. `make bench-vllm-omni` installs it.")
    import_module("cache_dit")  # It looks for optional packages, and must not find the stubs.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
    sys.path.append(str(site))
    sys.meta_path.insert(0, stubs := _ServerStubs())
    import_module("vllm_omni.diffusion.models.cosmos3.pipeline_cosmos3")
    sys.meta_path.remove(stubs)
    _use_one_rank()
    _use_torch_ops()


def _use_one_rank() -> None:
    from vllm.distributed import parallel_state as vllm_state
    from vllm_omni.diffusion.distributed import parallel_state as omni_state

    vllm_state._TP = SimpleNamespace(world_size=1, rank_in_group=0)
    omni_state._SP = SimpleNamespace(world_size=1, ulysses_world_size=1, ulysses_rank=0, ulysses_group=None)


def _use_torch_ops() -> None:
    """Selects its SDPA backend and `F.linear`, both of which it also uses on a GPU."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm_omni.diffusion.attention.backends import sdpa
    from vllm_omni.platforms import current_omni_platform

    backend = f"{sdpa.__name__}.SDPABackend"
    current_omni_platform.__class__.get_diffusion_attn_backend_cls = classmethod(lambda *_, **__: backend)
    sdpa.SDPAImpl.forward = sdpa.SDPAImpl.forward_cuda
    # torch's CPU kernel shares K/V heads too. The peer's fallback would copy them, and would break its compiled graph.
    sdpa.can_sdpa_use_fused_gqa = lambda *_: True
    LinearBase.cpu_linear = staticmethod(F.linear)
