"""Request bodies at and past the server's limits."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from dflash2.api import json_body
from dflash2.api.objects import Json
from dflash2.server.guard import MAX_BODY

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

_FULL = MAX_BODY - 1000
_HI = {"role": "user", "content": "Hi"}
_TEXT = {"type": "text", "text": "a"}
_SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"enum": [1]}]}}, "required": ["a"]}
_FUNCTION = {"name": "f", "parameters": _SCHEMA, "strict": True}
_CALL = {"id": "1", "function": {"name": "f", "arguments": {"a": [1]}}}
# The last check of all refuses this, after the prompt is tokenized and its grammar is compiled.
_LATE_FAULT = {"logit_bias": {"99999999": 1}}

# Each has an example of the kinds of list and object that its API takes.
SAMPLES: dict[str, Json] = {
    CHAT: {
        "messages": [{"role": "user", "content": [_TEXT]}, {"role": "assistant", "tool_calls": [_CALL]}, _HI],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "response_format": {"type": "json_schema", "schema": _SCHEMA},
        "chat_template_kwargs": {"a": 1},
        "modalities": ["text"],
        "stop": ["a"],
    },
    COMPLETIONS: {"prompt": [[1]], "stop": ["a"]},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [_TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [_TEXT]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "include": ["a"],
    },
    "/v1/messages": {
        "system": [_TEXT],
        "messages": [
            _HI,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]}]},
        ],
        "tools": [{"name": "f"}],
        "stop_sequences": ["a"],
    },
}


class Request(NamedTuple):
    name: str
    path: str
    body: bytes


def past_the_limits() -> Iterator[Request]:
    """Bodies of nearly 8 MiB that would be far larger as Python objects."""
    for entry in ("1", "[]", '"ab"', '{"role":"user","content":""}'):
        entries = f"[{(entry + ',') * (_FULL // (len(entry) + 1))}null]"
        yield Request(f"prompt of {entry}", COMPLETIONS, f'{{"prompt":{entries}}}'.encode())
        yield Request(f"messages of {entry}", CHAT, f'{{"messages":{entries}}}'.encode())
    call = {"function": {"name": "f", "arguments": f'{{"a":[{"[]," * (_FULL // 3)}1]}}'}}
    yield _request("arguments in a string", CHAT, {"messages": [_HI, {"role": "assistant", "tool_calls": [call]}]})
    yield _request("unknown options", CHAT, dict.fromkeys(map(str, range(json_body.MAX_VALUES - 9)), 1))
    for escape in (r"\\", r"\"", r"\ud83d", r"\ud83d\ude00"):
        yield Request(f"text of {escape}", CHAT, f'{{"n":"{escape * (_FULL // len(escape))}"}}'.encode())


def grown(*, valid: bool) -> Iterator[Request]:
    """Each list and object of the samples in turn, with as many valid or wrong entries as the limits let through."""
    for path, sample in SAMPLES.items():
        for place in _places(sample | _LATE_FAULT):
            body = container = json.loads(json.dumps(sample | _LATE_FAULT))
            for key in place:
                container = container[key]
            _grow(container, path, place, valid=valid)
            yield _request(f"{'.'.join(map(str, place))}, {'valid' if valid else 'wrong'}", path, body)


def _request(name: str, path: str, body: Json) -> Request:
    return Request(name, path, json.dumps(_LATE_FAULT | body, separators=(",", ":"), ensure_ascii=False).encode())


def _places(value: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The paths to every list, and to every object whose keys the client chooses."""
    if isinstance(value, list | dict):
        if isinstance(value, list) or "a" in value or place == ("logit_bias",):
            yield place
        for key, child in enumerate(value) if isinstance(value, list) else value.items():
            yield from _places(child, (*place, key))


def _grow(container: Any, path: str, place: tuple[Any, ...], *, valid: bool) -> None:
    max_values = json_body.MAX_TOKEN_IDS if path == COMPLETIONS else json_body.MAX_VALUES
    if isinstance(container, dict):
        entry = next(iter(container.values())) if valid else None
        container |= dict.fromkeys(map(str, range(_room({"key": entry}, max_values, wrapped=True))), entry)
    else:
        entries = list(container) if valid else [None]
        count = _room(entries, max_values, wrapped=True)
        if place in (("messages",), ("input",)):
            count = min(count, (json_body.MAX_MESSAGES - len(container)) // len(entries))
        container += entries * count


def _room(value: object, max_values: int = json_body.MAX_VALUES, *, wrapped: bool = False) -> int:
    """How many copies fit in a body. With `wrapped`, only the entries of `value` are copied."""
    counts = json_body.count_json(json.dumps(value).encode())
    counts["objects and arrays"] -= wrapped
    limits = json_body.LIMITS | {"values": max_values}
    return min(int(0.9 * limits[what]) // count for what, count in counts.items() if count)
