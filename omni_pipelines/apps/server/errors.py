"""Turns every failure into an HTTP status and an error in OpenAI's shape."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from omni_models.runtime.memory import is_out_of_memory
from omni_pipelines.cosmos3.safety import UnsafeContentError
from omni_pipelines.text.errors import ContextLengthError

LOG = logging.getLogger("omni_pipelines.server")
CLIENT_LEFT = 499  # as nginx logs it. Nobody receives this status.


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        message = message.encode(errors="backslashreplace").decode()  # It may quote half of a surrogate pair.
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, "not_found" if error.status_code == 404 else "invalid_request", error.detail)
        if isinstance(error, ClientDisconnect):
            return cls(CLIENT_LEFT, "client_left", "The client left.")
        if isinstance(error, InterruptedError):
            return cls(503, "shutting_down", "The server is shutting down.")
        if isinstance(error, UnsafeContentError):
            return cls(400, "content_policy_violation", str(error))
        if isinstance(error, ContextLengthError):
            return cls(400, "context_length_exceeded", str(error))
        if isinstance(error, ValueError | FloatingPointError | ImportError):
            return cls(400, "invalid_request", re.sub(r" The environment variable \w+ changes it\.", "", str(error)))
        if is_out_of_memory(error):
            return cls(507, "out_of_memory", "The request does not fit in memory. Ask for less.")
        LOG.error("A request failed.", exc_info=error)
        return cls(500, "server_error", "The request failed. The server's log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        named = re.search(r"`([^`]+)`", self.message)
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": named and named[1], "code": self.code}}

    def response(self) -> JSONResponse:
        # OpenAI's client would otherwise send a request twice more after any 5xx.
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {"X-Should-Retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse(self.body, self.status, headers)


@contextmanager
def in_clients_words(names: Mapping[str, str], paths: Mapping[str, str]) -> Iterator[None]:
    """Rewrites an error with the client's names for our arguments, and without the paths of its files."""
    try:
        yield
    except Exception as error:
        refusal = ApiError.of(error)
        message = re.sub(r"`(\w+)`", lambda name: f"`{names.get(name[1], name[1])}`", refusal.message)
        for path, shown in paths.items():
            message = message.replace(path, shown)
        raise ApiError(refusal.status, refusal.code, message) from None
