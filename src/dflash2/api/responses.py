"""The conversation in OpenAI's Responses API. Nothing is stored, so each request brings its whole history."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.objects import ApiObject, Content, Json, joined
from dflash2.api.toolbox import ClientName, Custom, Definition, Function, Name, Parameters
from dflash2.chat.messages import assistant_message, past_tool_call
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest
from dflash2.chat.tools import Tool
from dflash2.config.options import Effort
from dflash2.errors import FieldError

_SEARCH = ClientName("tool_search", kind="tool_search")


class FunctionTool(Function):
    type: Literal["function"]
    namespace: Name = Field("", exclude=True)  # in a tool choice


class CustomTool(Custom):
    type: Literal["custom"]
    namespace: Name = Field("", exclude=True)


NamedTools = list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class Namespace(ApiObject):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: NamedTools

    def definitions(self) -> list[Definition]:
        """A template has no place for the namespace's description, so its first tool carries it."""
        definitions = [tool.define(self.name) for tool in self.tools]
        if definitions:
            known, tool, deferred = definitions[0]
            described = replace(tool, description=f"{self.description}\n\n{tool.description}".strip())
            definitions[0] = Definition(known, described, deferred)
        return definitions


class ToolSearch(ApiObject):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = ""
    parameters: Parameters = Field(default_factory=dict, validate_default=True)


class HostedTool(ApiObject):
    """One that OpenAI's servers would run, and that Codex offers beside its own without being asked to."""

    type: Literal["web_search", "image_generation"]


ApiTool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool, Field(discriminator="type")]


class AllowedTools(ApiObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: NamedTools


NamedChoice = Annotated[FunctionTool | CustomTool | AllowedTools, Field(discriminator="type")]


class ReasoningOptions(ApiObject):
    effort: Effort | None = None


class MessageItem(ApiObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class AgentMessage(ApiObject):
    """From another of Codex's agents."""

    type: Literal["agent_message"]
    content: Content


class ReasoningItem(ApiObject):
    type: Literal["reasoning"]
    content: Content = Field(default_factory=list)


class CallItem(ApiObject):
    type: Literal["function_call"]
    call_id: str
    name: Name
    namespace: Name = ""
    arguments: str | Json


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]  # type: ignore[assignment]
    arguments: Annotated[Json, BeforeValidator(lambda text: {"input": text})] = Field(validation_alias="input")


class SearchCallItem(CallItem):
    type: Literal["tool_search_call"]  # type: ignore[assignment]
    call_id: str = ""
    name: str = _SEARCH.name


class OutputItem(ApiObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content


class ToolsItem(ApiObject):
    """Tools that a search found, or that the client adds."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: list[ApiTool]


class ConfigurationUpdate(ApiObject):
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: None = None
    tools: None = None


class HostedCall(ApiObject):
    """It is in a session that began on OpenAI's servers, and holds nothing for a model to read."""

    type: Literal["web_search_call", "image_generation_call"]


Item = (
    MessageItem
    | AgentMessage
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | SearchCallItem
    | OutputItem
    | ToolsItem
    | ConfigurationUpdate
    | HostedCall
)


def _as_items(given: object) -> object:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


class ResponsesConversation(ApiConversation):
    reasoning_hints = ("reasoning.effort",)

    input: Annotated[
        list[Annotated[Item, Field(discriminator="type")]], Field(min_length=1), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    tools: list[ApiTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)

    def _convert(self) -> ChatRequest:
        refuse_new_media("input", [(_role(item), getattr(item, "content", ())) for item in self.input])
        opening = list(itertools.takewhile(lambda item: _role(item) == "system", self.input))
        self._declare([*self.tools, *(tool for item in opening if isinstance(item, ToolsItem) for tool in item.tools)])
        items = [item for item in opening if not isinstance(item, ToolsItem)] + self.input[len(opening) :]
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += self._messages(items)
        updates = [item.reasoning.effort for item in self.input if isinstance(item, ConfigurationUpdate)]
        effort = next(filter(None, reversed(updates)), self.reasoning.effort)
        return self._chat_request(
            messages,
            **self._choice(),
            parallel_calls=self.parallel_tool_calls,
            reasoning=Reasoning.at(effort, "reasoning.effort"),
        )

    def _declare(self, tools: list[ApiTool]) -> None:
        """Without a search that the client runs, deferred tools are listed like the others."""
        definitions = list(self._definitions(tools))
        hosted = [tool.type for tool in tools if isinstance(tool, HostedTool)]
        if hosted and not definitions:
            raise FieldError(f"This server cannot run the tool {hosted[0]!r}. Leave it out of `tools`.", "tools")
        self.toolbox.declare(definitions, may_defer=any(each.known == _SEARCH for each in definitions))

    def _definitions(self, tools: Iterable[ApiTool]) -> Iterator[Definition]:
        for tool in tools:
            if isinstance(tool, Namespace):
                yield from tool.definitions()
            elif isinstance(tool, FunctionTool | CustomTool):
                yield tool.define()
            elif isinstance(tool, ToolSearch) and tool.execution == "client":
                yield Definition(_SEARCH, Tool(_SEARCH.name, tool.description, tool.parameters))
            else:
                self.passed_over.add(tool.type)

    def _messages(self, items: Iterable[Item]) -> Iterator[Json]:
        """The assistant's items in a row are one turn."""
        read = (item for item in items if not isinstance(item, ConfigurationUpdate | HostedCall))
        for role, run in itertools.groupby(read, _role):
            if role == "assistant":
                yield _assistant_turn(list(run))
                continue
            for item in run:
                if isinstance(item, MessageItem | AgentMessage):
                    yield {"role": role, "content": joined(item.content)}
                elif isinstance(item, OutputItem):
                    yield {"role": role, "content": joined(item.output), "tool_call_id": item.call_id}
                elif isinstance(item, ToolsItem):
                    message = {"role": role, "content": self.toolbox.add(self._definitions(item.tools))}
                    yield message | {"tool_call_id": item.call_id} if role == "tool" else message

    def _choice(self) -> dict[str, Any]:
        def flat_name(tool: FunctionTool | CustomTool) -> str:
            return self.toolbox.flat_name(ClientName(tool.name, tool.namespace))

        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tool_choice": choice}
        if isinstance(choice, AllowedTools):
            return {"tool_choice": choice.mode, "allowed_tools": set(map(flat_name, choice.tools))}
        return {"tool_choice": "required", "forced_tool": flat_name(choice)}


def _role(item: Item) -> str:
    if isinstance(item, MessageItem):
        return "system" if item.role == "developer" else item.role
    if isinstance(item, ReasoningItem | CallItem | HostedCall):
        return "assistant"
    return "user" if isinstance(item, AgentMessage) else "tool" if item.type.endswith("_output") else "system"


def _assistant_turn(items: list[Item]) -> Json:
    calls = [item for item in items if isinstance(item, CallItem)]
    return assistant_message(
        joined(block for item in items if isinstance(item, MessageItem) for block in item.content),
        joined(block for item in items if isinstance(item, ReasoningItem) for block in item.content),
        [past_tool_call(call.call_id, ClientName(call.name, call.namespace).flat, call.arguments) for call in calls],
    )
