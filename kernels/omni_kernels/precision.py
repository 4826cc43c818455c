"""Which number formats a device has in hardware."""

import torch

from omni_kernels.cpu.interface import FEW_ROWS

_CPU_HAS = {
    torch.bfloat16: torch.cpu._is_avx512_bf16_supported(),
    torch.float16: torch.cpu._is_amx_fp16_supported(),
}
_CPU = torch.cpu.get_capabilities()
_HAS_AMX = bool(_CPU.get("amx_bf16"))
# Without AMX, Intel's cores multiply bfloat16 at about 60% of their float32 rate. AMD's are faster in bfloat16.
_HAS_SLOW_BFLOAT16 = "Intel" in _CPU.get("cpu_name", "") and not _HAS_AMX
_WIDENING_MIN_ROWS = 64  # With fewer, the conversion costs more than the faster matmul saves.


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Such a CPU multiplies half-precision matrices several times more slowly than float32 ones."""
    return device.type == "cpu" and not _CPU_HAS.get(dtype, True)


def is_faster_in_float32(x: torch.Tensor) -> bool:
    """Whether a matmul with x, which is [..., rows, width], gains from converting both operands."""
    if is_emulated(x.dtype, x.device):
        return True
    return x.is_cpu and x.dtype == torch.bfloat16 and _HAS_SLOW_BFLOAT16 and x.shape[:-1].numel() >= _WIDENING_MIN_ROWS


def is_faster_with_amx(x: torch.Tensor) -> bool:
    """Whether torch multiplies x, which is [..., rows, width], on Intel's matrix units. Our kernels do not."""
    return _HAS_AMX and x.dtype == torch.bfloat16 and x.shape[:-1].numel() > FEW_ROWS


def has_fp8_matmul(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
