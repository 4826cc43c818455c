"""Linear layers, and one matmul for several of them that read the same input.

Each keeps its own module and published name, so LoRA, torchao, offload hooks and saving see nothing unusual. On a GPU
their weights are views of one tensor. On a CPU they stay in the checkpoint's memory map, since launches cost nothing.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

import omni_kernels as kernels

Activations = Tensor | kernels.Quantized  # [tokens, width]


class Linear(nn.Linear):
    # What `multiply` takes after x. Each has a row for each output, so several layers' can be concatenated.
    operands = ("weight", "bias")

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight, bias)


class QuantizedLinear(nn.Linear):
    """A layer with 8-bit weights and float32 scales, which `.to(dtype)` leaves as they are.

    Its `forward` takes `out_dtype`. With one, the input is quantized too, unless the op before has done that, and the
    matmul runs in 8 bits and gives that dtype. Without one, the weight is dequantized.
    """

    @property
    def input_quantization(self) -> kernels.Quantization:
        """How the op before this layer can write its input."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: fn(tensor) if tensor is self.bias else moving_only(fn)(tensor), recurse)


class Fp8Linear(QuantizedLinear):
    """As NVIDIA publishes it: E4M3, with one scale for the weight and one static scale for the input."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        self.weight = nn.Parameter(torch.empty(self.weight.shape, dtype=torch.float8_e4m3fn), requires_grad=False)
        self.weight_scale, self.input_scale = (nn.Parameter(torch.ones((), dtype=torch.float32)) for _ in range(2))

    @property
    def input_quantization(self) -> Tensor:
        return self.input_scale

    def forward(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        if out_dtype is not None:
            out = kernels.fp8_linear(x, self.weight, self.input_scale, self.weight_scale, out_dtype)
            return out if self.bias is None else out + self.bias.to(out_dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        scales = self.weight_scale.repeat(self.out_features)
        # Without FP8 matmuls, a GPU has no instructions with which Triton could read the weight either.
        is_native = kernels.has_fp8_matmul(x.device)
        multiply = kernels.scaled_linear if is_native else kernels.scaled_linear.torch_version
        return multiply(x, None, self.weight, scales, bias, x.dtype)


class DynamicLinear(QuantizedLinear):
    """An int8 or FP8 copy of a layer, with a scale for each output. Its input gets a scale for each token."""

    operands = ("weight", "weight_scale", "bias")

    def __init__(self, source: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(source.in_features, source.out_features, bias=False, device="meta")
        values, scales = kernels.quantize_rows.torch_version(source.weight.detach(), dtype)
        self.weight = nn.Parameter(values, requires_grad=False)
        self.weight_scale = nn.Parameter(scales, requires_grad=False)
        self.bias = source.bias
        self.train(source.training)

    @property
    def input_quantization(self) -> torch.dtype | None:
        """A CPU's matmul takes floats, and quantizes them within its own call."""
        return None if self.weight.is_cpu else self.weight.dtype

    def forward(self, x: Activations, out_dtype: torch.dtype | None = None) -> Tensor:
        return self.multiply(x, self.weight, self.weight_scale, self.bias, out_dtype)

    def multiply(
        self, x: Any, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        if bias is not None:
            bias = bias.to(out_dtype or x.dtype)
        if weight.is_cpu and weight.dtype == torch.int8:
            return kernels.int8_linear(x, weight, weight_scale, bias, out_dtype is not None)
        if out_dtype is None:
            return kernels.scaled_linear(x, None, weight, weight_scale, bias, x.dtype)
        values, scales = kernels.quantize_rows(x, weight.dtype) if isinstance(x, Tensor) else x
        return kernels.scaled_linear(values, scales, weight, weight_scale, bias, out_dtype)


def moving_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `.to()` does to a tensor, without its change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move


def project(x: Activations, linears: Sequence[nn.Module], out_dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    """Each layer's result for x: [tokens, width]. After a fused matmul they are strided views of one tensor.

    With `out_dtype`, the layers are quantized ones and multiply in 8 bits.
    """
    options = () if out_dtype is None else (out_dtype,)
    is_on_cpu = isinstance(x, Tensor) and x.is_cpu
    if len(linears) > 1 and not (is_on_cpu or torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling()):
        plain = [_without_merged_adapter(linear) for linear in linears]
        if _can_share_a_matmul(plain) and all(map(is_unhooked, plain)) and (fused := _fused_operands(plain)):
            joined = plain[0].multiply(x, *fused, *options)
            return joined.split_with_sizes([linear.out_features for linear in plain], 1)
    return [linear(x, *options) for linear in linears]


def project_gated(x: Activations, gate: Any, up: Any, out_dtype: torch.dtype | None = None) -> Tensor | None:
    """silu(gate(x)) * up(x) in one op, or None if it takes the modules' own calls. Only a CPU has such an op."""
    gate, up = _without_merged_adapter(gate), _without_merged_adapter(up)
    if not (isinstance(x, Tensor) and x.is_cpu and is_unhooked(gate) and is_unhooked(up)):
        return None
    if type(gate) is type(up) is Linear and type(gate.weight) is type(up.weight) is nn.Parameter:  # not torchao's
        return kernels.gated_linear(x, gate.weight, up.weight)
    if type(gate) is type(up) is DynamicLinear and gate.weight.dtype == torch.int8:
        operands = (gate.weight, gate.weight_scale, up.weight, up.weight_scale)
        return kernels.int8_gated_linear(x, *operands, out_dtype is not None)
    return None


def input_quantization(linears: Sequence[Any]) -> kernels.Quantization:
    """The first layer's, if all can take quantized input. A LoRA needs the input in full precision."""
    if all(isinstance(linear, QuantizedLinear) and is_unhooked(linear) for linear in linears):
        return linears[0].input_quantization
    return None


def pack(linears: Sequence[Any]) -> None:
    """Moves the layers' weights into one tensor, and likewise their scales and biases, if they are on a GPU."""
    bases = [getattr(linear, "base_layer", linear) for linear in linears]
    if len(bases) == 1 or not _can_share_a_matmul(bases):
        return
    if not all(type(base.weight) is nn.Parameter and base.weight.is_cuda for base in bases):
        return
    for name in bases[0].operands:
        parameters = [getattr(base, name) for base in bases]
        if parameters[0] is not None and _as_one(parameters) is None:
            packed = torch.cat([parameter.data for parameter in parameters])
            for parameter, part in zip(parameters, packed.split([len(x) for x in parameters]), strict=True):
                parameter.data = part


def _can_share_a_matmul(linears: Sequence[nn.Module]) -> bool:
    return {type(linear) for linear in linears} in ({Linear}, {DynamicLinear})


def _without_merged_adapter(linear: Any) -> Any:
    is_merged = vars(linear).get("merged_adapters") and not linear.disable_adapters
    return linear.base_layer if is_merged and is_unhooked(linear) else linear


def is_unhooked(module: nn.Module) -> bool:
    """Whether nothing is lost if the module is not called. Offloads replace `forward` on the instance."""
    hooks_on_all = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return not (hooks_on_all or "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


def _fused_operands(linears: Sequence[Any]) -> list[Tensor | None] | None:
    """Looked up on every call, since anyone may replace a weight."""
    operands: list[Tensor | None] = []
    for name in linears[0].operands:
        parts = [getattr(linear, name) for linear in linears]
        if parts[0] is None:
            operands.append(None)
        elif (joined := _as_one(parts)) is not None:
            operands.append(joined)
        else:
            return None
    return operands


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """Their concatenation as a view, if they follow each other in one storage."""
    if not all(type(part) is nn.Parameter and part.is_contiguous() for part in parts):
        return None
    first, last = parts[0], parts[-1]
    if first.untyped_storage() is not last.untyped_storage():
        return None
    if any(before.data_ptr() + before.nbytes != after.data_ptr() for before, after in pairwise(parts)):
        return None
    return first.as_strided((sum(part.shape[0] for part in parts), *first.shape[1:]), first.stride())
