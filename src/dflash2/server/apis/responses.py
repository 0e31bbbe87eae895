"""OpenAI's /v1/responses, without stored state: each request brings its whole history."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NoReturn

from pydantic import BeforeValidator, Field

from dflash2.chat.messages import assistant_message, merge_system_messages, past_tool_call
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest
from dflash2.config.options import Effort
from dflash2.server.apis.base import (
    ApiObject,
    Body,
    Count,
    Format,
    Function,
    ResponseWriter,
    Texts,
    TopLogprobs,
    event,
    joined,
)
from dflash2.server.apis.choice_lists import OPENAI_IGNORED
from dflash2.server.choices import Block, Choice, Delta
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import GenerationRequest, Service

# The name that a block's events share, and the key of its whole text in the last of them.
_EVENTS = {
    "text": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}


class MessageItem(ApiObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class ReasoningBlock(ApiObject):
    type: Literal["reasoning"]
    content: Texts = Field(default_factory=list)


class CallItem(ApiObject):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(ApiObject):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _as_items(given: object) -> object:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


def _stateless(_: object) -> NoReturn:
    raise ValueError("this server stores nothing, so send the whole history as `input`")


Item = Annotated[MessageItem | ReasoningBlock | CallItem | CallOutputItem, Field(discriminator="type")]


class Typed(ApiObject):
    """Refuses another kind of tool by its type, before its other fields are missed."""

    type: Literal["function"]


class FunctionTool(Function, Typed): ...


class TextOptions(ApiObject):
    format: Format = Field(default_factory=Format)
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(ApiObject):
    effort: Effort | None = None


class ResponsesBody(Body):
    ignored_options = (*OPENAI_IGNORED, "stream_options", "client_metadata")

    input: Annotated[list[Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    previous_response_id: Annotated[None, BeforeValidator(_stateless)] = None
    conversation: Annotated[None, BeforeValidator(_stateless)] = None
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def chat(self) -> ChatRequest:
        choice = self.tool_choice
        return ChatRequest(
            merge_system_messages(list(self._messages())),
            [tool.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            forced_tool=None if isinstance(choice, str) else choice.name,
            parallel_calls=self.parallel_tool_calls,
            reasoning=Reasoning.at(self.reasoning.effort, "reasoning.effort"),
        )

    def request(self, service: Service) -> GenerationRequest:
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        params = self.sampling(
            service,
            max_tokens=self.max_output_tokens,
            json_schema=self.text.format.required_schema(),
            logprobs=self.top_logprobs if with_logprobs else None,
        )
        return GenerationRequest([self.chat()], params)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "ResponsesWriter":
        return ResponsesWriter(self, service, choices)

    def _messages(self) -> Iterator[Json]:
        """The assistant's items in a row are one turn."""
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        for own, run in itertools.groupby(self.input, _is_assistants):
            items = list(run)
            if own:
                yield assistant_message(
                    joined(block for item in items if isinstance(item, MessageItem) for block in item.content),
                    joined(block for item in items if isinstance(item, ReasoningBlock) for block in item.content),
                    [
                        past_tool_call(item.call_id, item.name, item.arguments)
                        for item in items
                        if isinstance(item, CallItem)
                    ],
                )
                continue
            for item in items:
                if isinstance(item, CallOutputItem):
                    yield {"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id}
                elif isinstance(item, MessageItem):
                    yield {"role": "user" if item.role == "user" else "system", "content": joined(item.content)}


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


class ResponsesWriter(ResponseWriter[ResponsesBody]):
    _sent = 0

    def whole(self) -> Json:
        (choice,) = self.choices
        cut_off = choice.finish == "length"
        return self._response("incomplete" if cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._whole_item(block) for block in choice.blocks],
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
                yield self._event("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
                if block.kind != "call":
                    yield self._block_event("content_part.added", block, part=_part(block, "", []))
            yield self._block_event(
                f"{_EVENTS[block.kind][0]}.delta", block, delta=text, logprobs=self._logprob_entries(logprobs)
            )

    def closing(self) -> Iterable[str]:
        for block in self.choices[0].blocks[-1:]:
            yield from self._close(block)
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterable[str]:
        cause = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": error.message}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]

    def _close(self, block: Block) -> Iterator[str]:
        name, key = _EVENTS[block.kind]
        item = self._whole_item(block)
        yield self._block_event(
            f"{name}.done", block, logprobs=self._logprob_entries(block.logprobs), **{key: block.text}
        )
        if block.kind != "call":
            yield self._block_event("content_part.done", block, part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _whole_item(self, block: Block) -> Json:
        if block.kind == "call":
            return _item(block, "completed") | {"arguments": block.text}
        (choice,) = self.choices
        status = "incomplete" if choice.finish == "length" and block is choice.blocks[-1] else "completed"
        return _item(block, status) | {"content": [_part(block, block.text, self._logprob_entries(block.logprobs))]}

    def _response(self, status: str) -> Json:
        given = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "status": status}
        echoed = self.body.model_dump(include=given | {"temperature", "top_p"})
        return head | {"model": self._service.model, "output": [], "error": None} | echoed

    def _block_event(self, name: str, block: Block, **fields: object) -> str:
        if block.kind != "text":
            fields.pop("logprobs", None)
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=_item(block, "")["id"], output_index=block.index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        self._sent += 1
        return event({"type": f"response.{name}", "sequence_number": self._sent - 1} | fields)


def _item(block: Block, status: str) -> Json:
    """A block without its text."""
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": ""}
        return {"type": "function_call", "id": f"fc_{block.id}", "status": status} | call
    if block.kind == "reasoning":
        return {"type": "reasoning", "id": f"rs_{block.id}", "status": status, "summary": [], "content": []}
    return {"type": "message", "id": f"msg_{block.id}", "status": status, "role": "assistant", "content": []}


def _part(block: Block, text: str, logprobs: list[Json]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
