"""Tells callers apart, so that none sees another's jobs or shares its cached prefixes."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import Scope

_SCOPE_KEY = "omni_pipelines.caller"


class Callers:
    """Each key is one caller. Without keys, each value of the Authorization header is one, and so is its absence."""

    def __init__(self, api_keys: Sequence[str]) -> None:
        self._secret = secrets.token_bytes(32)
        self._known = {self._digest(key.strip().encode()) for key in api_keys}

    def admit(self, scope: Scope) -> bool:
        """Whether the request has a valid key, if one is needed. If so, its caller is noted for `caller_of`."""
        credentials = Headers(scope=scope).get("authorization", "")
        if self._known:
            _, _, credentials = credentials.partition(" ")  # The scheme is Bearer, or Api-Key from OpenPI's client.
        caller = self._digest(credentials.strip().encode("latin-1"))
        if self._known and caller not in self._known:
            return False
        scope[_SCOPE_KEY] = caller
        return True

    def _digest(self, credentials: bytes) -> str:
        """It is keyed, so neither a caller's id nor the time that a comparison takes says anything about a key."""
        return hmac.new(self._secret, credentials, hashlib.sha256).hexdigest()


def caller_of(connection: HTTPConnection) -> str:
    """An opaque id of whoever sent a request or opened a websocket."""
    return connection.scope[_SCOPE_KEY]
