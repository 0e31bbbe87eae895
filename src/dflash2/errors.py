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


class FitError(DFlash2Error):
    """A model does not fit in a device's memory, or work on it has run out of memory."""


class UnsupportedError(DFlash2Error):
    """A valid checkpoint that uses something our own layers do not implement."""


class UnreadTypeError(UnsupportedError):
    """A GGUF file has tensors of a type that we do not read."""

    def __init__(self, problem: str, instead: str) -> None:
        super().__init__(f"{problem} Take {instead} instead.")
        self.problem = problem


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def root_cause(error: BaseException) -> str:
    """The type and the reason of the error that began it all. Triton's compiler gives its reason after the source."""
    while error.__cause__:
        error = error.__cause__
    reason = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {first_line(ValueError(reason))}"
