"""The conversation in Anthropic's Messages API."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.objects import ApiObject, Content, Json, MediaBlock, TextBlock, as_blocks, joined
from dflash2.api.toolbox import Function, Name, Toolbox
from dflash2.chat.messages import assistant_message, past_tool_call
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest
from dflash2.config.options import Effort

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "tool_addition", "tool_removal")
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
    content: Annotated[
        list[Annotated[TextBlock | MediaBlock | ToolReference, Field(discriminator="type")]], BeforeValidator(as_blocks)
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


Block = TextBlock | MediaBlock | ReasoningBlock | ToolUse | ToolResult | ToolAddition | ToolRemoval


class ApiMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, Field(discriminator="type")]], BeforeValidator(as_blocks)] = Field(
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
        return [block for block in self.content if isinstance(block, ToolResult)]

    def messages(self, toolbox: Toolbox) -> list[Json]:
        blocks = self.content
        results = [result.message(toolbox) for result in self.results]
        texts = list(filter(None, _texts(blocks, toolbox)))
        if self.role == "assistant":
            reasoning = "".join(block.thinking for block in blocks if isinstance(block, ReasoningBlock))
            calls = [past_tool_call(each.id, each.name, each.input) for each in blocks if isinstance(each, ToolUse)]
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
            self.passed_over.add(_HOSTED_SEARCH)
        if any(turn.clear_at != "never" for turn in self.messages):
            self.passed_over.add("clear_at")  # taking a message out again would end the cached prefix there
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
    blocks = [block for message in _objects(body.get("messages")) for block in _objects(message.get("content"))]
    return (
        "system" in body
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _OWN_BLOCKS for block in blocks)
    )


def _objects(given: object) -> list[Json]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def _texts(blocks: Iterable[Block | ToolReference], toolbox: Toolbox) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, TextBlock | MediaBlock):
            yield block.text
        elif isinstance(block, ToolReference | ToolAddition | ToolRemoval):
            yield block.announce(toolbox)
