"""The dense MLP: gated SiLU, or relu² without a gate."""

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.config import DecoderConfig
from omni_models.layers.linear import Activations, Fp8Linear, Linear, input_quantization, project, project_gated
from omni_models.layers.sublayer import Sublayer


class MLP(Sublayer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        linear = Fp8Linear if config.fp8 else Linear
        width, inner_width = config.hidden_size, config.intermediate_size
        self.gate_proj = linear(width, inner_width, bias=False) if config.gated else None
        self.up_proj = linear(width, inner_width, bias=False)
        self.down_proj = linear(inner_width, width, bias=False)

    @property
    def input_projections(self) -> list[nn.Module]:
        return [self.up_proj] if self.gate_proj is None else [self.gate_proj, self.up_proj]

    def forward(self, x: Activations, out_dtype: torch.dtype | None = None) -> Tensor:
        """x: [tokens, width]."""
        (output,) = project(self._activations(x, out_dtype), [self.down_proj], out_dtype)
        return output

    def _activations(self, x: Activations, out_dtype: torch.dtype | None) -> Activations:
        quantization = input_quantization([self.down_proj]) if out_dtype else None
        if self.gate_proj is None:
            (up,) = project(x, [self.up_proj], out_dtype)
            return kernels.relu_squared(up, quantization)
        if quantization is None and (fused := project_gated(x, self.gate_proj, self.up_proj, out_dtype)) is not None:
            return fused
        gate, up = project(x, [self.gate_proj, self.up_proj], out_dtype)
        return kernels.gated_silu(gate, up, quantization)
