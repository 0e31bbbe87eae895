"""OpenAI's /v1/responses, without stored state: each request brings its whole history."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NoReturn

from pydantic import BeforeValidator, Field

from dflash2.api.base import ConversationBody, Count, Format, ResponseWriter, TopLogprobs, event
from dflash2.api.choice_lists import OPENAI_HINTS
from dflash2.api.choices import Block, Choice, Delta
from dflash2.api.errors import ApiError, Json
from dflash2.api.objects import ApiObject
from dflash2.api.responses import ResponsesConversation
from dflash2.chat.tools import parse_json
from dflash2.server.service import GenerationRequest, Service

# The name that a block's events share, and the key of its whole text in the last of them. A search has none.
_EVENTS = {
    "text": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}


def _stateless(_: object) -> NoReturn:
    raise ValueError("this server stores nothing, so send the whole history as `input`")


class TextOptions(ApiObject):
    format: Format = Field(default_factory=Format)


class ResponsesBody(ConversationBody, ResponsesConversation):
    hints = (*OPENAI_HINTS, "stream_options", "client_metadata", "context_management", "text.verbosity")

    max_output_tokens: Count | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    previous_response_id: Annotated[None, BeforeValidator(_stateless)] = None
    conversation: Annotated[None, BeforeValidator(_stateless)] = None
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def request(self, service: Service) -> GenerationRequest:
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        params = self.sampling(
            service,
            max_tokens=self.max_output_tokens,
            json_schema=self.text.format.required_schema(),
            logprobs=self.top_logprobs if with_logprobs else None,
        )
        return GenerationRequest([self.served_chat(service)], params)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "ResponsesWriter":
        return ResponsesWriter(self, service, choices)


class ResponsesWriter(ResponseWriter[ResponsesBody]):
    _sent = 0

    def whole(self) -> Json:
        (choice,) = self.choices
        cut_off = choice.finish == "length"
        return self._response("incomplete" if cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._whole_item(block) for block in choice.kept_blocks],
            "usage": {
                "input_tokens": choice.prompt_tokens,
                "input_tokens_details": {"cached_tokens": choice.cached, "cache_write_tokens": 0},
                "output_tokens": choice.tokens,
                "output_tokens_details": {
                    "reasoning_tokens": choice.reasoning_tokens,
                    "accepted_prediction_tokens": choice.accepted,
                },
                "total_tokens": choice.prompt_tokens + choice.tokens,
            },
        }

    def opening(self) -> Iterable[str]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def events(self, delta: Delta) -> Iterable[str]:
        for block, text, logprobs, opens in delta.blocks:
            if opens:
                if block.index:
                    yield from self._close(delta.choice.blocks[block.index - 1])
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
                if block.kind != "call":
                    yield self._block_event("content_part.added", block, part=_part(block, "", []))
            if names := _EVENTS.get(self._kind(block)):
                added = self.body.call_input(block, text) if block.kind == "call" else text
                yield self._block_event(
                    f"{names[0]}.delta", block, delta=added, logprobs=self._logprob_entries(logprobs)
                )

    def keep_alive(self) -> Iterable[str]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def closing(self) -> Iterable[str]:
        for block in self.choices[0].blocks[-1:]:
            yield from self._close(block)
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterable[str]:
        cause = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": error.message}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]

    def _close(self, block: Block) -> Iterator[str]:
        if block.withdrawn:  # Codex runs a call as soon as its item is done
            return
        item = self._whole_item(block)
        if names := _EVENTS.get(self._kind(block)):
            name, key = names
            whole = {key: item[key] if block.kind == "call" else block.text}
            yield self._block_event(f"{name}.done", block, logprobs=self._logprob_entries(block.logprobs), **whole)
        if block.kind != "call":
            yield self._block_event("content_part.done", block, part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _whole_item(self, block: Block) -> Json:
        if block.kind == "call":
            return self._item(block, "completed", self.body.call_input(block))
        (choice,) = self.choices
        status = "incomplete" if choice.finish == "length" and block is choice.blocks[-1] else "completed"
        return self._item(block, status) | {
            "content": [_part(block, block.text, self._logprob_entries(block.logprobs))]
        }

    def _kind(self, block: Block) -> str:
        return self.body.client_name(block).kind if block.kind == "call" else block.kind

    def _item(self, block: Block, status: str, arguments: str = "") -> Json:
        """A block without its content."""
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": f"rs_{block.id}", "status": status, "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "id": f"msg_{block.id}", "status": status, "role": "assistant", "content": []}
        name, namespace, kind = self.body.client_name(block)
        call: Json = {"call_id": f"call_{block.id}", "status": status}
        if kind == "tool_search":
            search = {"execution": "client", "arguments": parse_json(arguments, {})}
            return {"type": "tool_search_call", "id": f"tsc_{block.id}"} | call | search
        call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", "id": f"ctc_{block.id}", "input": arguments} | call
        return {"type": "function_call", "id": f"fc_{block.id}", "arguments": arguments} | call

    def _response(self, status: str) -> Json:
        given = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "status": status}
        echoed = self.body.model_dump(include=given | {"temperature", "top_p"})
        return head | {"model": self._service.model, "output": [], "error": None} | echoed

    def _block_event(self, name: str, block: Block, **fields: object) -> str:
        if block.kind != "text":
            fields.pop("logprobs", None)
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._item(block, "")["id"], output_index=block.index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        self._sent += 1
        return event({"type": f"response.{name}", "sequence_number": self._sent - 1} | fields)


def _part(block: Block, text: str, logprobs: list[Json]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
