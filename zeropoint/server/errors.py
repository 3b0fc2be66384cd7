"""Errors in OpenAI's shape."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from zeropoint.base.errors import ZeroPointError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(ZeroPointError):
    """A request that gets no answer. `param` is the field at fault."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """What a client is told of any error. The details of the server's own go to its log."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ZeroPointError):
            return cls(str(error))
        logging.getLogger("zeropoint").error("A request failed.", exc_info=error)
        return cls(f"The server failed with {type(error).__name__}. Its log has the cause.", 500)

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        param = self.param and self.param.encode(errors="backslashreplace").decode()[:80]
        return {"error": fields | {"param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
