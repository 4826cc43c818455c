"""OpenPI's messages: msgpack, with NumPy arrays as maps."""

import re
from typing import Any

import msgpack
import numpy as np

from omni_pipelines.apps.server.messages import unpack_map

_NUMBERS = "biuf"  # NumPy's kinds
_STRINGS = "SU"


def pack(value: Any) -> bytes:
    def pack_array(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(value, default=pack_array)


def unpack(message: bytes) -> dict[Any, Any]:
    return unpack_map(message, "OpenPI", _numpy_value)


def holds_only_numbers(value: Any) -> bool:
    """Ask before `np.array`, which would pad every item of a list to the length of its longest string."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, np.ndarray):
            if item.dtype.kind not in _NUMBERS:
                return False
        elif not isinstance(item, int | float | np.number):
            return False
    return True


def _numpy_value(fields: dict[Any, Any]) -> Any:
    """OpenPI's arrays and scalars, and those of the package msgpack-numpy. Any other map stays as it is."""
    if not fields.keys() & {b"__ndarray__", b"__npgeneric__", b"nd"}:
        return fields
    dtype, data = _dtype(fields.get(b"dtype") or fields[b"type"]), fields[b"data"]
    if b"__npgeneric__" not in fields:
        array = np.frombuffer(data, dtype).reshape(fields.get(b"shape", ()))
        return array[()]  # msgpack-numpy sends a scalar as an array without dimensions.
    if dtype.kind in _STRINGS and isinstance(data, str | bytes):
        return data
    if dtype.kind in _NUMBERS and isinstance(data, int | float):
        return dtype.type(data)
    raise ValueError(f"a scalar of {dtype} holds a value of another type.")


def _dtype(name: Any) -> np.dtype:
    is_simple = isinstance(name, str) and re.fullmatch(r"[<>|=]?\w{1,12}", name)
    if not is_simple or np.dtype(name).kind not in _NUMBERS + _STRINGS:
        raise ValueError("only arrays of real numbers or text are read.")
    return np.dtype(name)
