"""OpenPI's messages: msgpack, with NumPy arrays as maps. Reading one takes little more memory than it has bytes."""

import re
from typing import Any, NoReturn

import msgpack
import numpy as np

_MOST_ITEMS = 4096  # in one list or map. msgpack allocates a list for the length that it claims.
_MOST_WORDS = 2**22  # in all lists and maps together, which is room for a 540x640 image as nested lists
_CONTAINER_WORDS = 8  # that Python needs for an empty one
_NUMBERS = "biuf"  # NumPy's kinds
_STRINGS = "SU"


def pack(value: Any) -> bytes:
    def pack_array(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(value, default=pack_array)


def unpack(message: bytes) -> dict[Any, Any]:
    words = 0

    def counted(container: Any) -> Any:
        nonlocal words
        words += _CONTAINER_WORDS + len(container)
        if words > _MOST_WORDS:
            raise ValueError("it has too many values. Send images as NumPy arrays.")
        return container

    try:
        observation = msgpack.unpackb(
            message,
            list_hook=counted,
            object_hook=lambda fields: _numpy_value(counted(fields)),
            ext_hook=_refuse_extension,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"The message is not OpenPI's msgpack: {error}") from None
    if not isinstance(observation, dict):
        raise ValueError("The message should be a map.")
    return observation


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


def _refuse_extension(*_: object) -> NoReturn:
    raise ValueError("extension types are not read.")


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
