"""An op trusts a twin only after a check that would have exposed a wrong one."""

import pytest
import torch

import omni_kernels as kernels
from omni_kernels.attention import CHECKED_ATTENTION_TOKENS, AttentionRows, attention
from omni_kernels.dispatch import Op, first_tokens


def op_with(triton_version, torch_version=lambda x: 2 * x):
    op = Op(torch_version)
    op.triton_device_type, op.triton_version = "cpu", triton_version
    return op


@pytest.mark.parametrize("kernel", [lambda x: 2.01 * x, lambda x: x * torch.nan, lambda x: 1 / 0])
def test_a_wrong_or_failing_kernel_warns_once_and_torch_takes_over(kernel, recwarn):
    op, x = op_with(kernel), torch.randn(3, 2)
    assert torch.equal(op(x), 2 * x) and torch.equal(op(x), 2 * x)
    assert ["failed its check" in str(warning.message) for warning in recwarn] == [True]
    assert op.backend(x.device) == "torch"


def test_each_variant_of_a_kernel_is_checked_once():
    checks = []
    op = op_with(lambda x: 2 * x + (0 if x.shape[1] == 2 else 1), lambda x: checks.append(len(x)) or 2 * x)
    op(torch.randn(4, 2)), op(torch.randn(5, 2))
    assert set(checks) == {4}
    with pytest.warns(UserWarning, match="relative error"):
        op(torch.randn(4, 3))


@pytest.mark.parametrize("error", [0, 1])
def test_many_tokens_are_checked_on_the_first_ones(error, recwarn):
    lengths, x = [], torch.randn(5000, 2)
    op = op_with(lambda x: 2 * x + error, lambda x: lengths.append(len(x)) or 2 * x)
    op.sample = first_tokens(1)
    assert torch.equal(op(x), 2 * x)
    assert len(recwarn) == error
    assert lengths.count(5000) == error


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_check_on_input_that_is_not_finite_does_not_count(value):
    op = op_with(lambda x: 3 * x)
    op(torch.tensor([[1.0, value]]))
    with pytest.warns(UserWarning, match="failed its check"):
        assert op(torch.tensor([[1.0, 2.0]])).tolist() == [[2, 4]]


def test_a_long_row_does_not_vouch_for_the_kernel_that_short_rows_use():
    right = kernels.attention.torch_version
    op = op_with(lambda q, *rest: right(q, *rest) + (len(q) < 1024), right)

    def attend(tokens):
        return op(*torch.randn(3, tokens, 1, 8), None, None, kernels.AttentionRows([tokens], None, "cpu"), False)

    attend(1024)
    assert op.checked
    with pytest.warns(UserWarning, match="failed its check"):
        attend(8)


@pytest.mark.parametrize("first_values", [torch.zeros(1, 1, 8), torch.randn(1, 1, 8)], ids=["zeros", "one token"])
def test_a_kernel_that_ignores_q_is_caught_after_a_prompt_that_hides_it(first_values):
    """A prompt of one repeated token has equal values, and then any queries give the same result."""
    right = kernels.paged_attention.torch_version
    op = op_with(lambda q, *rest: right(torch.zeros_like(q), *rest), right)
    rows = kernels.PagedRows([kernels.PagedRow(0, 16, 16, [0])], 16, "cpu")
    q, k, v = torch.randn(3, 16, 1, 8)

    op(q, k[None], first_values.repeat(16, 1, 1)[None], rows)
    assert not op.checked
    with pytest.warns(UserWarning, match="failed its check"):
        assert torch.equal(op(q, k[None], v[None], rows), right(q, k[None], v[None], rows))


@pytest.mark.parametrize("lengths", [[5000, 5000], [40, 3000, 7], [100] * 40])
def test_long_attention_is_checked_on_short_rows_of_the_same_kind(lengths):
    rows = AttentionRows(lengths, [(index, 3) for index in range(len(lengths))], torch.device("cpu"))
    q, prefix = torch.randn(sum(lengths), 1, 8), torch.randn(50, 1, 8)
    short_q, *_, short_rows, _ = attention.sample((q, q, q, prefix, prefix, rows, False))
    assert len(short_q) == sum(span[1] for span in short_rows.spans) <= CHECKED_ATTENTION_TOKENS
    assert short_rows.variant == rows.variant and short_rows.spans[-1][2:] == rows.spans[-1][2:]
