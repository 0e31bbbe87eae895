"""The errors a user can cause, and the logger that carries notices."""

import logging

notices = logging.getLogger("dflash2")


class DFlash2Error(ValueError):
    """Bad input. The message names the cause and the fix."""


class ContextLengthError(DFlash2Error):
    """The prompt is so long that no reply fits in the context."""


class FieldError(DFlash2Error):
    """One field of a request's body is wrong."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class CannotReasonError(DFlash2Error):
    """A request asks a model for reasoning, and its chat template has none."""


class NumericalError(DFlash2Error):
    """The model computed NaN or infinity. The fault is in its weights, not in the request."""


class UnsupportedError(DFlash2Error):
    """A valid checkpoint that uses something our own layers do not implement."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
