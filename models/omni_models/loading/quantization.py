"""What `quantize` does to a decoder layer: 8-bit weights alone through torchao, or 8-bit matmuls of our own."""

import torch
from torch import nn

import omni_kernels as kernels
from omni_models.layers.decoder import DecoderLayer
from omni_models.layers.linear import DynamicLinear

WEIGHT_ONLY = {"int8": "Int8WeightOnlyConfig", "fp8": "Float8WeightOnlyConfig"}  # torchao's names
DYNAMIC = {"int8-dynamic": torch.int8, "fp8-dynamic": torch.float8_e4m3fn}
QUANTIZATIONS = (*WEIGHT_ONLY, *DYNAMIC)


def require_known(kind: str | None) -> None:
    if kind not in (None, *QUANTIZATIONS):
        raise ValueError(f"`quantize` should be one of {', '.join(QUANTIZATIONS)} (got {kind!r}).")


def require_matmul(kind: str | None, device: torch.device | None) -> None:
    """Raises if the device cannot multiply in this format. Without a device, any GPU of this machine will do."""
    if kind != "fp8-dynamic":
        return
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if not any(map(kernels.has_fp8_matmul, [device] if device else gpus)):
        raise ValueError(
            f"`quantize` cannot be fp8-dynamic on {device or 'this machine'}: FP8 matmuls need an NVIDIA GPU of "
            "compute capability 8.9 or more. int8-dynamic runs everywhere."
        )


def quantize_layer(layer: DecoderLayer, kind: str) -> None:
    for weight in layer.parameters():
        if weight.ndim != 2:  # These are not quantized, and would keep the whole file's memory map alive.
            weight.data = weight.data.clone()
    if kind in DYNAMIC:
        _quantize_dynamically(layer, DYNAMIC[kind])
        return

    from torchao import quantization

    # By default torchao would change the compiler's settings for the whole process.
    quantization.quantize_(layer, getattr(quantization, WEIGHT_ONLY[kind])(set_inductor_config=False))


def _quantize_dynamically(layer: DecoderLayer, dtype: torch.dtype) -> None:
    for sublayer in layer.mixer, layer.mlp:
        for name, child in list(sublayer.named_children()):
            if isinstance(child, nn.Linear):
                sublayer.register_module(name, DynamicLinear(child, dtype))
        sublayer.shares_input_scale = True
