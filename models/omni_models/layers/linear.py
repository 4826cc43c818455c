"""Linear layers, and one product for several of them that read the same input.

Each keeps its own module and published name, so LoRA, torchao, offload hooks and saving see nothing unusual. On a GPU
their weights are views of one tensor. On a CPU they stay in the checkpoint's memory map, since launches cost nothing.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

import omni_kernels as kernels


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class Fp8Linear(nn.Linear):
    """As NVIDIA publishes it: E4M3 with one scale for the weight and one for the input. `.to(dtype)` leaves it so."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        self.weight = nn.Parameter(torch.empty(self.weight.shape, dtype=torch.float8_e4m3fn), requires_grad=False)
        self.weight_scale, self.input_scale = (nn.Parameter(torch.ones((), dtype=torch.float32)) for _ in range(2))

    def forward(self, x: Tensor, fp8_result: torch.dtype | None = None) -> Tensor:
        """With `fp8_result`, the product runs in FP8 and gives that dtype. Without, the weight is dequantized."""
        if fp8_result is not None:
            out = kernels.fp8_linear(x, self.weight, self.input_scale, self.weight_scale, fp8_result)
            return out if self.bias is None else out + self.bias.to(fp8_result)
        weight = self.weight.float().mul_(self.weight_scale).to(x.dtype)
        return kernels.linear(x, weight, None if self.bias is None else self.bias.to(x.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(moving_only(fn), recurse)


def moving_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `.to()` does to a tensor, without its change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move


def project(x: Tensor, linears: Sequence[nn.Module], fp8_result: torch.dtype | None = None) -> Sequence[Tensor]:
    """Each layer's result for x: [tokens, width]. After a fused product they are strided views of one tensor."""
    if fp8_result is not None:
        return [linear(x, fp8_result) for linear in linears]
    if len(linears) > 1 and not (x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling()):
        plain = [_without_merged_adapter(linear) for linear in linears]
        if all(_is_plain(linear, Linear) for linear in plain) and (fused := _fused_parameters(plain)):
            return kernels.linear(x, *fused).split([linear.out_features for linear in plain], 1)
    return [linear(x) for linear in linears]


def fp8_input_scale(linears: Sequence[Any]) -> Tensor | None:
    """The first layer's input scale, if all can take FP8 input. A LoRA needs the input in full precision."""
    return linears[0].input_scale if all(_is_plain(linear, Fp8Linear) for linear in linears) else None


def pack(linears: Sequence[Any]) -> None:
    """Moves the layers' weights into one tensor, and their biases into another, if they are on a GPU."""
    bases = [getattr(linear, "base_layer", linear) for linear in linears]
    if not all(type(base) is Linear and type(base.weight) is nn.Parameter and base.weight.is_cuda for base in bases):
        return
    for parameters in ([base.weight for base in bases], [base.bias for base in bases if base.bias is not None]):
        if len(parameters) > 1 and _as_one(parameters) is None:
            packed = torch.cat([parameter.data for parameter in parameters])
            for parameter, part in zip(parameters, packed.split([len(x) for x in parameters]), strict=True):
                parameter.data = part


def _without_merged_adapter(linear: Any) -> Any:
    is_merged = vars(linear).get("merged_adapters") and not linear.disable_adapters
    return linear.base_layer if is_merged and _is_plain(linear, type(linear)) else linear


def _is_plain(linear: nn.Module, kind: type) -> bool:
    """Whether nothing is lost if the module is not called. Offloads replace `forward` on the instance."""
    is_hooked = "forward" in vars(linear) or linear._forward_hooks or linear._forward_pre_hooks
    return type(linear) is kind and not is_hooked


def _fused_parameters(linears: Sequence[Linear]) -> tuple[Tensor, Tensor | None] | None:
    """Looked up on every call, since anyone may replace a weight."""
    if (weight := _as_one([linear.weight for linear in linears])) is None:
        return None
    if linears[0].bias is None:
        return weight, None
    bias = _as_one([linear.bias for linear in linears])
    return None if bias is None else (weight, bias)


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
