"""`dflash2 serve` on loopback, and a description of its routes and metrics."""

import contextlib
import http.client
import io
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from dflash2.cli import main

from .common import outline


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, method, path, body=None, headers=None):
        """The status, media type and text of the answer."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body and json.dumps(body), headers or {})
            response = connection.getresponse()
            return response.status, response.headers.get_content_type(), response.read().decode()

    def post(self, path, body):
        status, _, text = self.send("POST", path, body)
        assert status == 200, text
        return json.loads(text)


class _Announcement(io.StringIO):
    """Standard error, watched for the server's address."""

    def __init__(self):
        super().__init__()
        self.port = None
        self.over = threading.Event()

    def write(self, text):
        if not self.port and (found := re.search(r"http://127\.0\.0\.1:(\d+)", text)):
            self.port = int(found[1])
            self.over.set()
        return super().write(text)


def with_server(flags, visit):
    """Return `visit(client)`, called while the command runs in this process, which saves importing torch again."""
    announcement = _Announcement()

    def visit_and_stop():
        announcement.over.wait()
        assert announcement.port, announcement.getvalue()
        try:
            return visit(Client(announcement.port))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGTERM, lambda *_: None)  # a server that crashed must not take the tests with it
        result = stack.enter_context(ThreadPoolExecutor(1)).submit(visit_and_stop)
        stack.callback(announcement.over.set)
        with contextlib.redirect_stderr(announcement):
            assert main(["serve", "--port=0", "--device=cpu", *map(str, flags)]) == 0, announcement.getvalue()
    return result.result()


_HI = [{"role": "user", "content": "Hi"}]
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_CHAT = {"model": "any", "messages": _HI, "max_tokens": 8}
_COMPLETION = {"model": "any", "prompt": "Hi", "max_tokens": 8}
_RESPONSE = {"model": "any", "input": "Hi", "max_output_tokens": 16}
# Only "a" (token 64) and what a grammar forces can be written, so that every processor gives the same kinds of event.
_STEADY = {"logit_bias": {"64": 100}}
_GENERATING = {
    "chat": ("/v1/chat/completions", _CHAT),
    "chat with logprobs": ("/v1/chat/completions", _CHAT | {"logprobs": True, "top_logprobs": 2, "n": 2}),
    "chat with a call": (
        "/v1/chat/completions",
        _CHAT
        | {"tools": [{"type": "function", "function": {"name": "f", "parameters": _NO_ARGUMENTS}}], "max_tokens": 200}
        | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    ),
    "completion": ("/v1/completions", _COMPLETION),
    "response": ("/v1/responses", _RESPONSE),
    "response with a call": (
        "/v1/responses",
        _RESPONSE
        | {"tools": [{"type": "function", "name": "f", "parameters": _NO_ARGUMENTS}], "max_output_tokens": 200}
        | {"tool_choice": {"type": "function", "name": "f"}},
    ),
    "message": ("/v1/messages", _CHAT),
    "message with a call": (
        "/v1/messages",
        _CHAT
        | {"tools": [{"name": "f", "input_schema": _NO_ARGUMENTS}], "max_tokens": 200}
        | {"tool_choice": {"type": "tool", "name": "f"}},
    ),
}
_LONG = [{"role": "user", "content": "x" * 5000}]
ROUTES = {
    **{name: ("POST", path, body | _STEADY) for name, (path, body) in _GENERATING.items()},
    **{
        f"{name}, streamed": ("POST", path, body | _STEADY | {"stream": True})
        for name, (path, body) in _GENERATING.items()
    },
    "chat with usage, streamed": (
        "POST",
        "/v1/chat/completions",
        _CHAT | _STEADY | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    "completion with logprobs": ("POST", "/v1/completions", _COMPLETION | _STEADY | {"logprobs": 0}),
    "a draftable completion": ("POST", "/v1/completions", _COMPLETION | _STEADY | {"prompt": "a" * 20}),
    "count for messages": ("POST", "/v1/messages/count_tokens", {"model": "any", "messages": _HI}),
    "count for responses": ("POST", "/v1/responses/input_tokens", {"model": "any", "input": "Hi"}),
    "too long a chat": ("POST", "/v1/chat/completions", _CHAT | {"messages": _LONG}),
    "too long a message": ("POST", "/v1/messages", _CHAT | {"messages": _LONG}),
    "a bad value": ("POST", "/v1/chat/completions", _CHAT | {"temperature": -1}),
    "no such route": ("GET", "/v1/nothing", None),
    "models": ("GET", "/v1/models", None),
    "models with a slash": ("GET", "/v1/models/", None),
    "one model": ("GET", "/v1/models/owner/name", None),
    "health": ("GET", "/health", None),
    "health by HEAD": ("HEAD", "/health", None),
    "page": ("GET", "/", None),
    "page by HEAD": ("HEAD", "/", None),
    "metrics": ("GET", "/metrics", None),
}
# Clients branch on the values of these keys.
_TAGS = {"type", "object", "role", "status", "code", "finish_reason", "stop_reason"}
ROUTE_FLAGS = ["--model=dense", "--strategy=lookup", "--width=4"]


def describe_server(client):
    routes = {name: _describe_answer(*client.send(*request)) for name, request in ROUTES.items()}
    metrics = set()
    for family in text_string_to_metric_families(client.send("GET", "/metrics")[2]):
        for sample in family.samples:
            if sample.name.startswith("dflash2_") and not sample.name.endswith("_created"):
                labels = ",".join(f"{key}={value}" for key, value in sorted(sample.labels.items()))
                metrics.add(f"{family.type} {sample.name}{{{labels}}}")
    return {"routes": routes, "metrics": sorted(metrics)}


def _describe_answer(status, media_type, text):
    facts = {f"status {status}", media_type}
    documents = [text] if media_type == "application/json" and text else []
    if media_type == "text/event-stream":
        facts |= set(re.findall(r"^event: .*|^data: \[DONE]", text, re.MULTILINE))
        documents = re.findall(r"^data: (\{.*)", text, re.MULTILINE)

    def note_tags(value):
        facts.update(f"{key} = {value[key]}" for key in _TAGS & value.keys() if isinstance(value[key], str))
        return value

    for document in documents:
        facts.update(outline(json.loads(document, object_hook=note_tags)))
    return sorted(facts)
