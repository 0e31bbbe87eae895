"""What it costs a server to refuse its most expensive requests, and how long /health waits meanwhile. Linux only.

    python scripts/refusals.py [--only PATTERN] [flags of `dflash2 serve`]

It starts a server of its own on loopback, and sends it one body at a time.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from dflash2.api import json_body
from dflash2.api.errors import Json
from dflash2.server.guard import MAX_BODY

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

_ROW = "{:6} {:8.2f} {:8.0f} {:8.3f} "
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


def long_prompts() -> Iterator[Request]:
    """Of several sizes, so that some end near the context, and some pass the check on characters."""
    for unit in ("def f(x):\n    return x + 1\n", "a", "7", "\N{SLIGHTLY SMILING FACE}"):
        for size in (1 << 18, 1 << 20, _FULL):
            text = unit * (size // len(json.dumps(unit, ensure_ascii=False).encode()[1:-1]))
            yield _request(f"{size:,} bytes of {unit[:3]!a}", CHAT, {"messages": [_HI | {"content": text}]})
    yield _request("16 choices", COMPLETIONS, {"prompt": [[1] * 250_000] * 3 + [[-1]], "n": 16, "logit_bias": {}})
    for path in ("/v1/messages/count_tokens", "/tokenize"):
        yield Request("text to count", path, json.dumps({"messages": [_HI | {"content": "7" * _FULL}]}).encode())


def slow_to_tokenize() -> Iterator[Request]:
    """Megabytes of text that would fit in a large context, and only then more."""
    too_long = "7" * 300_000
    yield _request("spaces, then too much", CHAT, {"messages": [_HI | {"content": f"a{' ' * 2_000_000}{too_long}"}]})
    yield Request(
        "15 prompts, then too much", COMPLETIONS, json.dumps({"prompt": ["a " * 250_000] * 15 + [too_long]}).encode()
    )


def costly_schemas() -> Iterator[Request]:
    """Short, and expensive to compile."""

    def doubling(keyword: str) -> Json:
        levels: Json = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
        return {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": levels | {"d40": {"type": "integer"}}}

    choice = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    values: dict[str, Json] = {
        "a product of unions": {"allOf": [choice] * 40},
        "a long array": {"type": "array", "minItems": 10**9},
        "a wide array": {"type": "array", "maxItems": 10**9},
        "a long string": {"type": "string", "minLength": 10**9},
        "a nested repeat": {"type": "string", "pattern": "^(((a{999}){999}){999})$"},
        "many states": {"type": "string", "pattern": "^[ab]*a[ab]{999}$", "maxLength": 99999},
        "a multiple": {"type": "integer", "multipleOf": 999_999_937, "maximum": 10**18},
        "a long enum": {"enum": list(range(16_000))},
        "a long oneOf": {"oneOf": [{"const": number} for number in range(6000)]},
        "many patterns": {"anyOf": [{"type": "string", "pattern": f"(?=a){number}"} for number in range(2000)]},
        **{f"{count} properties": {"properties": {str(key): {} for key in range(count)}} for count in (20, 1990, 8000)},
    }
    schemas = {name: {"properties": {"a": value}} for name, value in values.items()}
    schemas |= {f"doubling {keyword}": doubling(keyword) for keyword in ("anyOf", "allOf")}
    schemas["many references to a long allOf"] = {
        "properties": {str(key): {"$ref": "#/$defs/d"} for key in range(1500)},
        "$defs": {"d": {"allOf": [{"type": "string"}] * 3000}},
    }
    for name, schema in schemas.items():
        answer = {"type": "json_schema", "schema": schema}
        yield _request(f"{name}, as the answer", CHAT, {"messages": [_HI], "response_format": answer})
        functions = [{"name": f"f{number}", "parameters": schema} for number in range(min(512, _room(schema)))]
        tools = [{"type": "function", "function": function} for function in functions]
        body = {"messages": [_HI], "tools": tools, "tool_choice": "required"}
        yield _request(f"{name}, in {len(tools)} tools", CHAT, body)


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


class _Server:
    def __init__(self, process: "subprocess.Popen[str]", pool: ThreadPoolExecutor) -> None:
        assert process.stderr
        found = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
        self._port = int(next(filter(None, found))[1])
        self._folder = Path(f"/proc/{process.pid}")
        self._idle_megabytes = self._megabytes("VmRSS")
        self._pool = pool
        pool.submit(process.stderr.read)  # or its log would fill the pipe

    def send(self, path: str, body: bytes | None = None) -> tuple[int, float]:
        """The status and the seconds."""
        started = time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request("POST" if body else "GET", path, body)
            return connection.getresponse().status, time.perf_counter() - started

    def measure(self, request: Request) -> tuple[int, float, float, float]:
        """The status, the seconds, the peak megabytes above a fresh server's, and the longest wait for /health."""
        (self._folder / "clear_refs").write_text("5")  # resets the peak
        answer = self._pool.submit(self.send, request.path, request.body)
        waits = [0.0]
        while not answer.done():
            waits.append(self.send("/health")[1])
            time.sleep(0.01)
        return *answer.result(), self._megabytes("VmHWM") - self._idle_megabytes, max(waits)

    def _megabytes(self, key: str) -> float:
        return int(re.findall(rf"{key}:\s*(\d+)", (self._folder / "status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", metavar="PATTERN", help="send only the bodies whose names match")
    options, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "dflash2", "serve", *flags, "--host=127.0.0.1", "--port=0"]
    rows = []
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = _Server(process, pool)
            print("status  seconds  peak MB  /health")
            for requests in (
                past_the_limits(),
                grown(valid=False),
                grown(valid=True),
                long_prompts(),
                costly_schemas(),
                slow_to_tokenize(),
            ):
                for request in (each for each in requests if re.search(options.only, each.name)):
                    rows.append(server.measure(request))
                    print(_ROW.format(*rows[-1]), request.path, request.name, flush=True)
        finally:
            process.kill()
    print(_ROW.format(*map(max, zip(*rows, strict=True))), f"at most, over {len(rows)} bodies")


if __name__ == "__main__":
    main()
