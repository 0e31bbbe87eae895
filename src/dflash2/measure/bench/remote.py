"""The client for an OpenAI-compatible server, such as vLLM, llama.cpp's or our own."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.chat.template import Message
from dflash2.chat.tools import dump_json, parse_json
from dflash2.config.options import Effort, SamplingParams
from dflash2.config.serving import BENCHMARK_HEADER
from dflash2.engine.contracts import common_length
from dflash2.errors import DFlash2Error
from dflash2.measure.bench.answers import Answer, Difference
from dflash2.replies import assistant_message
from dflash2.util.chat_client import ChatClient


class Server:
    """Timed from this side. Tokens are as the server counts them, or else as `encode` does; chunks are not counted."""

    def __init__(
        self, url: str, model: str, encode: Callable[[str], list[int]], reasoning_effort: Effort | None = None
    ) -> None:
        self._client = ChatClient(url, {BENCHMARK_HEADER: "1"})
        self.name = self._client.host
        self._model = model
        self._encode = encode
        self._reasoning_effort = reasoning_effort

    def answer(self, conversation: Conversation, params: SamplingParams) -> Answer:
        stream = _Stream()
        with self._client.explaining_errors("Check --url and --url-model."):
            for event in self._client.events(self._request_body(conversation, params)):
                stream.add(event)
            answer = stream.answer(self._encode)
        if answer is None:
            raise DFlash2Error(f"{self._client.url} streamed no reply. Give the URL of an OpenAI-compatible server.")
        return answer

    def answer_all(
        self, conversations: Sequence[Conversation], params: SamplingParams, concurrency: int
    ) -> list[Answer]:
        with ThreadPoolExecutor(concurrency) as threads:
            return list(threads.map(lambda conversation: self.answer(conversation, params), conversations))

    def compare(
        self, conversation: Conversation, params: SamplingParams, plain: Answer, answer: Answer
    ) -> Difference | None:
        """A server may parse reasoning and tool calls out of the text, or leave them in it."""
        parsed = _message_text(plain.message)
        if answer.text in (plain.text, parsed):
            return None
        return Difference("text", max(common_length(plain.text, answer.text), common_length(parsed, answer.text)))

    def _request_body(self, conversation: Conversation, params: SamplingParams) -> dict[str, Any]:
        standard = ("max_tokens", "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")
        body = {name: getattr(params, name) for name in standard}
        body |= {"model": self._model, "messages": [_with_json_arguments(each) for each in conversation.messages]}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        # Not every server knows these, so they are sent only when set.
        optional = {
            "tools": conversation.tools,
            "stop": params.stop_strings,
            "reasoning_effort": self._reasoning_effort,
            "min_tokens": params.min_tokens,
            "ignore_eos": params.ignore_eos,
        }
        body |= {name: value for name, value in optional.items() if value}
        # A server fills what a request leaves out with its own defaults, or the model's.
        if params.temperature:
            body |= {"top_k": params.top_k, "min_p": params.min_p}
        body |= dict.fromkeys(["repetition_penalty", "repeat_penalty"], params.repetition_penalty)  # vLLM, llama.cpp
        return body


class _Stream:
    """Gathers the chunks of one streamed chat completion, with the times at which they arrive."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._times: list[float] = []
        self._content = ""
        self._reasoning = ""
        self._calls: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
        self._usage: dict[str, Any] = {}
        self._timings: dict[str, Any] = {}  # llama.cpp's

    def add(self, event: dict[str, Any]) -> None:
        self._usage = event.get("usage") or self._usage
        self._timings = event.get("timings") or self._timings
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            content = delta.get("content") or ""
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            calls = delta.get("tool_calls") or ()
            self._content += content
            self._reasoning += reasoning
            for call in calls:
                for key in ("name", "arguments"):
                    self._calls[call.get("index", 0)][key] += (call.get("function") or {}).get(key) or ""
            if content or reasoning or calls or choice.get("finish_reason"):
                self._times.append(time.perf_counter())

    def answer(self, encode: Callable[[str], list[int]]) -> Answer | None:
        if not self._times:
            return None
        calls = [{"type": "function", "function": function} for function in self._calls.values()]
        message = assistant_message(self._content, self._reasoning, calls)
        text = _message_text(message)
        token_ids = encode(text)
        tokens = int(self._usage.get("completion_tokens") or len(token_ids))
        accepted = (self._usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens") or None
        accepted = self._timings.get("draft_n_accepted", accepted)
        return Answer(
            text=text,
            token_ids=token_ids,
            tokens=tokens,
            passes=None if accepted is None else tokens - 1 - int(accepted),
            time_to_first_token=self._times[0] - self._started,
            decode_seconds=self._times[-1] - self._times[0],
            cached_tokens=int((self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            message=message,
        )


def _message_text(message: Mapping[str, Any]) -> str:
    """Reasoning, content and tool calls in one string, with the calls' JSON spaced in one way."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [each["name"] + dump_json(parse_json(each["arguments"], each["arguments"])) for each in functions]
    return "".join([message.get("reasoning_content", ""), message["content"], *calls])


def _with_json_arguments(message: Message) -> Message:
    """Prompt files give a past call's arguments as an object, and the API takes them as a string."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"].get("arguments", {})
        as_text = arguments if isinstance(arguments, str) else dump_json(arguments)
        calls.append({**call, "function": {**call["function"], "arguments": as_text}})
    return {**message, "tool_calls": calls}
