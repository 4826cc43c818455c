"""The dense MLP: gated SiLU, or relu² without a gate."""

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.config import DecoderConfig
from omni_models.layers.linear import Fp8Linear, Linear, fp8_input_scale, project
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

    def forward(self, x: Tensor, fp8_result: torch.dtype | None = None) -> Tensor:
        """x: [tokens, width]."""
        projected = project(x, self.input_projections, fp8_result)
        inner_scale = fp8_input_scale([self.down_proj]) if fp8_result else None
        if self.gate_proj is None:
            inner = kernels.relu_squared(projected[0], inner_scale)
        else:
            inner = kernels.gated_silu(projected[0], projected[1], inner_scale)
        (output,) = project(inner, [self.down_proj], fp8_result)
        return output
