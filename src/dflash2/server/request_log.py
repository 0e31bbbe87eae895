"""A log line for each request. It holds counts and the names of options, and never a client's text."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from statistics import fmean
from urllib.parse import quote

from dflash2.api.choices import Choice
from dflash2.api.errors import ApiError
from dflash2.errors import notices

_requests = notices.getChild("requests")


def log_request(path: str, status: int, **facts: object) -> None:
    details = "".join(f" {name}={value}" for name, value in facts.items() if value is not None)
    _requests.info("%s %s%s", status, quote(path[:80]), details)


def log_replies(path: str, choices: Sequence[Choice], error: ApiError | None = None) -> None:
    """The figures are those of `Stats`. Of several replies, the speeds add up."""
    begun = [choice.stats for choice in choices if choice.stats]
    decoding = [stats for stats in begun if stats.passes]
    log_request(
        path,
        200,
        prompt=sum(choice.prompt_tokens for choice in choices),
        cached=sum(choice.usage.cached for choice in choices),
        generated=sum(choice.usage.tokens for choice in choices),
        first_token=f"{min(each.time_to_first_token for each in begun):.2f}s" if begun else None,
        speed=f"{sum(each.tokens_per_second for each in decoding):.1f}tok/s" if decoding else None,
        acceptance=f"{fmean(each.acceptance_length for each in decoding):.2f}" if decoding else None,
        finish=",".join(dict.fromkeys(choice.finish or ("error" if error else "abandoned") for choice in choices)),
        error=error and _cause(error),
    )


def log_refusal(path: str, error: ApiError) -> None:
    """The error's message may quote the request, so only the client gets it."""
    is_name = error.param and re.fullmatch(r"[\w.]+", error.param, re.ASCII)
    log_request(path, error.status, error=_cause(error), field=error.param if is_name else None)


def _cause(error: ApiError) -> str:
    return error.code or HTTPStatus(error.status).name.lower()
