"""Gated DeltaNet, the token mixer that keeps a state of a fixed size in place of K/V."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.config import DecoderConfig, DeltaNetConfig
from omni_models.layers.linear import Activations, Linear, input_quantization, moving_only, project
from omni_models.layers.norms import RMSNorm
from omni_models.layers.sublayer import Sublayer


class RecurrentState(NamedTuple):
    """One layer's pools, and the rows of one forward pass, which updates their slots in place."""

    conv_inputs: Tensor  # [slots, *conv_shape], in the model's dtype
    matrices: Tensor  # float32 [slots, *matrices_shape]
    rows: kernels.StateRows | kernels.FixedStateRows


class CausalConv(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))

    def forward(self, x: Tensor, state: RecurrentState) -> Tensor:
        return kernels.causal_conv(x, self.weight[:, 0], state.conv_inputs, state.rows)


class GatedDeltaNet(Sublayer):
    def __init__(self, config: DecoderConfig, sizes: DeltaNetConfig) -> None:
        super().__init__()
        width, value_width = config.hidden_size, sizes.value_heads * sizes.value_dim
        self.in_proj_qkv = Linear(width, sizes.channels, bias=False)
        self.in_proj_z = Linear(width, value_width, bias=False)
        self.in_proj_b = Linear(width, sizes.value_heads, bias=False)
        self.in_proj_a = Linear(width, sizes.value_heads, bias=False)
        self.conv1d = CausalConv(sizes.channels, sizes.conv_taps)
        self.A_log = nn.Parameter(torch.empty(sizes.value_heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(sizes.value_heads, dtype=torch.float32))
        self.norm = RMSNorm(sizes.value_dim, config.eps)
        self.out_proj = Linear(value_width, width, bias=False)

    @property
    def input_projections(self) -> list[nn.Module]:
        return [self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a]

    def forward(self, x: Activations, state: RecurrentState, out_dtype: torch.dtype | None = None) -> Tensor:
        """x: [tokens, width]."""
        qkv, gate, b, a = project(x, self.input_projections, out_dtype)
        qkv = self.conv1d(qkv, state)
        mixed = kernels.delta_rule(qkv, a, b, self.A_log, self.dt_bias, state.matrices, state.rows)
        normed = self.norm(mixed.flatten(0, 1)).view(gate.shape)
        gated = kernels.gated_silu(gate, normed, input_quantization([self.out_proj]) if out_dtype else None)
        (output,) = project(gated, [self.out_proj], out_dtype)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The decay's two parameters stay float32, since an error in them grows with every token."""

        def convert(tensor: Tensor) -> Tensor:
            is_for_decay = tensor is self.A_log or tensor is self.dt_bias
            return moving_only(fn)(tensor) if is_for_decay else fn(tensor)

        return super()._apply(convert, recurse)
