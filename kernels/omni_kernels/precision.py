"""Which number formats a device has in hardware."""

import torch

_CPU_HAS = {
    torch.bfloat16: torch.cpu._is_avx512_bf16_supported(),
    torch.float16: torch.cpu._is_amx_fp16_supported(),
}


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Such a CPU multiplies half-precision matrices several times more slowly than float32 ones."""
    return device.type == "cpu" and not _CPU_HAS.get(dtype, True)


def has_fp8_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
