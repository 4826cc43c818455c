"""Each op's torch version against naive float64."""

import pytest
import torch

import omni_kernels as kernels
from tests.helpers import cpu_kernel_cases
from tests.helpers.backends import use_torch_versions
from tests.helpers.kernel_cases import (
    FP8_WRITERS,
    ROW_QUANTIZERS,
    assert_quantizes_rows,
    assert_rounds_to_even_and_keeps_nan,
    assert_same,
    assert_writes_fp8,
    result_dtype,
    stateless,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "op", [op for op in stateless(kernels.OPS) if op is not kernels.fused_layers], ids=lambda op: op.name
)
def test_torch_version_matches_the_naive_one_and_keeps_its_inputs(op, dtype, monkeypatch):
    use_torch_versions(monkeypatch)
    mine = cpu_kernel_cases.cases(op, dtype)
    assert mine
    for arguments in mine:
        exact = [x.double() if isinstance(x, torch.Tensor) else x for x in arguments]
        assert_same(op.torch_version(*arguments), cpu_kernel_cases.naive(op, arguments), result_dtype(op, dtype))
        for x, y in zip(arguments, exact, strict=True):
            assert not torch.is_tensor(x) or torch.allclose(x.double(), y, 0, 0, equal_nan=True)


@pytest.mark.parametrize("op", FP8_WRITERS, ids=lambda op: op.name)
def test_torch_version_writes_fp8(op):
    assert_writes_fp8(op.torch_version, op, torch.bfloat16, "cpu")


@pytest.mark.parametrize("op", ROW_QUANTIZERS, ids=lambda op: op.name)
def test_torch_version_quantizes_each_token(op):
    assert_quantizes_rows(op.torch_version, op, torch.bfloat16, "cpu")


def test_int8_rounds_to_even_and_keeps_nan():
    assert_rounds_to_even_and_keeps_nan(kernels.quantize_rows, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("quantize_input", [False, True])
def test_int8_linear_matches_the_naive_one(dtype, quantize_input):
    torch.manual_seed(0)
    x, bias = torch.randn(5, 70).to(dtype), torch.randn(9).to(dtype)
    x[:, 0] *= 100  # With this outlier, quantizing the input shows in every dtype.
    weight, weight_scale = torch.randint(-127, 128, (9, 70), dtype=torch.int8), torch.rand(9) / 100
    weight[:, 0] = 0
    step = x.double().abs().amax(1, keepdim=True) / 127
    seen = (x / step).round() * step if quantize_input else x.double()
    expected = seen @ (weight.double() * weight_scale[:, None]).T + bias
    assert_same(kernels.int8_linear(x, weight, weight_scale, bias, quantize_input), expected, dtype)


@pytest.mark.parametrize("rows", [(1,), (2, 3, 7)])
@pytest.mark.parametrize("shape", [(7, 9), (1025, 1024)])
@torch.no_grad()
def test_every_route_of_torchs_linear(rows, shape):
    x, weight, bias = torch.randn(*rows, 2 * shape[1])[..., ::2], torch.randn(shape), torch.randn(shape[0])
    result = kernels.linear.torch_version(x, weight, bias)
    assert result.is_contiguous()
    assert_same(result, x.double() @ weight.double().T + bias, torch.float32)
