"""The dense MLP: gated SiLU, or relu² without a gate."""

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.config import DecoderConfig
from omni_models.layers.linear import Activations, Fp8Linear, Linear, input_quantization, project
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
        projected = project(x, self.input_projections, out_dtype)
        quantization = input_quantization([self.down_proj]) if out_dtype else None
        if self.gate_proj is None:
            inner = kernels.relu_squared(projected[0], quantization)
        else:
            inner = kernels.gated_silu(projected[0], projected[1], quantization)
        (output,) = project(inner, [self.down_proj], out_dtype)
        return output
