"""The C++ kernels against naive float64, in each variant that this CPU runs. test_build.py runs the others."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import omni_kernels as kernels
from omni_kernels import native
from omni_kernels.cpu import build, library
from omni_kernels.dispatch import UnsupportedError
from tests.helpers import recurrent_cases
from tests.helpers.backends import use_torch_versions
from tests.helpers.cpu_kernel_cases import RUNNABLE, cases, naive, stack_arguments
from tests.helpers.kernel_cases import assert_same, stateless

LIBRARIES = {variant: build.library_path(variant) for variant in RUNNABLE}
if "OMNI_TEST_LIBRARY" in os.environ:
    LIBRARIES = {"given": Path(os.environ["OMNI_TEST_LIBRARY"])}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROUTES = pytest.mark.parametrize("tokens", [2, 20], ids=["few tokens", "many tokens"])


@pytest.fixture(autouse=True, params=LIBRARIES)
def variant(request, monkeypatch):
    path = LIBRARIES[request.param]
    if not path.exists() and "CI" not in os.environ:
        pytest.skip("This variant is not built.")
    monkeypatch.setattr(library, "LIBRARY", library.Library(library.open_functions(path), request.param))
    monkeypatch.setattr(kernels.precision, "_HAS_AMX", False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "op", [op for op in stateless(kernels.NATIVE_OPS) if op is not kernels.fused_layers], ids=lambda op: op.name
)
def test_it_matches_the_naive_version(op, dtype):
    own_cases = cases(op, dtype)
    assert own_cases
    for arguments in own_cases:
        assert_same(op.native_version(*arguments), naive(op, arguments), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", recurrent_cases.NAIVE, ids=lambda op: op.name)
def test_a_recurrent_op_matches_the_naive_version(op, dtype):
    recurrent_cases.assert_matches_naive(op.native_version, op, dtype, "cpu")


@pytest.mark.parametrize("op", recurrent_cases.NAIVE, ids=lambda op: op.name)
def test_a_slot_or_a_row_past_its_tensor_is_an_error(op):
    *inputs, states, _ = recurrent_cases.cases(op, torch.float32, "cpu")[0]
    for length, slot in [(len(inputs[0]) + 1, 0), (1, len(states)), (1, -1)]:
        with pytest.raises(IndexError, match="past a tensor"):
            op.native_version(*inputs, states, kernels.StateRows([kernels.StateRow(length, slot, False)], "cpu"))


@pytest.mark.parametrize("length", [2, 13])
@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize(
    ("dtype", "is_int8", "quantize_inputs"),
    [*((dtype, False, False) for dtype in DTYPES), (torch.bfloat16, True, False), (torch.float32, True, True)],
)
def test_the_stack_equals_torchs_ops_and_stores_the_same_kv(
    dtype, is_int8, quantize_inputs, is_paged, length, monkeypatch
):
    arguments, stored = stack_arguments(dtype, length, is_paged=is_paged, is_int8=is_int8)
    before = stored.clone()
    actual, actual_stored = native.fused_layers(*arguments, quantize_inputs), stored.clone()
    use_torch_versions(monkeypatch)
    stored.copy_(before)
    assert_same(actual, kernels.fused_layers(*arguments, quantize_inputs), dtype)
    assert_same(actual_stored, stored, dtype)
    changed_slots = (actual_stored != before).flatten(-2).any(-1).sum()
    assert changed_slots == (2 * 2 * (1 + length) if is_paged else 0)


@ROUTES
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_reaches_its_own_token_and_no_other(value, dtype, tokens):
    x, weight = torch.randn(tokens, 40).to(dtype), torch.randn(9, 40).to(dtype)
    x[1, 33] = value
    int8 = ((weight * 9).to(torch.int8), torch.ones(9) / 9)
    k = torch.randn(tokens, 1, 40).to(dtype)
    for result in (
        native.linear(x, weight),
        native.gated_linear(x, weight, weight),
        native.int8_linear(x, *int8, None, True),
        native.rms_norm(x, weight[0], 1e-6),
        native.attention(x[:, None], k, k, None, None, kernels.AttentionRows([tokens], None, "cpu"), False)[:, 0],
    ):
        assert result.isfinite().all(1).tolist() == [token != 1 for token in range(tokens)]


@ROUTES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_huge_scores_pick_one_key_and_hidden_values_get_no_weight_at_all(dtype, tokens):
    q, k, v = torch.randn(3, tokens, 1, 8).to(dtype)
    arguments = (q * 1e15, k * 1e15, v, None, None, kernels.AttentionRows([tokens], None, "cpu"), True)
    v[-1] = 3e38
    assert_same(native.attention(*arguments)[:-1], naive(kernels.attention, arguments)[:-1], dtype)


@ROUTES
def test_silu_is_right_from_one_end_of_float32_to_the_other(tokens):
    gates = torch.tensor([-3e38, -1e4, -104, -88.8, -80, -20, -1, -1e-30, 0, 1e-30, 1, 20, 88.8, 104, 1e4, 3e38])
    actual = native.gated_linear(torch.ones(tokens, 1), gates[:, None], torch.ones(len(gates), 1))
    torch.testing.assert_close(actual, F.silu(gates.double()).float().expand_as(actual), rtol=1e-5, atol=1e-36)


@ROUTES
def test_int8_sums_are_exact_at_their_largest_and_for_a_token_of_zeros(tokens):
    inputs = 2**16
    x, weight = torch.ones(tokens, inputs), torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, inputs)
    x[0], x[1] = 0, -1
    assert torch.equal(native.int8_linear(x, weight, torch.ones(2), None, True), x @ weight.float().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_as_torch_does(dtype):
    values = torch.cat([torch.randn(999), 1 + torch.arange(64) / 2**12, torch.tensor([3.4e38, -7e4, 65519])])
    ones = torch.ones(len(values), 1, dtype=torch.int8)
    scaled = native.int8_linear(torch.ones(1, 1, dtype=dtype), ones, values, None, False)
    assert torch.equal(scaled[0], values.to(dtype))


def test_the_number_of_threads_does_not_change_a_result(monkeypatch):
    for op in (kernels.linear, kernels.attention):
        for arguments in cases(op, torch.float32)[-6:]:
            monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
            alone = op.native_version(*arguments)
            monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
            assert torch.equal(op.native_version(*arguments), alone)


def test_rows_and_pages_that_reach_past_their_tensors_are_an_error():
    q, pages = torch.randn(4, 1, 8), torch.randn(2, 4, 1, 8)
    for lengths, prefixes in [([5], None), ([4], [(2, 3)]), ([4], [(-1, 2)])]:
        with pytest.raises(IndexError, match="past a tensor"):
            native.attention(q, q, q, q, q, kernels.AttentionRows(lengths, prefixes, "cpu"), False)
    for row in [(0, 4, 4, [2]), (0, 4, 4, [-1]), (0, 4, 5, [0]), (0, 5, 5, [0, 1]), (1, 4, 4, [0])]:
        with pytest.raises(IndexError, match="past a tensor"):
            native.paged_attention(q, pages, pages, kernels.PagedRows([kernels.PagedRow(*row)], 4, "cpu"))
    (x, cos, sin, (layer, _), rows), _ = stack_arguments(torch.float32, 2, is_paged=True)
    with pytest.raises(IndexError, match="past a tensor"):
        native.fused_layers(x, cos, sin, [layer._replace(down=layer.up)], rows, False)


def test_what_does_not_fit_is_left_to_torch():
    x, weight, heads = torch.randn(3, 4), torch.randn(5, 4), torch.randn(3, 2, 4)
    rows = kernels.AttentionRows([3], None, "cpu")
    for op, *arguments in [
        (native.linear, x, weight[:, :3]),
        (native.linear, x, weight, torch.randn(4)),
        (native.linear, x, weight.T.contiguous().T),
        (native.linear, x, weight.bfloat16()),
        (native.linear, x.double(), weight.double()),
        (native.linear, x.to(torch.int8), weight.to(torch.int8)),
        (native.linear, x, weight.to("meta")),
        (native.linear, x, weight.to_sparse()),
        (native.linear, x[:0], weight),
        (native.linear, x[None, :, :0], weight[:, :0]),
        (native.gated_linear, x, weight[:4], weight),
        (native.rms_norm, x, torch.ones(3), 1e-6),
        (native.add_rms_norm, x, x[:1], torch.ones(4), 1e-6),
        (native.qk_norm_rope, heads, heads, None, None, x[:2, :2], x[:2, :2], 1e-6),
        (native.attention, heads, heads[:2], heads[:2], None, None, rows, False),
        (native.attention, heads, heads, heads, heads[:, :1], heads[:, :1], rows, False),
        (native.convolution, torch.randn(1, 1, 7, 7, 2), torch.randn(3, 2, 1, 7, 7), torch.randn(3), 3),
    ]:
        with pytest.raises(UnsupportedError):
            op(*arguments)
