"""Reads a websocket's msgpack message, with little more memory than it has bytes."""

from collections.abc import Callable
from typing import Any, NoReturn

import msgpack

_MOST_ITEMS = 4096  # in one list or map. msgpack allocates a list for the length that it claims.
_MOST_WORDS = 2**22  # in all lists and maps together, which is room for a 540x640 image as nested lists
_CONTAINER_WORDS = 8  # that Python needs for an empty one


def unpack_map(message: bytes, protocol: str, read_map: Callable[[dict[Any, Any]], Any] = dict) -> dict[Any, Any]:
    """`read_map` turns each map in the message into what it stands for."""
    words = 0

    def counted(container: Any) -> Any:
        nonlocal words
        words += _CONTAINER_WORDS + len(container)
        if words > _MOST_WORDS:
            raise ValueError("it has too many values. Send an image as an array or as bytes, not as lists.")
        return container

    try:
        content = msgpack.unpackb(
            message,
            list_hook=counted,
            object_hook=lambda fields: read_map(counted(fields)),
            ext_hook=_refuse_extension,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"The message is not {protocol}'s msgpack: {error}") from None
    if not isinstance(content, dict):
        raise ValueError("The message should be a map.")
    return content


def _refuse_extension(*_: object) -> NoReturn:
    raise ValueError("extension types are not read.")
