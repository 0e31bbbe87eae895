"""Anthropic's /v1/messages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from dflash2.api.base import ConversationBody, Count, GenerationRequest, ResponseWriter, ServedModel, event
from dflash2.api.choices import Choice, Delta
from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.errors import ApiError
from dflash2.api.objects import ApiObject, Content, Json, MediaPart, TextPart, as_parts, joined
from dflash2.api.toolbox import Function, Name, Toolbox
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest, past_tool_call
from dflash2.chat.tools import parse_json
from dflash2.config.options import Effort
from dflash2.replies import assistant_message
from dflash2.runner.parts import Part

_OWN_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "tool_addition", "tool_removal")
_HOSTED_SEARCH = "tool_search_tool"


class Typed(ApiObject):
    """Refuses another kind of tool by its type, before its other fields are missed."""

    type: Literal[
        "custom",
        "tool_search_tool_regex",
        "tool_search_tool_regex_20251119",
        "tool_search_tool_bm25",
        "tool_search_tool_bm25_20251119",
    ] = "custom"


class ApiTool(Function, Typed): ...


class ToolReference(ApiObject):
    type: Literal["tool_reference"]
    name: Name = Field(validation_alias=AliasChoices("tool_name", "name"))

    def announce(self, toolbox: Toolbox) -> str:
        return toolbox.load(self.name)


class ToolDefinition(ApiObject):
    type: Literal["tool_definition"]
    definition: ApiTool

    def announce(self, toolbox: Toolbox) -> str:
        return toolbox.add([self.definition.define()])


class ToolAddition(ApiObject):
    type: Literal["tool_addition"]
    tool: ToolReference | ToolDefinition = Field(discriminator="type")

    def announce(self, toolbox: Toolbox) -> str:
        return self.tool.announce(toolbox)


class ToolRemoval(ApiObject):
    type: Literal["tool_removal"]
    tool: ToolReference

    def announce(self, toolbox: Toolbox) -> str:
        return f"The tool {self.tool.name} is no longer available."


class ReasoningPart(ApiObject):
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
    content: Annotated[
        list[Annotated[TextPart | MediaPart | ToolReference, Field(discriminator="type")]], BeforeValidator(as_parts)
    ] = Field(default_factory=list)
    is_error: bool = False

    def message(self, toolbox: Toolbox) -> Json:
        content = ("Error: " if self.is_error else "") + "\n".join(_texts(self.content, toolbox))
        return {"role": "tool", "content": content, "tool_call_id": self.tool_use_id}


class OutputFormat(ApiObject):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(ApiObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


ContentPart = TextPart | MediaPart | ReasoningPart | ToolUse | ToolResult | ToolAddition | ToolRemoval


class ApiMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[ContentPart, Field(discriminator="type")]], BeforeValidator(as_parts)] = Field(
        default_factory=list
    )
    output_config: OutputConfig | None = None  # a system message may bring this alone
    clear_at: str = "never"

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("give its text as `content`")
        return self

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.content if isinstance(part, ToolResult)]

    def messages(self, toolbox: Toolbox) -> list[Json]:
        parts = self.content
        results = [result.message(toolbox) for result in self.results]
        texts = list(filter(None, _texts(parts, toolbox)))
        if self.role == "assistant":
            reasoning = "".join(part.thinking for part in parts if isinstance(part, ReasoningPart))
            calls = [past_tool_call(each.id, each.name, each.input) for each in parts if isinstance(each, ToolUse)]
            return [assistant_message("\n".join(texts), reasoning, calls)]
        # Claude Code's reminders are not the user's words, and must not begin a turn, which would drop reasoning.
        if results and all(text.lstrip().startswith("<system-reminder>") for text in texts):
            results[-1]["content"] = "\n\n".join([results[-1]["content"], *texts])
            return results
        if self.role == "system" and not texts:
            return results
        return [*results, {"role": self.role, "content": "\n".join(texts)}]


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
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: Annotated[int, Field(ge=1, le=10**9)] | None = None


class MessagesConversation(ApiConversation):
    reasoning_hints = ("output_config.effort",)

    messages: Annotated[list[ApiMessage], Field(min_length=1)]
    system: Content = Field(default_factory=list)
    tools: list[ApiTool] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def _convert(self) -> ChatRequest:
        refuse_new_media("messages", [("tool" if each.results else each.role, each.content) for each in self.messages])
        own_tools = [tool for tool in self.tools if tool.type == "custom"]
        client_searches = len(own_tools) == len(self.tools)
        if not client_searches:
            self.ignored_hints.add(_HOSTED_SEARCH)
        if any(turn.clear_at != "never" for turn in self.messages):
            self.ignored_hints.add("clear_at")  # taking a message out again would end the cached prefix there
        self.toolbox.declare((tool.define() for tool in own_tools), may_defer=client_searches)
        messages = [message for turn in self.messages for message in turn.messages(self.toolbox)]
        if system := joined(self.system):
            messages.insert(0, {"role": "system", "content": system})
        choice = self.tool_choice
        return self._chat_request(
            messages,
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            reasoning=self._reasoning(),
        )

    def _reasoning(self) -> Reasoning | None:
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        if self.thinking.type == "adaptive":
            return Reasoning.at(effort, "output_config.effort")
        return Reasoning("thinking", self.thinking.type == "enabled", effort, self.thinking.budget_tokens)


def is_anthropic(body: Mapping[str, Any]) -> bool:
    """Whether a body with `messages` has anything that chat completions lack. If not, the two read alike."""
    parts = [part for message in _objects(body.get("messages")) for part in _objects(message.get("content"))]
    return (
        "system" in body
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(part.get("type") in _OWN_PARTS for part in parts)
    )


def _objects(given: object) -> list[Json]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def _texts(parts: Iterable[ContentPart | ToolReference], toolbox: Toolbox) -> Iterator[str]:
    for part in parts:
        if isinstance(part, TextPart | MediaPart):
            yield part.text
        elif isinstance(part, ToolReference | ToolAddition | ToolRemoval):
            yield part.announce(toolbox)


# For each kind of part, the type of its deltas and the key of their text.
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

    def request(self, served: ServedModel) -> GenerationRequest:
        output_format = self.output_config.format
        params = self.sampling(
            served,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output_format.json_schema if output_format else None,
        )
        return GenerationRequest([self.served_chat(served)], params)

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "MessagesWriter":
        return MessagesWriter(self, served, choices)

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
        return self._message([_content_block(part, part.text) for part in self.choices[0].kept_parts]) | self._ending()

    def events(self, delta: Delta) -> Iterable[str]:
        self._check_calls(delta.choice)
        if not self._started:  # only now is it known how much of the prompt was cached
            self._started = True
            yield event({"type": "message_start", "message": self._message([])})
        for part, text, _, opens in delta.parts:
            if opens:
                if part.index:
                    yield event({"type": "content_block_stop", "index": part.index - 1})
                yield event(
                    {"type": "content_block_start", "index": part.index, "content_block": _content_block(part, "")}
                )
            kind, key = _DELTAS[part.kind]
            yield event({"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}})

    def keep_alive(self) -> Iterable[str]:
        return [event({"type": "ping"})]

    def closing(self) -> Iterable[str]:
        if parts := self.choices[0].parts:
            yield event({"type": "content_block_stop", "index": parts[-1].index})
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    def failure(self, error: ApiError) -> Iterable[str]:
        return [event(error.anthropic())]

    def _check_calls(self, choice: Choice) -> None:
        """This API cannot take a part back, and its clients read unfinished arguments as if they were whole.

        They know that `max_tokens` cuts the last part short. After an error, Claude Code asks again without a stream.
        """
        if any(part.withdrawn for part in (choice.parts[:-1] if choice.finish == "length" else choice.parts)):
            message = "The model wrote a malformed tool call. Without `stream`, it is returned as text."
            raise ApiError(500, message, code="malformed_tool_call")

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._served.name}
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
            "input_tokens": choice.prompt_tokens - choice.usage.cached,
            "cache_read_input_tokens": choice.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.usage.tokens,
            "output_tokens_details": {
                "thinking_tokens": choice.usage.reasoning,
                "accepted_prediction_tokens": choice.usage.accepted,
            },
        }


def _content_block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": parse_json(text, {})}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
