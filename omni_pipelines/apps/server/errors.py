"""Turns every failure into an HTTP status and an error in OpenAI's shape."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from omni_pipelines import ArgumentError, ContextLengthError, UnsafeContentError, is_out_of_memory

LOG = logging.getLogger("omni_pipelines.server")
CLIENT_LEFT = 499  # as nginx logs it. Nobody receives this status.
_CODES = {UnsafeContentError: "content_policy_violation", ContextLengthError: "context_length_exceeded"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.message, self.param = _encodable(message), param and _encodable(param)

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
        if isinstance(error, ArgumentError):
            message = error.render(show_path=lambda _: "the file", details=False)
            return cls(400, _CODES.get(type(error), "invalid_request"), message, error.argument)
        if isinstance(error, ValueError | FloatingPointError | ImportError):
            return cls(400, "invalid_request", str(error))
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the call's tensors.
            return cls(507, "out_of_memory", "The request does not fit in memory. Ask for less.")
        LOG.error("A request failed.", exc_info=error)
        return cls(500, "server_error", "The request failed. The server's log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        # OpenAI's client would otherwise send a request twice more after any 5xx.
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {"X-Should-Retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse(self.body, self.status, headers)


def _encodable(text: str) -> str:
    """A message may quote half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


@contextmanager
def in_clients_words(names: Mapping[str, str]) -> Iterator[None]:
    """`names` has the client's name for each of our arguments."""
    try:
        yield
    except ArgumentError as error:
        raise error.renamed(names) from None
