"""What `torch.cuda` answers for the pretend GPUs."""

import ctypes
import subprocess
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
import torch.utils._device

from tests.pretend_cuda import memory, streams

# A CPU build of torch cannot index a CUDA tensor unless some device guard is registered, and only C++ can do that.
_GUARD_SOURCE = """
#include <c10/core/impl/FakeGuardImpl.h>
using Guard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, new Guard());
"""


class _Thread(threading.local):
    device = 0


_thread = _Thread()


def install():
    load_cpp(_GUARD_SOURCE)
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, answer)
    torch.backends.cuda.can_use_cudnn_attention = _can_fuse_attention(torch.backends.cuda.cudnn_sdp_enabled)
    torch.backends.cuda.can_use_flash_attention = _can_fuse_attention(torch.backends.cuda.flash_sdp_enabled)
    _allow_pinning()


def load_cpp(code):
    root = Path(torch.__file__).parent
    with TemporaryDirectory() as folder:
        source, library = Path(folder, "guard.cpp"), Path(folder, "guard.so")
        source.write_text(code)
        linking = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-shared", "-fPIC"]
        subprocess.run(["g++", "-std=c++20", f"-I{root / 'include'}", source, *linking, "-o", library], check=True)
        ctypes.CDLL(str(library))


def _can_fuse_attention(is_enabled):
    return lambda params: is_enabled() and params.query.is_cuda and params.query.dtype != torch.float32


def _allow_pinning():
    empty = torch.empty
    torch.utils._device._device_constructors()  # `with torch.device(...)` looks the real `empty` up once.

    def maybe_pinned(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        return memory.pin(tensor) if pin_memory else tensor

    torch.empty = maybe_pinned
    torch.Tensor.pin_memory = lambda tensor: memory.pin(tensor.clone())
    torch.Tensor.is_pinned = memory.is_pinned


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _thread.device if index is None else index


def _card(device=None):
    return memory.CARDS[_index(device)]


@contextmanager
def _use_device(device):
    previous, _thread.device = _thread.device, _index(device)
    try:
        yield
    finally:
        _thread.device = previous


def _reset_peak(device=None):
    _card(device).peak = _card(device).allocated


def _set_memory_fraction(fraction, device=None):
    _card(device).total = int(fraction * memory.Card.total)


def _set_sync_debug_mode(mode):
    streams.LOG.waiting_is_an_error = mode == "error"


def _properties(device=None):
    return SimpleNamespace(name="Pretend GPU", major=9, minor=0, total_memory=_card(device).total)


_ANSWERS = {
    "_lazy_init": lambda: None,
    "is_available": lambda: True,
    "is_bf16_supported": lambda *_, **__: True,
    "device_count": lambda: len(memory.CARDS),
    "current_device": _index,
    "device": _use_device,
    "device_of": lambda tensor: _use_device(tensor.device) if tensor.is_cuda else nullcontext(),
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_properties": _properties,
    "mem_get_info": lambda device=None: (_card(device).total - _card(device).allocated, _card(device).total),
    "memory_allocated": lambda device=None: _card(device).allocated,
    "memory_reserved": lambda device=None: _card(device).allocated,
    "max_memory_allocated": lambda device=None: _card(device).peak,
    "reset_peak_memory_stats": _reset_peak,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "set_per_process_memory_fraction": _set_memory_fraction,
    "empty_cache": lambda: None,
    "Stream": streams.Stream,
    "stream": streams.use_stream,
    "current_stream": streams.current_stream,
    "synchronize": streams.synchronize_device,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "CUDAGraph": streams.Graph,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: streams.current_stream().graph is not None,
}
