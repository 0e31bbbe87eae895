"""A request's JSON, refused before it is parsed or validated if that would take much memory or time."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import pydantic_core

from dflash2.api.errors import ApiError
from dflash2.api.objects import Json

MAX_VALUES = 1 << 17
MAX_TOKEN_IDS = 1 << 20  # in place of MAX_VALUES, where a prompt may be token ids
MAX_MESSAGES = 1 << 13
MAX_OPTIONS = 1 << 8
LIMITS = {"values": MAX_VALUES, "strings": 1 << 17, "objects and arrays": 1 << 15}

_SURROGATES = re.compile(rb"\\ud(?:[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(?P<half>[89a-f][\da-f]{2}))")
_MAX_SURROGATES = 1 << 17  # only so many are repaired; more would not fit in a context


def parse_object(raw: bytes, max_values: int = MAX_VALUES) -> Json:
    """Size in bytes does not bound the cost: `[],` takes 3 bytes as JSON and 64 in Python."""
    limits = LIMITS | {"values": max_values}
    counts = Counter[str]()

    def check_size(document: bytes) -> None:
        counts.update(count_json(document))
        for what, limit in limits.items():
            if counts[what] > limit:
                raise ApiError(400, f"The request holds more than {limit:,} JSON {what}. Send fewer.")

    check_size(raw)
    try:
        given = pydantic_core.from_json(_repaired(raw), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if len(given) > MAX_OPTIONS:
        raise ApiError(400, f"The request has {len(given):,} options. Give at most {MAX_OPTIONS}.")
    for name in ("messages", "input"):
        if isinstance(history := given.get(name), list):
            if len(history) > MAX_MESSAGES:
                message = f"`{name}` has {len(history):,} entries, and the limit is {MAX_MESSAGES:,}. Shorten it."
                raise ApiError(400, message, code="context_length_exceeded", param=name)
            for arguments in _encoded_arguments(history):
                check_size(arguments.encode())
    return given


def count_json(document: bytes) -> dict[str, int]:
    """Nothing is parsed, and counting stops past the limit on strings. Keys are strings, and a comma adds a value."""
    pieces = _masked(document).split(b'"', 2 * LIMITS["strings"] + 1)
    structure = b"".join(pieces[::2])
    return {
        "values": structure.count(b",") + 1,
        "strings": len(pieces) // 2,
        "objects and arrays": structure.count(b"{") + structure.count(b"["),
    }


def _masked(document: bytes) -> bytes:
    """The document with escaped quotes and backslashes blanked, so that a string is what lies between two quotes."""
    return document.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _repaired(raw: bytes) -> bytearray:
    """Windows tools write a byte order mark, and JavaScript leaves half a surrogate pair where it cuts a string."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    repaired = bytearray(raw)
    for found in islice(_SURROGATES.finditer(_masked(raw).lower()), _MAX_SURROGATES):
        if found["half"]:
            repaired[found.start() : found.end()] = rb"\ufffd"
    return repaired


def _encoded_arguments(value: object) -> Iterator[str]:
    """OpenAI's APIs send a past call's arguments as JSON inside a string, which is parsed later."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(arguments := value.get("arguments"), str):
                yield arguments
