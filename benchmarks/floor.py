"""The floor: the arithmetic that a job cannot avoid, at the best matrix-product rate that this machine shows."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import omni_kernels
from omni_models.cosmos3.config import Cosmos3Config
from omni_pipelines.apps.comparison import TOLERANCES, Comparison, timed


class Rate:
    """FLOP/s. A shared machine's speed drifts, so it is sampled before every timed call."""

    def __init__(self, device: str, dtype: torch.dtype, side: int = 2048) -> None:
        self.dtype, self.side = dtype, side
        self.x, self.weight = torch.randn(2, self.side, self.side, device=device, dtype=dtype)
        self.samples: list[float] = []

    def sample(self) -> None:
        """The best of several large products, through torch's default library and through ours."""
        products = [partial(self._corner, linear) for linear in (F.linear, omni_kernels.linear)]
        self.samples.append(2 * self.side**3 / min(timed(product)[1] for product in products * 5))

    def _corner(self, linear: Callable[..., torch.Tensor]) -> torch.Tensor:
        return linear(self.x, self.weight)[0, 0]


@dataclass(frozen=True)
class Measured:
    comparison: Comparison
    flops: float
    rate: Rate

    @property
    def floor(self) -> float:
        return self.flops / statistics.median(self.rate.samples)

    @property
    def agrees(self) -> bool:
        return self.comparison.error <= TOLERANCES[self.rate.dtype]

    def __str__(self) -> str:
        rates = f"{min(self.rate.samples) / 1e9:.0f} to {max(self.rate.samples) / 1e9:.0f} GFLOP/s"
        share = self.floor / statistics.median(self.comparison.ours)
        return f"{self.comparison}; floor {self.floor:.3g} s at {rates}, and we run at {share:.0%} of it"


def denoising_flops(config: Cosmos3Config, text_lengths: Sequence[int], media_tokens: int, steps: int) -> float:
    """The text tower once for each branch, then the generation tower on every step."""
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    mlp = (2 if config.is_edge else 3) * config.intermediate_size
    per_token = 2 * config.hidden_size * (2 * queries + 2 * keys + mlp)
    per_pair, layers = 4 * queries, config.num_hidden_layers
    total = 0.0
    for text in text_lengths:
        total += (layers - 1) * text * (per_token + per_pair * text / 2) + text * 4 * config.hidden_size * keys
        total += steps * layers * media_tokens * (per_token + per_pair * (text + media_tokens))
    return total


def counted_flops(job: Callable[[], object]) -> float:
    """The counter sees only torch's operators, so the convolutions take their torch version."""
    without_native = mock.patch.object(omni_kernels.convolution, "uses_native", False)
    with torch.no_grad(), without_native, FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()
