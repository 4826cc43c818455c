import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def activation_kernel(x_ptr, up_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if up_ptr is not None:
        out = x * tl.sigmoid(x) * tl.load(up_ptr + offsets, inside, 0.0).to(tl.float32)
    else:
        out = tl.where(x < 0, 0.0, x * x)  # unlike `maximum`, this lets a NaN through
    tl.store(out_ptr + offsets, out, inside)


def _launch(x: Tensor, up: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    activation_kernel[(triton.cdiv(x.numel(), _BLOCK),)](x, up, out, x.numel(), BLOCK=_BLOCK, num_warps=8)
    return out


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return _launch(gate.contiguous(), up.contiguous())


def relu_squared(x: Tensor) -> Tensor:
    return _launch(x.contiguous(), None)
