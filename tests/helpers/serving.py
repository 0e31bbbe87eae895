"""A real server on loopback, over a tiny random model or one that says what a test tells it to."""

import contextlib
import copy
import http.client
import importlib.util
import json
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import anthropic
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from dflash2 import LLM
from dflash2.config.serving import ServeSettings
from dflash2.engine.contracts import Draft
from dflash2.engine.engine import Engine
from dflash2.server.run import Server, bind
from dflash2.server.service import Service
from dflash2.train.idle.loop import IdleLearning
from helpers import tiny
from helpers.chat_formats import FAMILIES
from helpers.scripted import FunctionTarget, Scripted

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
REAL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")


class Client:
    """The official clients check every answer against their own types."""

    def __init__(self, url):
        self.url = url
        options = {"api_key": "key", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def chat(self, messages=HI, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def connect(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def send(self, path, body=None, headers=None):
        """The status and the text of the answer."""
        with contextlib.closing(self.connect(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextlib.contextmanager
def serving(llm, **settings):
    """A server on the weights of `llm`, with its strategy."""
    loaded = copy.copy(llm._loaded)
    loaded.options = replace(loaded.options, reasoning_effort=settings.pop("reasoning_effort", None))
    settings = ServeSettings(**settings)
    learning = IdleLearning(loaded, llm._speculation, settings) if settings.learn else None
    service = Service(loaded, llm._speculation, settings, learning)
    if isinstance(llm, Actor):
        service.runner.engine = llm.new_engine(service.plan.limits, service.settings.max_requests)
    with bind("127.0.0.1", 0) as listener:
        server = Server(service, listener)
        thread = threading.Thread(target=server.run)
        thread.start()
        client = Client(server.url)
        client.service = service
        client.server = server
        client.llm = llm
        try:
            yield client
        finally:
            server.stop()
            thread.join()


class Actor(LLM):
    """Answers with `says`, which may be a function of the prompt. Its drafts have `right` tokens a pass right."""

    def __init__(self, folder, *, context=4096, **options):
        super().__init__(folder, strategy="plain", **options)
        self.says = "Hello."
        self.right = 5
        self.before_pass = lambda: None
        self._loaded.target.context_length = context
        self._scripts = []
        self._loaded.target.vocab_size = tiny.VOCAB + 4
        self._runner.engine = self.new_engine()
        self._runner.prompts._context_length = context

    @property
    def heard(self):
        return self.tokenizer.decode(self._prompt, range(tiny.VOCAB + 4))

    def new_engine(self, limits=None, max_requests=16):
        rows = torch.eye(tiny.VOCAB + 4)
        target = FunctionTarget(lambda tokens: self.before_pass() or rows[self._ahead(tokens)[0]], len(rows))
        target.context_length = self._loaded.target.context_length
        proposer = Scripted(lambda request: Draft.chain(self._ahead(request.tokens)[: self.right]))
        engine = Engine(target, proposer, {tiny.END}, limits=limits, max_requests=max_requests, prefill_rows=4096)
        submit = engine.submit

        def listen(prompt, *arguments, **options):
            self._prompt = prompt
            says = self.says(self.heard) if callable(self.says) else self.says
            self._scripts.append((list(prompt), self.tokenizer.encode(says)))
            return submit(prompt, *arguments, **options)

        engine.submit = listen
        return engine

    def _ahead(self, tokens):
        """The rest of the reply to the newest prompt that these tokens begin with. It is ignored during prefill."""
        begun = ((prompt, reply) for prompt, reply in reversed(self._scripts) if tokens[: len(prompt)] == prompt)
        prompt, reply = next(begun, ((), ()))
        return [*reply[len(tokens) - len(prompt) :], tiny.END]


def real_actor(folder, template, **options):
    """An `Actor` with a real chat template, which the trl package has."""
    source = (REAL_TEMPLATES / f"{template}.jinja").read_text()
    tiny.save_tokenizer(folder, template=source, **FAMILIES["muse" if "muse" in template else "qwen3"].markers)
    return Actor(folder, **options)


def tagged_call(name, **arguments):
    """A call as Qwen3.5 and later write it."""
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
