"""The server over a tiny random model: exact replies, limits, guards and its life as a process."""

import contextlib
import gc
import http.client
import json
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import openai
import pytest
from helpers import tiny
from helpers.serving import CHAT, HI, Actor, Client, serving, wait_until

from dflash2 import LLM, SamplingParams
from dflash2.api.completions import CompletionBody
from dflash2.cli import main, parse
from dflash2.runner.generation import Generation
from dflash2.server import handler
from dflash2.server.guard import MAX_BODY


@pytest.fixture(scope="module")
def folders(saved, tmp_path_factory):
    return saved("llama")[1], tiny.save_drafter(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def plain(folders):
    return LLM(folders[0], strategy="plain", device="cpu")


@pytest.fixture(scope="module")
def client(folders):
    with serving(
        LLM(*folders, device="cpu", width=6), max_requests=8, max_idle=8, ignored=["novelty", "output_config.effort"]
    ) as client:
        yield client


def asking(text):
    return [{"role": "user", "content": text}]


def text_of(client, messages=HI, *, stream=False, **options):
    if stream:
        return "".join(c.choices[0].delta.content or "" for c in client.chat(messages, stream=True, extra_body=options))
    return client.chat(messages, extra_body=options).choices[0].message.content


def test_eight_at_once_a_disconnect_and_a_ninth_each_give_their_solo_reply(client, plain):
    options = [{"max_tokens": 150, "temperature": i % 2, "seed": i, "frequency_penalty": -(i % 3)} for i in range(9)]
    asks = [asking(f"Marker {i * 1111}") for i in range(9)]
    accepted = client.metric("dflash2_accepted_tokens_total")
    with ThreadPoolExecutor(8) as pool:
        with client.chat(stream=True) as abandoned:
            texts = pool.map(lambda i: text_of(client, asks[i], stream=i < 4, **options[i]), range(9))
            next(abandoned)
        assert list(texts) == [
            plain.chat(*each).text for each in zip(asks, (SamplingParams(**o) for o in options), strict=True)
        ]
    assert client.metric("dflash2_accepted_tokens_total") > accepted + 100
    assert client.metric("dflash2_accepted_tokens_total", position="1") > 0


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.6},
        {"seed": 2},
        {"max_tokens": 7},
        {"stop": list("abcdefghijklmnop")},
        {"repetition_penalty": 3.0},
        {"presence_penalty": 5},
        {"frequency_penalty": -2},
        {"logit_bias": {70: 5}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_changes_the_reply_as_it_does_in_plain_decoding(client, plain, option):
    usual = {"max_tokens": 60, "temperature": 1.0, "seed": 1}
    expected = plain.chat(HI, SamplingParams(**usual | option)).text
    assert text_of(client, **usual | option) == expected != text_of(client, **usual)


def test_repeat_penalty_is_a_second_name_for_repetition_penalty_and_yields_to_it(client):
    usual = {"max_tokens": 60, "temperature": 1.0, "seed": 1}
    penalised = text_of(client, **usual, repetition_penalty=3.0)
    assert text_of(client, **usual, repeat_penalty=3.0) == penalised != text_of(client, **usual)
    assert text_of(client, **usual, repeat_penalty=1.0, repetition_penalty=3.0) == penalised


@pytest.mark.filterwarnings("ignore:deprecated")
def test_several_choices_of_several_prompts(client, plain):
    options = {"model": "any", "prompt": ["one", "three"], "n": 2, "max_tokens": 9, "temperature": 1, "seed": 5}
    answer = client.openai.completions.create(**options)
    expected = [plain.generate(p, SamplingParams(9, 1, seed=seed)) for p in options["prompt"] for seed in (5, 6)]
    assert [choice.text for choice in answer.choices] == [reply.text for reply in expected]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, sum(len(r.token_ids) for r in expected))
    texts = [""] * 4
    lenient = openai.OpenAI(base_url=client.openai.base_url, api_key="key")  # its type has no unfinished choice
    for chunk in lenient.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [reply.text for reply in expected]


def test_a_second_turn_reuses_the_first_and_says_so(client, plain):
    first = asking("A long first turn. " * 6)
    answer = client.chat(first, max_tokens=20)
    second = [*first, {"role": "assistant", "content": answer.choices[0].message.content}, *asking("And?")]
    again = client.chat(second, max_tokens=20)
    assert again.usage.prompt_tokens_details.cached_tokens >= answer.usage.prompt_tokens
    assert again.choices[0].message.content == plain.chat(second, SamplingParams(20)).text


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
REFUSED = [
    (CHAT, "{", "not valid JSON"),
    (CHAT, "[]", "must be a JSON object"),
    (CHAT, "[" * 5000, "not valid JSON"),
    (CHAT, b'{"messages": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
    (CHAT, {}, "`messages` is missing"),
    (CHAT, {"messages": []}, "`messages` is empty"),
    (CHAT, {"messages": [{"role": "king", "content": ""}]}, "`messages.0.role` cannot be 'king'"),
    (CHAT, {"messages": asking(IMAGE)}, "`messages.0.content.0` cannot have type 'image_url'.*only text"),
    (CHAT, {"messages": ["Hi"]}, "`messages.0` must be an object, not 'Hi'"),
    (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "`messages.0`.*as `content`"),
    (CHAT, {"messages": HI, "a": 1, "b": 2}, "`a`, `b` are not supported"),
    (CHAT, {"messages": HI, "max_tokens": 2.5}, "`max_tokens` is wrong"),
    (
        CHAT,
        {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
        "give the schema",
    ),
    (CHAT, {"messages": HI, "response_format": {"json_schema": {"schema": {}}}}, "needs the `type`"),
    ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema"}}}, "`text.format`.*give the schema"),
    ("/v1/messages", {"messages": HI, "tool_choice": {"type": "tool"}}, "the tool's `name`"),
    (CHAT, {"messages": asking("x" * 300)}, "context_length_exceeded"),
    (CHAT, {"messages": asking("x" * 100_000)}, "context_length_exceeded"),
    (CHAT, {"messages": HI, "audio": {}}, "`audio` is not supported"),
    (CHAT, {"messages": HI, "max_tokens": 0}, "`max_tokens`"),
    (CHAT, {"messages": HI, "temperature": "hot"}, "`temperature`"),
    (CHAT, {"messages": HI, "temperature": -1}, "temperature must be"),
    (CHAT, {"messages": HI, "n": 1000}, "`n`"),
    (CHAT, {"messages": HI, "top_logprobs": 99}, "`top_logprobs`"),
    (CHAT, {"messages": HI, "stop": [3]}, "`stop"),
    (CHAT, {"messages": HI, "logit_bias": {"word": 1}}, "token ids"),
    (CHAT, {"messages": HI, "logit_bias": {"999": 1}}, "logit_bias holds token 999"),
    (CHAT, {"messages": HI, "tool_choice": "required"}, "tool_choice asks for"),
    (
        CHAT,
        {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        "schema",
    ),
    ("/v1/completions", {"prompt": [1, 10**30]}, "The prompt holds token"),
    ("/v1/completions", {"prompt": []}, "The prompt is empty"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "no fill-in-the-middle tokens"),
    ("/v1/completions", {"prompt": "a", "stop_token_ids": [10**9]}, "stop_token_ids"),
    ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "`previous_response_id`.*stores nothing"),
    ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "cannot run the tool 'web_search'"),
    ("/v1/responses", {"input": [{"type": "item_reference"}]}, "cannot have type 'item_reference'"),
    ("/v1/messages", {"messages": HI, "container": "c"}, '"type": "error".*`container` is not supported'),
    ("/v1/messages", {"messages": asking([{"type": "image"}])}, "cannot have type 'image'.*only text"),
    ("/v1/messages/count_tokens", {"messages": 3}, "`messages`"),
]


@pytest.mark.parametrize(("path", "body", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_bad_request_is_refused_with_its_cause(client, path, body, message):
    status, text = client.send(path, body)
    assert status == 400
    assert re.search(message, text)
    assert "--ignore" not in text


def test_harmless_null_and_ignored_options_pass(client):
    extras = {"user": "me", "audio": None, "stop": None, "novelty": 1, "verbosity": "medium"}
    assert text_of(client, max_tokens=5, **extras) == text_of(client, max_tokens=5)


def test_ignoring_a_part_of_an_option_keeps_the_rest(client):
    config = {"effort": "high", "format": {"type": "json_schema", "schema": {"const": 7}}}
    status, text = client.send("/v1/messages", {"messages": HI, "output_config": config})
    assert (status, json.loads(text)["content"][0]["text"]) == (200, "7")


def test_the_ways_in_which_wrappers_write_values_pass(client):
    loose = {"max_tokens": 9.0, "top_k": 40.0, "temperature": 2, "top_p": 0, "stop": [""], "functions": []}
    assert text_of(client, **loose) == text_of(client, max_tokens=9)
    item = {"type": None, "role": "user", "content": "Hi"}
    assert client.send("/v1/responses", {"input": [item], "max_output_tokens": 1})[0] == 200


def test_a_byte_order_mark_and_half_a_surrogate_pair_are_read():
    raw = json.dumps({"prompt": "\ud83d 😀 \ude00 \\ud83d \\\ud83d\ud83d\ude00"}).encode("utf-8-sig")
    assert CompletionBody.parse(raw, ()).prompt == "\ufffd 😀 \ufffd \\ud83d \\\ufffd😀"


def test_probes_and_wrong_base_urls(client):
    for path in ("/", "/health"):
        with urlopen(Request(client.url + path, method="HEAD")) as response:
            assert response.status == 200
    for path in ("/chat/completions", "/v1/v1/messages", "/v1//responses"):
        assert "A base URL ends in /v1" in client.send(path, {})[1]
    assert client.send("/v1/models/") == client.send("/v1/models")


def test_a_key_loses_its_line_end_and_may_not_be_blank(monkeypatch, capsys):
    keys = []
    monkeypatch.setattr("dflash2.server.run.serve", lambda settings, *_: keys.extend(settings.api_keys or [None]))
    monkeypatch.setenv("DFLASH2_API_KEY", "one\n")
    assert main(["serve"]) == main(["serve", "--api-key", "two\r\n"]) == 0
    monkeypatch.setenv("DFLASH2_API_KEY", "\n")
    assert main(["serve"]) == 1
    with contextlib.suppress(SystemExit):
        main(["serve", "--api-key", ""])
    assert re.search("is blank.*is empty", capsys.readouterr().err, re.DOTALL)
    assert keys == ["one", "two"]


def test_unknown_paths_and_large_bodies(client):
    assert client.send("/v1/embeddings", {})[0] == 404
    assert client.send(CHAT)[0] == 405
    assert client.send(CHAT, "", {"Content-Length": str(MAX_BODY + 1)})[0] == 413
    assert client.send(CHAT, iter([b" " * MAX_BODY, b" "]))[0] == 413


def test_only_known_hosts_origins_and_keys_pass(plain):
    key = {"Authorization": "Bearer key"}
    with serving(plain, api_keys=["key"], allowed_hosts=["Box.test", "https://proxy.test:8443/"]) as client:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer kéy"}, 401),
            (key, 200),
            ({"x-api-key": "key"}, 200),
            (key | {"Host": "other.test"}, 403),
            (key | {"Host": "box.test:80"}, 200),
            (key | {"Host": "proxy.test"}, 200),
            (key | {"Host": "[::1]:80"}, 200),
            (key | {"Origin": "http://other.test"}, 403),
            (key | {"Origin": "null"}, 403),
            (key | {"Origin": client.url}, 200),
        ]:
            assert client.send("/v1/models", headers=headers)[0] == status
        assert [client.send(path)[0] for path in ("/health", "/", "/metrics")] == [200, 200, 401]
        with pytest.raises(openai.AuthenticationError):
            client.openai.with_options(api_key="other").models.list()


def test_an_allowed_origin_gets_cors_headers_and_still_needs_the_key(plain):
    origin = parse(["serve", "--allow-origin", "HTTP://App.test:80/chat"]).allowed_origins
    with serving(plain, api_keys=["key"], allowed_origins=origin) as client:

        def send(method, **headers):
            with contextlib.closing(http.client.HTTPConnection(client.url.removeprefix("http://"))) as connection:
                connection.request(method, "/v1/models", headers=headers)
                response = connection.getresponse()
                return response.status, response.getheader("Access-Control-Allow-Origin")

        own = "http://app.test"
        assert send("OPTIONS", Origin=own, **{"Access-Control-Request-Method": "POST"}) == (200, own)
        assert send("GET", Origin=own) == (401, own)
        assert send("GET", Origin=own, Authorization="Bearer key") == (200, own)
        assert send("GET", Origin="http://app.test.other.test", Authorization="Bearer key") == (403, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_at_once_and_a_disconnect_frees_its_place(folders, stream):
    actor = Actor(folders[0])
    gate = threading.Event()
    actor.says = "x" * 3000
    actor.right = 0
    actor.before_pass = lambda: gate.wait() and None
    with serving(actor, max_requests=1, max_queue=1) as client, contextlib.ExitStack() as cleanup:
        cleanup.callback(gate.set)
        connections = [client.connect(CHAT, {"messages": HI, "stream": stream}) for _ in range(2)]
        wait_until(lambda: client.service.admission.taken == 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            client.chat()
        assert refusal.value.response.headers["retry-after"] == "1"
        for connection in connections:
            connection.close()
        wait_until(lambda: client.service.admission.taken == 0)
        gate.set()
        assert text_of(client, max_tokens=3) == "xxx"
        assert client.metric("dflash2_replies_total", finish="abandoned") == 2
        assert client.metric("dflash2_generated_tokens_total") <= 4


def test_a_silent_stream_is_kept_alive_and_a_stop_drains_it(folders, monkeypatch):
    monkeypatch.setattr(handler, "_QUIET_SECONDS", 0.01)
    actor = Actor(folders[0])
    gate = threading.Event()
    actor.before_pass = lambda: gate.wait() and None
    with serving(actor) as client, contextlib.ExitStack() as cleanup:
        cleanup.callback(gate.set)
        response = client.connect(CHAT, {"messages": HI, "stream": True}).getresponse()
        assert response.readline().startswith(b":")
        client.server.stop()
        wait_until(lambda: client.server._listener.fileno() < 0)
        gate.set()
        assert re.search(r'"finish_reason": "stop".*\[DONE\]', response.read().decode(), re.DOTALL)


def test_a_soak_of_mixed_requests_crosses_nothing_and_levels_off(client, plain):
    asks = [asking(f"Conversation {i}: " + "so " * i) for i in range(20)]
    expected = [plain.chat(ask, SamplingParams(12)).text for ask in asks]
    forms = [
        (CHAT, lambda ask: {"messages": ask, "max_tokens": 12}, lambda a: a["choices"][0]["message"]["content"]),
        ("/v1/messages", lambda ask: {"messages": ask, "max_tokens": 12}, lambda a: a["content"][0]["text"]),
        (
            "/v1/responses",
            lambda ask: {"input": ask, "max_output_tokens": 12},
            lambda a: a["output"][0]["content"][0]["text"],
        ),
    ]

    def visit(seed):
        rng = random.Random(seed)
        which = rng.randrange(20)
        (path, body, read) = rng.choice(forms)
        draw = rng.random()
        if draw < 0.2:
            assert client.send(*rng.choice(REFUSED)[:2])[0] == 400
        elif draw < 0.3:
            assert client.send(path, json.dumps(body(asks[which]))[: rng.randrange(40)])[0] == 400
        elif draw < 0.5:
            with contextlib.closing(client.connect(CHAT, {"messages": asks[which], "stream": draw < 0.45})) as leaving:
                assert draw > 0.4 or leaving.getresponse().readline()
        elif draw < 0.6:
            assert text_of(client, asks[which], stream=True, max_tokens=12) == expected[which]
        else:
            status, text = client.send(path, body(asks[which]))
            assert (status, read(json.loads(text))) == (200, expected[which])

    def generations():
        return sum(type(held) is Generation for held in gc.get_objects())

    def objects_after(seeds):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(visit, seeds))
        wait_until(lambda: not client.service.admission.taken and not client.service.worker._subscribers)
        assert not client.llm._loaded.target.slots
        gc.collect()
        assert generations() <= before + 1  # the worker's latest
        return sys.getallocatedblocks()

    before = generations()
    warm = objects_after(range(200))
    # A request makes hundreds. What stays has a limit: graphs for new shapes of batch, and uvicorn's cancelled timers.
    assert objects_after(range(200, 500)) < warm + 5000
    assert client.metric("dflash2_errors_total", status="500") == 0
    assert client.metric("dflash2_replies_total", finish="abandoned") > 20


def test_a_port_in_use_is_refused_before_any_model_is_loaded(client, capsys):
    assert main(["serve", "--port", client.url.rpartition(":")[2], "--model", "/nowhere"]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def test_the_command_states_its_plan_serves_and_drains_on_sigterm(folders, plain, tmp_path):
    command = [sys.executable, "-m", "dflash2", "serve", "--port", "0", "--model", folders[0], "--strategy", "lookup"]
    with subprocess.Popen(
        [*command, "--device", "cpu", "--max-tokens", "200", "--record", tmp_path], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert re.match("Model: .* on the builtin backend", process.stderr.readline())
            assert re.match("Context: 256 tokens.* at most .* GB of KV cache", process.stderr.readline())
            assert "greedy, up to 200 tokens" in process.stderr.readline()
            assert "Tool calls: JSON in <tool_call> tags, explained in the system" in process.stderr.readline()
            client = Client(re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0])
            assert f"recorded in {tmp_path}" in process.stderr.readline()
            assert client.send("/health")[0] == 200
            chunks = client.chat(stream=True)
            process.send_signal(signal.SIGTERM)
            assert "".join(c.choices[0].delta.content or "" for c in chunks) == plain.chat(HI, SamplingParams(200)).text
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_second_signal_drops_requests_without_a_traceback(folders):
    command = [sys.executable, "-m", "dflash2", "serve", "--port", "0", "--model", folders[0], "--strategy", "plain"]
    with subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(next(line for line in process.stderr if line.startswith("Serving")).split()[-1])
            # A body that never arrives keeps its request under way.
            with contextlib.closing(client.connect(CHAT, "{", {"content-length": "99"})):
                assert client.send("/health")[0] == 200
                for _ in range(2):
                    process.send_signal(signal.SIGTERM)
                    assert process.stderr.readline().startswith("Finishing the requests")
                assert (process.wait(20), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_logits_that_are_not_finite_are_the_servers_error_not_the_clients(model_folder):
    tiny.edit_tensors(model_folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].div_(0))
    with serving(LLM(model_folder, strategy="plain")) as client:
        status, text = client.send(CHAT, {"messages": HI})
    assert (status, "NaN or infinite" in text) == (500, True)
