"""Anthropic's /v1/messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dflash2.chat.messages import assistant_message, merge_system_messages, past_tool_call
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest
from dflash2.chat.tools import Tool, parse_json
from dflash2.config.options import Effort
from dflash2.server.apis.base import (
    ApiObject,
    Body,
    Count,
    Parameters,
    ResponseWriter,
    TextBlock,
    Texts,
    as_blocks,
    event,
    joined,
)
from dflash2.server.choices import Block, Choice, Delta
from dflash2.server.errors import ApiError, Json
from dflash2.server.service import GenerationRequest, Service

# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_BILLING_LINE = "x-anthropic-billing-header:"


class ReasoningBlock(ApiObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(ApiObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(ApiObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field(default_factory=list)
    is_error: bool = False


class ApiMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[TextBlock | ReasoningBlock | ToolUse | ToolResult, Field(discriminator="type")]],
        BeforeValidator(as_blocks),
    ]

    def messages(self) -> Iterator[Json]:
        blocks = self.content
        text = joined(block for block in blocks if isinstance(block, TextBlock))
        if self.role == "assistant":
            reasoning = "".join(block.thinking for block in blocks if isinstance(block, ReasoningBlock))
            calls = [
                past_tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)
            ]
            yield assistant_message(text, reasoning, calls)
            return
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for result in results:
            content = ("Error: " if result.is_error else "") + joined(result.content)
            yield {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}
        if text or not results:
            yield {"role": self.role, "content": text}


class CustomTool(ApiObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Parameters
    strict: bool = False


class ToolChoice(ApiObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("give the tool's `name`")
        return self


class Thinking(ApiObject):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Annotated[int, Field(ge=1, le=10**9)] | None = None


class OutputFormat(ApiObject):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(ApiObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    ignored_options = ("metadata", "cache_control", "service_tier", "inference_geo", "speed", "diagnostics")

    messages: Annotated[list[ApiMessage], Field(min_length=1)]
    system: Texts = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    tools: list[CustomTool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def chat(self) -> ChatRequest:
        # Claude Code opens with a line that differs in every request, which would defeat prefix reuse.
        system = joined(block for block in self.system if not block.text.startswith(_BILLING_LINE))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        continued = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        answer_prefix = messages.pop()["content"] if continued else ""
        choice = self.tool_choice
        return ChatRequest(
            merge_system_messages(messages),
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            reasoning=self._reasoning(),
            answer_prefix=answer_prefix,
        )

    def request(self, service: Service) -> GenerationRequest:
        output_format = self.output_config.format
        params = self.sampling(
            service,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output_format.json_schema if output_format else None,
        )
        return GenerationRequest([self.chat()], params)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "MessagesWriter":
        return MessagesWriter(self, service, choices)

    def _reasoning(self) -> Reasoning | None:
        kind = self.thinking.type
        effort = self.output_config.effort
        if kind == "adaptive":
            return Reasoning.at(effort, "output_config.effort")
        return Reasoning("thinking", kind == "enabled", effort, self.thinking.budget_tokens)


class MessagesWriter(ResponseWriter[MessagesBody]):
    _started = False

    def whole(self) -> Json:
        return self._message([_block(block, block.text) for block in self.choices[0].blocks]) | self._ending()

    def events(self, delta: Delta) -> Iterable[str]:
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

    def closing(self) -> Iterable[str]:
        if blocks := self.choices[0].blocks:
            yield event({"type": "content_block_stop", "index": blocks[-1].index})
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    def failure(self, error: ApiError) -> Iterable[str]:
        return [event(error.anthropic())]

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
