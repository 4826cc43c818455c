"""interface.h, for ctypes."""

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


class Matrix(Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int64, "dtype", "rows", "columns", "stride")]


class Linear(Structure):
    _fields_ = _fields(Matrix, "weight", "scale", "bias")


class Convolution(Structure):
    _fields_ = _fields(c_int64, "frames", "height", "width", "time_taps", "side", "padding", "stored_time_taps")


class KeysAndValues(Structure):
    _fields_ = _fields(Matrix, "keys", "values")


class SequenceTable(Structure):
    _fields_ = [("entries", c_void_p), *_fields(c_int64, "rows", "stride", "page_size")]


class Rope(Structure):
    _fields_ = _fields(Matrix, "cos", "sin")


class DecoderLayer(Structure):
    _fields_ = [
        *_fields(Matrix, "input_norm", "q_norm", "k_norm", "mlp_norm"),
        *_fields(Linear, "q", "k", "v", "o", "gate", "up", "down"),
        ("stored", KeysAndValues),
        ("eps", c_double),
    ]


_MATRIX, _LINEAR, _KV, _TABLE, _ROPE = map(POINTER, (Matrix, Linear, KeysAndValues, SequenceTable, Rope))
SIGNATURES = {
    "omni_linear": [_MATRIX, _LINEAR, _LINEAR, c_bool, _MATRIX, c_int],
    "omni_convolution": [_MATRIX, _LINEAR, POINTER(Convolution), _MATRIX, c_int],
    "omni_attention": [_MATRIX, _KV, _KV, _TABLE, c_int64, c_bool, _MATRIX, c_int],
    "omni_rms_norm": [_MATRIX, _MATRIX, _MATRIX, c_double, _MATRIX, _MATRIX, c_int],
    "omni_norm_rope": [_MATRIX, _MATRIX, _ROPE, c_double, _MATRIX, c_int],
    "omni_decoder_layer": [_MATRIX, _MATRIX, POINTER(DecoderLayer), _ROPE, _TABLE, c_bool, c_int],
}
