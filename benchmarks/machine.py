"""Names the machine, since every ratio depends on its CPU."""

import platform
from pathlib import Path

import torch

from omni_kernels import is_emulated

_MATMUL_FLAGS = ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_bf16")


def describe_machine() -> str:
    return f"{_cpu_name()}, torch {torch.__version__}, threads: {torch.get_num_threads()}"


def fastest_peer_dtype() -> torch.dtype:
    """Without bfloat16 instructions torch emulates that type, and beating an emulation would prove nothing."""
    return torch.float32 if is_emulated(torch.bfloat16, torch.device("cpu")) else torch.bfloat16


def _cpu_name() -> str:
    """A virtual machine often hides the model's name, so this also gives its numbers and its matmul instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "cpu family" not in fields:
        return platform.processor() or platform.machine()
    flags = [flag for flag in _MATMUL_FLAGS if flag in fields["flags"].split()]
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}; {' '.join(flags)})"
