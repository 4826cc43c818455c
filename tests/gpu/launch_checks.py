"""Launches and host waits in a step of Nano. A narrow model of the same depth launches the same kernels."""

from functools import cache

import pytest
import torch

from benchmarks import configs
from benchmarks.gpu.nano import quantized_copy
from benchmarks.models import OFFLINE_TOKENIZER, build_pair, load_tokenizer
from tests.gpu import pretend_only
from tests.pretend_cuda.streams import LOG

pytestmark = pretend_only

NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"head_dim": 16, "rope_axes_dim": [4, 2, 2]}


@cache
def narrow_nano(quantize):
    tokenizer = load_tokenizer(OFFLINE_TOKENIZER)
    pair = build_pair(configs.NANO | NARROW, configs.SMALL_VAE, tokenizer, "cuda", torch.bfloat16)
    return quantized_copy(pair.ours, quantize) if quantize else pair.ours


class StopError(Exception):
    pass


@pytest.mark.parametrize(
    ("side", "cuda_graphs", "quantize", "most"),
    [
        (256, False, None, 360),
        (1024, False, None, 450),
        (256, True, None, 60),
        (256, False, "fp8-dynamic", 396),
        (256, False, "int8-dynamic", 396),
    ],
    ids=["64 tokens", "1,024 tokens", "64 tokens, graphs", "64 tokens, fp8-dynamic", "64 tokens, int8-dynamic"],
)
def test_a_guided_step_of_nano(side, cuda_graphs, quantize, most, record_property, monkeypatch):
    from tests.pretend_cuda.operators import counting_only

    pipe, totals = narrow_nano(quantize), []
    assert len(pipe.transformer.gen_layers) == 36
    monkeypatch.setattr(pipe.transformer, "graph_runner", None)
    if cuda_graphs:
        pipe.enable_cuda_graphs()

    def count(pipe, step, timestep, tensors):
        totals.append((LOG.launches.total(), LOG.waits.total()))
        if step == 4:  # By now the solver has its full order, and 8-bit matmuls have begun.
            raise StopError

    with counting_only(), pytest.raises(StopError):
        pipe("a cube", height=side, width=side, guidance_scale=6.0, recipe="diffusers", callback_on_step_end=count)
    launches, waits = (after - before for before, after in zip(*totals[-2:], strict=True))
    record_property("launches in a step", launches)
    record_property("host waits in a step", waits)
    assert launches <= most
    assert waits == 0
