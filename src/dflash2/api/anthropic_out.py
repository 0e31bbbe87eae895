"""Anthropic's /v1/messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dflash2.api.anthropic import MessagesConversation
from dflash2.api.base import ConversationBody, Count, ResponseWriter, event
from dflash2.api.choices import Block, Choice, Delta
from dflash2.api.errors import ApiError, Json
from dflash2.chat.request import ChatRequest
from dflash2.chat.tools import parse_json
from dflash2.server.service import GenerationRequest, Service

# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesBody(ConversationBody, MessagesConversation):
    hints = (
        *("metadata", "cache_control", "context_management", "service_tier", "inference_geo", "speed", "diagnostics"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "output_config.task_budget"),
    )

    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None

    def request(self, service: Service) -> GenerationRequest:
        output_format = self.output_config.format
        params = self.sampling(
            service,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output_format.json_schema if output_format else None,
        )
        return GenerationRequest([self.served_chat(service)], params)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "MessagesWriter":
        return MessagesWriter(self, service, choices)

    def _convert(self) -> ChatRequest:
        """A final assistant message is the start of the answer."""
        chat = super()._convert()
        *earlier, last = chat.messages
        if earlier and last["role"] == "assistant" and "tool_calls" not in last:
            return replace(chat, messages=earlier, answer_prefix=last["content"])
        return chat


class MessagesWriter(ResponseWriter[MessagesBody]):
    _started = False

    def whole(self) -> Json:
        return self._message([_block(block, block.text) for block in self.choices[0].kept_blocks]) | self._ending()

    def events(self, delta: Delta) -> Iterable[str]:
        self._check_calls(delta.choice)
        if not self._started:  # only now is it known how much of the prompt was cached
            self._started = True
            yield event({"type": "message_start", "message": self._message([])})
        for block, text, _, opens in delta.blocks:
            if opens:
                if block.index:
                    yield event({"type": "content_block_stop", "index": block.index - 1})
                yield event({"type": "content_block_start", "index": block.index, "content_block": _block(block, "")})
            kind, key = _DELTAS[block.kind]
            yield event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def keep_alive(self) -> Iterable[str]:
        return [event({"type": "ping"})]

    def closing(self) -> Iterable[str]:
        if blocks := self.choices[0].blocks:
            yield event({"type": "content_block_stop", "index": blocks[-1].index})
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    def failure(self, error: ApiError) -> Iterable[str]:
        return [event(error.anthropic())]

    def _check_calls(self, choice: Choice) -> None:
        """This API cannot take a block back, and its clients read unfinished arguments as if they were whole.

        They know that `max_tokens` cuts the last block short. After an error, Claude Code asks again without a stream.
        """
        if any(block.withdrawn for block in (choice.blocks[:-1] if choice.finish == "length" else choice.blocks)):
            message = "The model wrote a malformed tool call. Without `stream`, it is returned as text."
            raise ApiError(500, message, code="malformed_tool_call")

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._service.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Json:
        (choice,) = self.choices
        reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
        reason = reasons.get(choice.finish or "", "stop_sequence" if choice.generation.stop_string else "end_turn")
        return {
            "stop_reason": reason,
            "stop_sequence": choice.generation.stop_string if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        (choice,) = self.choices
        return {
            "input_tokens": choice.prompt_tokens - choice.cached,
            "cache_read_input_tokens": choice.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.tokens,
            "output_tokens_details": {
                "thinking_tokens": choice.reasoning_tokens,
                "accepted_prediction_tokens": choice.accepted,
            },
        }


def _block(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": parse_json(text, {})}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
