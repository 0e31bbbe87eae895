"""A log line for each request. It holds counts and the names of options, and never a client's text."""

import re
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus
from urllib.parse import quote

from dflash2.api.choices import Choice
from dflash2.api.errors import ApiError
from dflash2.errors import notices


def log_request(path: str, status: int, **facts: object) -> None:
    details = "".join(f" {name}={value}" for name, value in facts.items() if value is not None)
    notices.info("%s %s%s", status, quote(path[:80]), details)


def log_replies(path: str, choices: Sequence[Choice], started: float, error: ApiError | None = None) -> None:
    """Speed and acceptance length are those of decoding, as in `Stats`. `started` is a `time.perf_counter`."""
    begun = [choice for choice in choices if choice.steps]
    passes = sum(choice.steps - 1 for choice in begun)
    decoded = sum(choice.tokens - 1 for choice in begun)
    first = min((choice.first_step_time for choice in begun), default=0.0)
    last = max((choice.last_step_time for choice in begun), default=0.0)
    log_request(
        path,
        200,
        prompt=sum(choice.prompt_tokens for choice in choices),
        cached=sum(choice.cached for choice in choices),
        generated=sum(choice.tokens for choice in choices),
        first_token=f"{first - started:.2f}s" if begun else None,
        speed=f"{decoded / (last - first):.1f}tok/s" if passes else None,
        acceptance=f"{decoded / passes:.2f}" if passes else None,
        finish=",".join(dict.fromkeys(choice.finish or ("error" if error else "abandoned") for choice in choices)),
        error=error and _cause(error),
    )


def log_refusal(path: str, error: ApiError) -> None:
    """The error's message may quote the request, so only the client gets it."""
    is_name = error.param and re.fullmatch(r"[\w.]+", error.param, re.ASCII)
    log_request(path, error.status, error=_cause(error), field=error.param if is_name else None)


def _cause(error: ApiError) -> str:
    return error.code or HTTPStatus(error.status).name.lower()


@cache
def log_passed_over(name: str) -> None:
    """Once for each name. The names are this package's own, or were given to --ignore."""
    notices.warning("`%s` has no effect here, and is passed over in every request that has it.", name)
