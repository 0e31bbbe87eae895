"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole history."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, Field

from dflash2.api.base import (
    ConversationBody,
    Count,
    GenerationRequest,
    ResponseFormat,
    ResponseWriter,
    ServedModel,
    TopLogprobs,
    event,
)
from dflash2.api.choice_lists import OPENAI_HINTS
from dflash2.api.choices import Choice, Delta
from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.errors import ApiError
from dflash2.api.objects import ApiObject, Content, Json, joined
from dflash2.api.toolbox import ClientName, Custom, Definition, Function, Name, Parameters
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest, past_tool_call
from dflash2.chat.tools import Tool, parse_json
from dflash2.config.options import Effort
from dflash2.errors import FieldError
from dflash2.replies import assistant_message
from dflash2.runner.parts import Part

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
    """A tool that OpenAI's servers would run, and that Codex offers beside its own without being asked to."""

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
    """A message from another of Codex's agents."""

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
    """A hosted tool's call, from a session that began on OpenAI's servers. It holds nothing for a model to read."""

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
                self.ignored_hints.add(tool.type)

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
        joined(part for item in items if isinstance(item, MessageItem) for part in item.content),
        joined(part for item in items if isinstance(item, ReasoningItem) for part in item.content),
        [past_tool_call(call.call_id, ClientName(call.name, call.namespace).flat, call.arguments) for call in calls],
    )


# The name that a part's events share, and the key of its whole text in the last of them. A search has none.
_EVENTS = {
    "text": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}


def _stateless(_: object) -> NoReturn:
    raise ValueError("this server stores nothing, so send the whole history as `input`")


class TextOptions(ApiObject):
    format: ResponseFormat = Field(default_factory=ResponseFormat)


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

    def request(self, served: ServedModel) -> GenerationRequest:
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        params = self.sampling(
            served,
            max_tokens=self.max_output_tokens,
            json_schema=self.text.format.required_schema(),
            logprobs=self.top_logprobs if with_logprobs else None,
        )
        return GenerationRequest([self.served_chat(served)], params)

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "ResponsesWriter":
        return ResponsesWriter(self, served, choices)


class ResponsesWriter(ResponseWriter[ResponsesBody]):
    _sent = 0

    def whole(self) -> Json:
        (choice,) = self.choices
        cut_off = choice.finish == "length"
        return self._response("incomplete" if cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._whole_item(part) for part in choice.kept_parts],
            "usage": {
                "input_tokens": choice.prompt_tokens,
                "input_tokens_details": {"cached_tokens": choice.usage.cached, "cache_write_tokens": 0},
                "output_tokens": choice.usage.tokens,
                "output_tokens_details": {
                    "reasoning_tokens": choice.usage.reasoning,
                    "accepted_prediction_tokens": choice.usage.accepted,
                },
                "total_tokens": choice.prompt_tokens + choice.usage.tokens,
            },
        }

    def opening(self) -> Iterable[str]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def events(self, delta: Delta) -> Iterable[str]:
        for part, text, logprobs, opens in delta.parts:
            if opens:
                if part.index:
                    yield from self._close(delta.choice.parts[part.index - 1])
                yield self._event("output_item.added", output_index=part.index, item=self._item(part, "in_progress"))
                if part.kind != "call":
                    yield self._part_event("content_part.added", part, part=_content(part, "", []))
            if names := _EVENTS.get(self._kind(part)):
                added = self.body.call_input(part, text) if part.kind == "call" else text
                yield self._part_event(f"{names[0]}.delta", part, delta=added, logprobs=self._logprob_entries(logprobs))

    def keep_alive(self) -> Iterable[str]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def closing(self) -> Iterable[str]:
        for part in self.choices[0].parts[-1:]:
            yield from self._close(part)
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterable[str]:
        cause = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": error.message}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]

    def _close(self, part: Part) -> Iterator[str]:
        if part.withdrawn:  # Codex runs a call as soon as its item is done
            return
        item = self._whole_item(part)
        if names := _EVENTS.get(self._kind(part)):
            name, key = names
            whole = {key: item[key] if part.kind == "call" else part.text}
            yield self._part_event(f"{name}.done", part, logprobs=self._logprob_entries(part.logprobs), **whole)
        if part.kind != "call":
            yield self._part_event("content_part.done", part, part=item["content"][0])
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _whole_item(self, part: Part) -> Json:
        if part.kind == "call":
            return self._item(part, "completed", self.body.call_input(part))
        (choice,) = self.choices
        status = "incomplete" if choice.finish == "length" and part is choice.parts[-1] else "completed"
        return self._item(part, status) | {"content": [_content(part, part.text, self._logprob_entries(part.logprobs))]}

    def _kind(self, part: Part) -> str:
        return self.body.client_name(part).kind if part.kind == "call" else part.kind

    def _item(self, part: Part, status: str, arguments: str = "") -> Json:
        """A part without its content."""
        if part.kind == "reasoning":
            return {"type": "reasoning", "id": f"rs_{part.id}", "status": status, "summary": [], "content": []}
        if part.kind == "text":
            return {"type": "message", "id": f"msg_{part.id}", "status": status, "role": "assistant", "content": []}
        name, namespace, kind = self.body.client_name(part)
        call: Json = {"call_id": f"call_{part.id}", "status": status}
        if kind == "tool_search":
            search = {"execution": "client", "arguments": parse_json(arguments, {})}
            return {"type": "tool_search_call", "id": f"tsc_{part.id}"} | call | search
        call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", "id": f"ctc_{part.id}", "input": arguments} | call
        return {"type": "function_call", "id": f"fc_{part.id}", "arguments": arguments} | call

    def _response(self, status: str) -> Json:
        given = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "status": status}
        echoed = self.body.model_dump(include=given | {"temperature", "top_p"})
        return head | {"model": self._served.name, "output": [], "error": None} | echoed

    def _part_event(self, name: str, part: Part, /, **fields: object) -> str:
        if part.kind != "text":
            fields.pop("logprobs", None)
        place = {} if part.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._item(part, "")["id"], output_index=part.index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        self._sent += 1
        return event({"type": f"response.{name}", "sequence_number": self._sent - 1} | fields)


def _content(part: Part, text: str, logprobs: list[Json]) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
