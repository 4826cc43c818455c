"""Each Triton kernel against its torch version, and each route of attention against the naive one."""

import sys

import pytest
import torch

import omni_kernels as kernels
from omni_kernels import attention_triton, dense
from omni_kernels.attention import DENSE_MIN_TOKENS
from omni_kernels.dense import dense_backends, long_row_backend
from omni_kernels.quantization import FP8
from tests.gpu import pretend_only
from tests.gpu.formats import needs_fp8
from tests.helpers import recurrent_cases
from tests.helpers.kernel_cases import (
    FP8_WRITERS,
    NAIVE,
    ROW_QUANTIZERS,
    assert_quantizes_rows,
    assert_rounds_to_even_and_keeps_nan,
    assert_same,
    assert_writes_fp8,
    cases,
    naive_attention,
    result_dtype,
    stateless,
)

CUDA = torch.device("cuda")
HALF = torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=op.name, marks=[needs_fp8] if op is kernels.to_fp8 else [])
        for op in stateless(kernels.TRITON_OPS)
    ],
)
def test_triton_version_matches_torch(op, dtype):
    for other, arguments in cases(dtype, CUDA):
        if other is op:
            assert_same(op.triton_version(*arguments), op.torch_version(*arguments), result_dtype(op, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", recurrent_cases.NAIVE, ids=lambda op: op.name)
def test_a_recurrent_op_matches_the_naive_version(op, dtype):
    recurrent_cases.assert_matches_naive(op.triton_version, op, dtype, CUDA)


@needs_fp8
@pytest.mark.parametrize("op", FP8_WRITERS, ids=lambda op: op.name)
def test_triton_version_writes_fp8(op):
    assert_writes_fp8(op.triton_version, op, HALF, CUDA)


@pytest.mark.parametrize("op", ROW_QUANTIZERS, ids=lambda op: op.name)
def test_triton_version_quantizes_each_token(op):
    assert_quantizes_rows(op.triton_version, op, HALF, CUDA)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_int8_rounds_to_even_and_keeps_nan():
    assert_rounds_to_even_and_keeps_nan(kernels.quantize_rows.triton_version, CUDA)


@pytest.mark.parametrize("version", ["torch_version", "triton_version"])
def test_eight_bit_matmuls_match_the_naive_one(version):
    """On a GPU both versions may call the same library, so their agreement would show nothing."""
    for op, arguments in cases(HALF, CUDA):
        if op is kernels.scaled_linear:
            exact = [x.double() if torch.is_tensor(x) else x for x in arguments]
            assert_same(getattr(op, version)(*arguments), NAIVE[op.name](*exact), HALF)


@needs_fp8
def test_an_fp8_matmul_matches_the_dequantized_one():
    x = torch.randn(16, 64, device=CUDA, dtype=HALF)
    weight = (40 * torch.randn(32, 64, device=CUDA)).to(FP8)
    input_scale, weight_scale = (torch.tensor(scale, device=CUDA) for scale in (0.01, 0.003))
    expected = x.double() @ (weight.double() * weight_scale).T
    actual = kernels.fp8_linear(x, weight, input_scale, weight_scale)
    assert actual.dtype == HALF
    assert (actual - expected).norm() <= 0.06 * expected.norm()


def fused_qkv(tokens, heads, kv_heads, head_dim):
    """Views into one tensor, as a fused matmul gives them."""
    fused = torch.randn(tokens, heads + 2 * kv_heads, head_dim, device=CUDA, dtype=HALF)
    return fused.split([heads, kv_heads, kv_heads], 1)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("tile", attention_triton.suitable_tiles(torch.empty(1, device=CUDA, dtype=HALF)), ids=str)
def test_every_tile_and_dense_backend(tile, causal):
    q, k, v = fused_qkv(2 * 70 + 133, 4, 2, 32)
    _, prefix_k, prefix_v = fused_qkv(150, 4, 2, 32)
    rows = kernels.AttentionRows([70, 70, 133], [(5, 140), (0, 0), (75, 15)], CUDA)
    expected = naive_attention(*(x.double() for x in (q, k, v, prefix_k, prefix_v)), rows, causal)

    backends = dense_backends(q[None], k[None], v[None], causal)
    assert "FlashAttention-2" in backends
    for backend in (None, *backends.values()):
        actual = attention_triton.attend(q, k, v, prefix_k, prefix_v, rows, causal, backend=backend, tile=tile)
        assert_same(actual, expected, HALF)


def test_a_long_row_takes_the_dense_route():
    q, k, v = fused_qkv(DENSE_MIN_TOKENS, 1, 1, 16)
    rows = kernels.AttentionRows([DENSE_MIN_TOKENS], [(5, 70)], CUDA)
    expected = naive_attention(*(x.double() for x in (q, k, v, k, v)), rows, False)
    assert_same(kernels.attention.triton_version(q, k, v, k, v, rows, False), expected, HALF)
    assert long_row_backend(CUDA) in dense_backends(q[None], k[None], v[None], False)


def test_a_backend_that_the_user_turned_off_is_not_chosen():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert long_row_backend(CUDA).startswith("FlashAttention")


# Each stand-in takes its options in the package's own order, and returns the log-sum-exp only when asked as it expects.
STAND_IN = """
import torch

def flash_attn_func(q, k, v, {options}):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*heads_first, is_causal=causal)
    return out.transpose(1, 2), lse if {wants_lse} else None
"""
FLASH_3 = STAND_IN.format(
    options="softmax_scale=None, causal=False, return_attn_probs=False", wants_lse="return_attn_probs"
)
FLASH_4 = STAND_IN.format(options="qv=None, causal=False, return_lse=False", wants_lse="return_lse")
PACKAGES = {
    "fa3-fwd": ("FlashAttention-3", {"fa3_fwd_interface.py": FLASH_3}),
    "a source build": ("FlashAttention-3", {"flash_attn_interface.py": FLASH_3}),
    "flash-attn-4": ("FlashAttention-4", {"flash_attn/cute.py": FLASH_4, "flash_attn_4-4.0.dist-info/METADATA": ""}),
    "flash-attn 2": ("cuDNN", {"flash_attn/cute.py": "", "flash_attn-2.8.dist-info/METADATA": ""}),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        dense._flash_3_modules.cache_clear()
        dense._has_flash_4.cache_clear()
        for name in ("fa3_fwd_interface", "flash_attn_interface", "flash_attn", "flash_attn.cute"):
            sys.modules.pop(name, None)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield write
    forget()


@pretend_only
@pytest.mark.parametrize("package", PACKAGES)
def test_an_installed_flash_attention_comes_first(install, package):
    name, files = PACKAGES[package]
    install(files)
    assert long_row_backend(CUDA) == name
    q, k, v = fused_qkv(20, 4, 2, 16)
    rows = kernels.AttentionRows([20], [(5, 9)], CUDA)
    for causal in (False, True):
        route = {
            "backend": dense_backends(q[None], k[None], v[None], causal)[name],
            "tile": attention_triton.SMALL_TILE,
        }
        expected = naive_attention(*(x.double() for x in (q, k, v, k, v)), rows, causal)
        assert_same(attention_triton.attend(q, k, v, k, v, rows, causal, **route), expected, HALF)
