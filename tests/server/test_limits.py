"""No one request harms the others. These tests bound its work and its memory."""

import contextlib
import http.client
import json
import random
import socket
import time
import tracemalloc

import pytest
from helpers import large_requests
from helpers.serving import CHAT, HI, Actor, serving, wait_until
from pydantic import ValidationError

from dflash2 import DFlash2Error
from dflash2.api import json_body
from dflash2.api.errors import ApiError
from dflash2.chat import schemas
from dflash2.chat.formats.tagged import QwenXmlFormat
from dflash2.chat.grammar import Grammar
from dflash2.chat.tools import Tool
from dflash2.server import run as connection
from dflash2.server.app import _APIS


@pytest.fixture(scope="module")
def client(saved):
    with serving(Actor(saved("llama")[1])) as client:
        yield client


def test_a_body_past_the_limits_is_refused_in_little_memory(client):
    for request in large_requests.past_the_limits():
        tracemalloc.start()
        try:
            status, _ = client.send(request.path, request.body)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (request.name, status, peak < 80e6) == (request.name, 400, True)


def test_validation_stops_at_the_first_wrong_entry_of_every_list_and_object(monkeypatch):
    monkeypatch.setattr(large_requests, "_room", lambda *_, **__: 100)
    error_counts = {}
    for request in large_requests.grown(valid=False):
        try:
            _APIS[request.path].parse(request.body, ())
        except DFlash2Error as error:
            cause = error.__context__
            error_counts[request.path, request.name] = cause.error_count() if isinstance(cause, ValidationError) else 0
    assert len(error_counts) > 20
    assert 0 < max(error_counts.values()) <= 4, error_counts  # one for each member of a union


def test_the_samples_are_valid_but_for_their_planted_fault(client):
    for path, sample in large_requests.SAMPLES.items():
        status, text = client.send(path, sample | {"logit_bias": {"999": 1}})
        assert (status, "logit_bias holds token 999" in text) == (400, True), text


@pytest.mark.parametrize(("path", "key"), [(CHAT, "messages"), ("/v1/responses", "input"), ("/tokenize", "messages")])
def test_too_many_messages_are_a_prompt_that_is_too_long(client, path, key):
    status, text = client.send(path, {key: HI * (json_body.MAX_MESSAGES + 1)})
    assert (status, "context_length_exceeded" in text, "the limit is 8,192" in text) == (400, True, True)


def test_brackets_in_text_do_not_count_and_token_ids_have_more_room():
    text = '[{"a": "\\\\"}, ' * 150_000
    assert json_body.parse_object(json.dumps({"prompt": text}).encode()) == {"prompt": text}
    ids = json.dumps({"prompt": [1] * 300_000}).encode()
    assert len(_APIS["/v1/completions"].parse(ids, ()).prompt) == 300_000
    with pytest.raises(ApiError, match="more than 131,072 JSON values"):
        _APIS[CHAT].parse(ids, ())


@pytest.mark.parametrize("seed", range(30))
def test_strings_are_counted_and_repaired_as_a_parser_reads_them(seed):
    rng = random.Random(seed)
    parts = ['"', "\\", "[", "{", ",", "\ud83d", "\ude00", "ud83d", "é"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(20)]
    raw = json.dumps({"a": texts}).replace("\\ude", "\\uDE").encode()
    assert json_body.count_json(raw) == {"values": 20, "strings": 21, "objects and arrays": 2}
    repaired = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
    assert json_body.parse_object(raw) == {"a": repaired}


@pytest.mark.parametrize(("tools", "properties"), [(1, 2100), (10, 500)])
def test_schemas_with_too_many_properties_are_refused_before_they_are_compiled(client, monkeypatch, tools, properties):
    schema = {"properties": {"a": {"properties": dict.fromkeys(map(str, range(properties)), True)}}}
    functions = [{"name": f"f{number}", "input_schema": schema, "strict": True} for number in range(tools)]
    monkeypatch.setattr(
        client.service.runner.prompts, "_encode", lambda _: ([1], "")
    )  # they would not fit in the context
    status, text = client.send("/v1/messages", {"messages": HI, "tools": functions})
    assert (status, "too many properties" in text) == (400, True)


def test_a_schema_that_repeats_a_costly_reference_takes_bounded_work(client, monkeypatch):
    shape = {"properties": {str(key): {"$ref": "#/$defs/d"} for key in range(20)}}
    tool = Tool("f", "", {"anyOf": [shape] * 50, "$defs": {"d": {"allOf": [{"type": "string"}] * 200}}})
    steps = []
    merged = schemas._merged
    monkeypatch.setattr(schemas, "_merged", lambda *both: steps.append(1) or merged(*both))
    with pytest.raises(DFlash2Error, match="too many alternatives"):
        QwenXmlFormat("", "", ()).call_rule(Grammar(client.service.runner.vocabulary()), tool)
    assert tool.choices("0", {"1": "a"})  # as a reply is parsed
    assert len(steps) < 50_000


@contextlib.contextmanager
def narrow_response(client, **options):
    """A reply that is far larger than the sockets' buffers."""
    client.llm.says = "x" * 100
    client.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as reader:
        reader.sock = socket.socket()
        reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.sock.connect(client.server._listener.getsockname())
        reader.request("POST", CHAT, json.dumps({"messages": HI, "top_logprobs": 20} | options))
        yield reader.getresponse()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_its_places_are_freed(client, monkeypatch, caplog, stream):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.05)
    with narrow_response(client, stream=stream) as response:
        wait_until(lambda: not client.service.admission.taken and not client.server._http.server_state.connections)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_client_that_reads_slowly_is_kept(client, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.7)
    body = b""
    with narrow_response(client) as response:
        while part := response.read(4096):
            body += part
            time.sleep(0.04)
    assert len(body) > 4096 * 20  # so it took longer than a stall may
    assert json.loads(body)["choices"][0]["message"]["content"] == client.llm.says
