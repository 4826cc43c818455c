import pytest
import torch

import omni_kernels as kernels
from omni_kernels.dispatch import Op
from tests.kernels.cases import NAIVE, assert_same, cases


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", kernels.OPS, ids=lambda op: op.name)
def test_torch_version_matches_the_naive_one_and_keeps_its_inputs(op, dtype):
    mine = [arguments for other, arguments in cases(dtype, "cpu") if other is op]
    assert mine
    for arguments in mine:
        exact = [x.double() if isinstance(x, torch.Tensor) else x for x in arguments]
        assert_same(op.torch_version(*arguments), NAIVE[op.name](*exact), dtype)
        for x, y in zip(arguments, exact, strict=True):
            assert not torch.is_tensor(x) or torch.allclose(x.double(), y, 0, 0, equal_nan=True)


@pytest.mark.parametrize("rows", [(1,), (4,), (5,), (23,), (33,), (2, 3, 7)])
@pytest.mark.parametrize("shape", [(7, 9), (258, 256), (1025, 1024)])
@torch.no_grad()
def test_every_route_of_linear(rows, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    x, weight, bias = torch.randn(*rows, 2 * shape[1])[..., ::2], torch.randn(shape), torch.randn(shape[0])
    result = kernels.linear(x, weight, bias)
    assert result.is_contiguous()
    assert_same(result, x.double() @ weight.double().T + bias, torch.float32)


def op_with(triton_version):
    op = Op(lambda x: 2 * x)
    op.triton_device_type, op.triton_version = "cpu", triton_version
    return op


@pytest.mark.parametrize("kernel", [lambda x: 2.01 * x, lambda x: x * torch.nan, lambda x: 1 / 0])
def test_a_wrong_or_failing_kernel_warns_once_and_torch_takes_over(kernel, recwarn):
    op, x = op_with(kernel), torch.ones(3, 2)
    assert torch.equal(op(x), 2 * x) and torch.equal(op(x), 2 * x)
    assert ["failed its check" in str(warning.message) for warning in recwarn] == [True]
    assert op.backend(x.device) == "torch"


def test_each_variant_of_a_kernel_is_checked():
    op = op_with(lambda x: 2 * x + (1e-6 if x.shape[1] == 2 else 1))
    assert [op(torch.ones(tokens, 2)).min() > 2 for tokens in (1, 5)] == [True, True]
    with pytest.warns(UserWarning, match="relative error"):
        assert op(torch.ones(1, 3)).max() == 2


def test_a_long_row_does_not_vouch_for_the_kernel_that_short_rows_use():
    op, right = Op(kernels.attention.torch_version), kernels.attention.torch_version
    op.triton_device_type = "cpu"
    op.triton_version = lambda q, *rest: right(q, *rest) + (len(q) < 1024)

    def attend(tokens):
        x = torch.ones(tokens, 1, 8)
        return op(x, x, x, None, None, kernels.AttentionRows([tokens], None, "cpu"), False)

    attend(1024)
    with pytest.warns(UserWarning, match="failed its check"):
        assert attend(8).max() < 1.5
