"""Triton's interpreter, made quick enough for whole models, and right for bfloat16 and FP8."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.pretend_cuda import traces

# The interpreter keeps each type's bits in a NumPy array of the second type.
_TYPES = {
    tl.float32: (torch.float32, np.float32),
    tl.float16: (torch.float16, np.float16),
    tl.bfloat16: (torch.bfloat16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
}
_stock_patch, _stock_dot = interpreter._patch_lang, interpreter.InterpreterBuilder.create_dot
_stock_cast = interpreter.InterpreterBuilder.cast_impl
_patched_modules = set()


def install():
    interpreter._patch_lang = _patch_once
    interpreter._convert_float = _convert_float
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.cast_impl = _cast
    # It would compute every integer operation twice, for an assertion that only Triton's debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_once(function):
    """The stock one patches Triton's whole language again for every call of a device function."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _stock_patch(function)
        traces.install()
    return SimpleNamespace(restore=lambda: None)


def _convert_float(values, source, target, rounding_mode=None):
    """The stock one truncates to bfloat16, and loses the carry when it rounds up to FP8."""
    raw = torch.from_numpy(values.flatten().view(np.uint8))
    converted = raw.view(_TYPES[source][0]).to(_TYPES[target][0])
    return converted.view(torch.uint8).numpy().view(_TYPES[target][1]).reshape(values.shape)


def _cast(builder, source, target):
    """The stock one takes an integer for bfloat16's bits."""
    if source.dtype.scalar.is_int() and target.scalar == tl.bfloat16:
        source = _stock_cast(builder, source, tl.float32)
    return _stock_cast(builder, source, target)


def _dot(builder, a, b, *rest):
    """The stock one multiplies bfloat16's bits as integers."""
    if a.dtype.scalar in _TYPES:
        a, b = (builder.create_fp_to_fp(x, tl.float32, None) for x in (a, b))
    return _stock_dot(builder, a, b, *rest)
