"""The structures and functions of interface.h for ctypes. Each structure has its name there, after a C."""

from ctypes import POINTER, Structure, c_bool, c_double, c_int, c_int64, c_void_p

import torch

FEW_ROWS = 12  # Up to this many, a matmul is a dot product for each output: `kFewTokens` in matvec.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
ERRORS = {
    1: (MemoryError, "A native kernel could not allocate memory."),
    2: (IndexError, "A native kernel would reach past a tensor: its rows, pages or weights do not fit each other."),
}


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class CMatrix(Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int64, "dtype", "rows", "columns", "stride")]


class CLinear(Structure):
    _fields_ = _fields(CMatrix, "weight", "scale", "bias")


class CConvolution(Structure):
    _fields_ = _fields(c_int64, "frames", "height", "width", "time_taps", "side", "padding", "stored_time_taps")


class CKeysAndValues(Structure):
    _fields_ = _fields(CMatrix, "keys", "values")


class CSequenceTable(Structure):
    _fields_ = [("entries", c_void_p), *_fields(c_int64, "rows", "stride", "page_size")]


class CRope(Structure):
    _fields_ = _fields(CMatrix, "cos", "sin")


class CDeltaRule(Structure):
    _fields_ = [
        *_fields(CMatrix, "qkv", "a", "b", "a_log", "dt_bias", "states"),
        *_fields(c_int64, "key_heads", "key_dim", "value_dim"),
    ]


class CDecoderLayer(Structure):
    _fields_ = [
        *_fields(CMatrix, "input_norm", "q_norm", "k_norm", "mlp_norm"),
        *_fields(CLinear, "q", "k", "v", "o", "gate", "up", "down"),
        ("stored", CKeysAndValues),
        ("eps", c_double),
    ]


_MATRIX, _LINEAR, _KV, _TABLE, _ROPE = map(POINTER, (CMatrix, CLinear, CKeysAndValues, CSequenceTable, CRope))
SIGNATURES = {
    "omni_linear": [_MATRIX, _LINEAR, _LINEAR, c_bool, _MATRIX, c_int],
    "omni_convolution": [_MATRIX, _LINEAR, POINTER(CConvolution), _MATRIX, c_int],
    "omni_attention": [_MATRIX, _KV, _KV, _TABLE, c_int64, c_bool, _MATRIX, c_int],
    "omni_rms_norm": [_MATRIX, _MATRIX, _MATRIX, c_bool, c_double, _MATRIX, _MATRIX, c_int],
    "omni_norm_rope": [_MATRIX, _MATRIX, c_bool, _ROPE, c_int64, c_double, _MATRIX, c_int],
    "omni_causal_conv": [_MATRIX, _MATRIX, _MATRIX, _TABLE, _MATRIX, c_int],
    "omni_delta_rule": [POINTER(CDeltaRule), _TABLE, _MATRIX, c_int],
    "omni_decoder_layers": [_MATRIX, _MATRIX, POINTER(CDecoderLayer), c_int64, _ROPE, _TABLE, c_bool, c_int],
}
