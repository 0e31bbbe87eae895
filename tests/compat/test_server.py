"""Routes keep their statuses, keys, events and metrics. A later release may add to them."""

import pytest

from dflash2.cli import main

from .common import missing, recorded
from .replies import requests
from .server import ROUTE_FLAGS, describe_server, with_server

pytestmark = pytest.mark.usefixtures("in_a_copy")


def test_routes_and_metrics_keep_what_they_had():
    released = recorded("server")
    current = with_server(ROUTE_FLAGS, describe_server)
    lost = {name: missing(facts, current["routes"][name]) for name, facts in released["routes"].items()}
    assert not {name: facts for name, facts in lost.items() if facts}
    assert not missing(released["metrics"], current["metrics"])


def test_the_server_gives_the_released_text():
    def visit(client):
        for name, released in recorded("replies")["dense"]["auto"]["replies"].items():
            prompt, fields = requests("dense")[name]
            body = fields | {"model": "any", "max_tokens": len(released["token_ids"])}
            if name.endswith("prompt 1"):
                text = client.post("/v1/chat/completions", body | {"messages": prompt})["choices"][0]["message"][
                    "content"
                ]
            else:
                text = client.post("/v1/completions", body | {"prompt": prompt})["choices"][0]["text"]
            assert text == released["text"], name

    with_server(["--model=dense", "--draft=dense-drafter"], visit)


def test_dflash2_api_key_guards_the_server_and_dflash2_url_key_opens_it(monkeypatch):
    monkeypatch.setenv("DFLASH2_API_KEY", "secret")
    monkeypatch.setenv("DFLASH2_URL_KEY", "secret")

    def visit(client):
        assert client.send("GET", "/health")[0] == 200
        assert client.send("GET", "/v1/models")[0] == 401
        for headers in ({"Authorization": "Bearer secret"}, {"x-api-key": "secret"}):
            assert client.send("GET", "/v1/models", headers=headers)[0] == 200
        flags = "--model=dense --device=cpu --strategy=plain --dataset=prompts.jsonl --prompts=1 --max-tokens=4"
        assert main(["bench", *flags.split(), f"--url=http://127.0.0.1:{client.port}/v1"]) == 0

    with_server(["--model=dense", "--strategy=plain"], visit)
