"""RMS norms, alone and fused with the residual add or with RoPE."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.rope import Rope


class Residual(NamedTuple):
    """Hidden states as two terms. The next norm adds them, which saves a kernel launch and a pass over memory."""

    stream: Tensor  # [tokens, width]
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.stream if self.update is None else self.stream + self.update


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(_neutral_weight(width, zero_centered))
        self.eps = eps
        self.zero_centered = zero_centered

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps, None, self.zero_centered)


class AddRMSNorm(RMSNorm):
    def forward(  # type: ignore[override]
        self, x: Residual, quantization: kernels.Quantization = None
    ) -> tuple[Any, Tensor]:
        """Returns the norm of the sum, and the sum."""
        if x.update is None:
            return kernels.rms_norm(x.stream, self.weight, self.eps, quantization, self.zero_centered), x.stream
        return kernels.add_rms_norm(x.update, x.stream, self.weight, self.eps, quantization, self.zero_centered)


class NormRope(nn.Module):
    """The per-head norms and RoPE. It owns the norms' weights, so offload hooks fetch them before the fused op runs."""

    def __init__(self, head_dim: int, eps: float, *, q_norm: bool, k_norm: bool, zero_centered: bool = False) -> None:
        super().__init__()
        self.q_weight = nn.Parameter(_neutral_weight(head_dim, zero_centered)) if q_norm else None
        self.k_weight = nn.Parameter(_neutral_weight(head_dim, zero_centered)) if k_norm else None
        self.eps = eps
        self.zero_centered = zero_centered

    def forward(self, q: Tensor, k: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        return kernels.qk_norm_rope(
            q, k, self.q_weight, self.k_weight, rope.cos, rope.sin, self.eps, self.zero_centered
        )


def _neutral_weight(width: int, zero_centered: bool) -> Tensor:
    return torch.zeros(width) if zero_centered else torch.ones(width)
