"""What a benchmark races: our own strategies, and any OpenAI-compatible server."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from dflash2.bench.answers import Answer, Difference, explain
from dflash2.config.options import SamplingParams, Speculation
from dflash2.core import common_length
from dflash2.data.prompts import Conversation
from dflash2.errors import DFlash2Error, first_line
from dflash2.kv_cache.prefix_cache import KVBudget
from dflash2.loader.model import LoadedModel
from dflash2.replies import Reply
from dflash2.runner import Runner

KEY_VARIABLE = "DFLASH2_URL_KEY"
_TIMEOUT = 600  # seconds without a byte


class Client(Protocol):
    name: str

    def answer(self, asked: Conversation, params: SamplingParams) -> Answer: ...

    def answer_all(self, asked: Sequence[Conversation], params: SamplingParams, at_once: int) -> list[Answer]: ...

    def compare(self, asked: Conversation, params: SamplingParams, plain: Answer, own: Answer) -> Difference | None:
        """How its `own` answer differs from plain decoding's, if it does."""


class Strategy:
    def __init__(self, loaded: LoadedModel, speculation: Speculation, prefix_entries: int = 0) -> None:
        self.name = speculation.strategy + (f"/{speculation.width}" if speculation.width else "")
        self._speculation = speculation
        self._runner = Runner.of(loaded, speculation, budget=KVBudget(prefix_entries=prefix_entries))

    def with_reuse(self) -> "Strategy":
        return Strategy(self._runner.loaded, self._speculation, prefix_entries=1)

    def answer(self, asked: Conversation, params: SamplingParams) -> Answer:
        return _answer(self._runner.generate([self.encode(asked)], params)[0])

    def answer_all(self, asked: Sequence[Conversation], params: SamplingParams, at_once: int) -> list[Answer]:
        runner = Runner.of(self._runner.loaded, self._speculation, max_requests=at_once)
        return [_answer(reply) for reply in runner.generate([self.encode(each) for each in asked], params)]

    def compare(self, asked: Conversation, params: SamplingParams, plain: Answer, own: Answer) -> Difference | None:
        if own.token_ids == plain.token_ids:
            return None
        if self._speculation.verification == "rejection" and params.temperature:
            return Difference("draw", common_length(plain.token_ids, own.token_ids))
        return explain(self._runner.loaded.target, self.encode(asked), params, plain.token_ids, own.token_ids)

    def encode(self, asked: Conversation) -> list[int]:
        """The prompt, if it leaves room for a reply."""
        prompt = self._runner.prompt(asked).tokens
        self._runner.engine.check(prompt, SamplingParams())
        return prompt


def _answer(reply: Reply) -> Answer:
    stats, tokens = reply.stats, reply.token_ids
    times = stats.time_to_first_token, stats.decode_seconds
    return Answer(reply.text, tokens, len(tokens), stats.passes, *times, stats.cached_tokens)


class Server:
    """Timed from the client. Tokens are the server's count or, failing that, our tokenizer's; never chunks."""

    def __init__(self, url: str, model: str, encode: Callable[[str], list[int]]) -> None:
        if not url.startswith(("http://", "https://")):
            raise DFlash2Error(f"{url} is not a URL. Write it as http://127.0.0.1:8080/v1.")
        base = url.rstrip("/").removesuffix("/chat/completions")
        self._url = (base if base.count("/") > 2 else f"{base}/v1") + "/chat/completions"
        self.name, self._model, self._encode = base.split("/")[2], model, encode

    def answer(self, asked: Conversation, params: SamplingParams) -> Answer:
        started, text, times = time.perf_counter(), "", []
        closing: dict[str, Any] = {}
        try:
            for event in self._events(asked, params):
                closing |= {key: event[key] for key in ("usage", "timings") if event.get(key)}
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    piece = (delta.get("reasoning_content") or delta.get("reasoning") or "") + (
                        delta.get("content") or ""
                    )
                    if piece or choice.get("finish_reason"):
                        text += piece
                        times.append(time.perf_counter())
        except urllib.error.HTTPError as error:
            said = " ".join(error.read(300).decode(errors="replace").split())
            raise DFlash2Error(f"{self._url} answered {error.code}: {said}. Check --url and --url-model.") from None
        except (OSError, ValueError, TypeError, AttributeError, http.client.HTTPException) as error:
            raise DFlash2Error(
                f"{self._url} gave no reply ({first_line(error)}). Check that the server is up."
            ) from None
        if not times:
            raise DFlash2Error(f"{self._url} streamed no reply. Give the URL of an OpenAI-compatible server.")
        token_ids, usage = self._encode(text), closing.get("usage", {})
        tokens = usage.get("completion_tokens") or len(token_ids)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        accepted = (usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens") or None
        accepted = closing.get("timings", {}).get("draft_n_accepted", accepted)  # llama.cpp's count
        passes = None if accepted is None else tokens - 1 - accepted
        return Answer(text, token_ids, tokens, passes, times[0] - started, times[-1] - times[0], cached)

    def answer_all(self, asked: Sequence[Conversation], params: SamplingParams, at_once: int) -> list[Answer]:
        with ThreadPoolExecutor(at_once) as clients:
            return list(clients.map(lambda each: self.answer(each, params), asked))

    def compare(self, asked: Conversation, params: SamplingParams, plain: Answer, own: Answer) -> Difference | None:
        return None if own.text == plain.text else Difference("text", common_length(plain.text, own.text))

    def _events(self, asked: Conversation, params: SamplingParams) -> Iterator[dict[str, Any]]:
        standard = ("max_tokens", "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")
        body = {name: getattr(params, name) for name in standard}
        body |= {"model": self._model, "messages": asked.messages}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if asked.tools:
            body["tools"] = asked.tools
        if params.stop_strings:
            body["stop"] = params.stop_strings
        if params.temperature:  # left out, some servers would filter by their own defaults
            body |= {"top_k": params.top_k, "min_p": params.min_p}
        if params.repetition_penalty != 1:
            body |= dict.fromkeys(["repetition_penalty", "repeat_penalty"], params.repetition_penalty)
        request = urllib.request.Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if event.get("error"):
                        raise ValueError(event["error"])
                    yield event
