"""The sparse MLP: a router sends each token to a few of many experts."""

from dataclasses import replace

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.config import DecoderConfig, ExpertsConfig
from omni_models.layers.linear import Linear
from omni_models.layers.mlp import MLP


class Experts(nn.Module):
    """Gated SiLU MLPs, with their weights stacked. No shape depends on the routing, so the host never waits for it."""

    def __init__(self, count: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner_width, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner_width))

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x: [tokens, width]. `chosen` and `shares` are [tokens, per_token]: the experts and their weights."""
        per_token = chosen.shape[1]
        sorted_experts, order = chosen.flatten().sort(stable=True)
        all_experts = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(sorted_experts, all_experts, right=True)

        gate, up = kernels.grouped_linear(x[order // per_token], self.gate_up_proj, ends).chunk(2, 1)
        by_expert = kernels.grouped_linear(kernels.gated_silu(gate, up), self.down_proj, ends)
        # A sum over a token's own rows has a fixed order, which an `index_add` on a GPU would not.
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, (-1, per_token))
        return (by_token * shares[:, :, None]).sum(1)


class SparseMLP(nn.Module):
    def __init__(self, config: DecoderConfig, experts: ExpertsConfig) -> None:
        super().__init__()
        self.per_token = experts.per_token
        self.normalizes_shares = experts.normalizes_shares
        self.gate = Linear(config.hidden_size, experts.count, bias=False)
        self.experts = Experts(experts.count, config.hidden_size, experts.width)
        self.shared_expert = None
        if experts.shared_width:
            self.shared_expert = MLP(replace(config, intermediate_size=experts.shared_width))
            self.shared_expert_gate = Linear(config.hidden_size, 1, bias=False)

    def input_quantization(self) -> None:
        """Experts have no 8-bit matmuls."""

    def forward(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """x: [tokens, width]."""
        shares, chosen = self.gate(x).softmax(1, dtype=torch.float32).topk(self.per_token)
        if self.normalizes_shares:
            shares = shares / shares.sum(1, keepdim=True)
        output = self.experts(x, chosen, shares.to(x.dtype))
        if self.shared_expert is None:
            return output
        return output + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
