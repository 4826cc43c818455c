"""The floor: the arithmetic that a job cannot avoid, at the best matrix-product rate that this machine shows."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import omni_kernels
from omni_models.cosmos3.config import Cosmos3Config


@torch.no_grad()
def matmul_rate(device: str, dtype: torch.dtype) -> float:
    """FLOP/s: the best of several large products, through torch's default library and through ours."""
    side = 2048 if device == "cpu" else 8192
    x, weight = torch.randn(2, side, side, device=device, dtype=dtype)

    def seconds(product: Callable[[], torch.Tensor]) -> float:
        started = time.perf_counter()
        product()[0, 0].item()
        return time.perf_counter() - started

    products = [partial(linear, x, weight) for linear in (F.linear, omni_kernels.linear)]
    return 2 * side**3 / min(seconds(product) for product in products * 5)


def denoising_flops(config: Cosmos3Config, text_lengths: Sequence[int], media_tokens: int, steps: int) -> float:
    """The text tower once for each branch, then the generation tower on every step."""
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    mlp = (2 if config.is_edge else 3) * config.intermediate_size
    per_token, per_pair, layers = (
        2 * config.hidden_size * (2 * queries + 2 * keys + mlp),
        4 * queries,
        config.num_hidden_layers,
    )
    total = 0.0
    for text in text_lengths:
        total += (layers - 1) * text * (per_token + per_pair * text / 2) + text * 4 * config.hidden_size * keys
        total += steps * layers * media_tokens * (per_token + per_pair * (text + media_tokens))
    return total


def counted_flops(job: Callable[[], object]) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()
