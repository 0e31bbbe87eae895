"""What a failure looks like to a client."""

from dflash2.api.objects import Json
from dflash2.errors import (
    CannotReasonError,
    ContextLengthError,
    DFlash2Error,
    FieldError,
    FitError,
    NumericalError,
    notices,
)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Agents shorten their history on a context error, so no other failure may look like one."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, NumericalError | FitError):
            notices.error("%s", error)
            return cls(500, str(error), code="server_error")
        if isinstance(error, CannotReasonError):
            return cls(400, str(error), code="reasoning_not_supported")
        if isinstance(error, FieldError):
            return cls(400, str(error), param=error.field)
        if isinstance(error, DFlash2Error):
            too_long = isinstance(error, ContextLengthError)
            return cls(400, str(error), code="context_length_exceeded" if too_long else None)
        notices.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause.", code="server_error")

    def openai(self) -> Json:
        kind = "server_error" if self.status == 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic(self) -> Json:
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""  # the words its clients seek
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": lead + self.message}}
