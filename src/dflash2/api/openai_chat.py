"""The conversation in OpenAI's chat completions, which is also how the library and prompt files give one."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.objects import ApiObject, Content, Json, joined
from dflash2.api.toolbox import Custom, Definition, Function
from dflash2.chat.grammar import MAX_SCHEMA_DEPTH
from dflash2.chat.messages import assistant_message, past_tool_call
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest
from dflash2.config.options import Effort
from dflash2.errors import DFlash2Error, FieldError


class PastCall(ApiObject):
    name: str
    arguments: str | Json = ""
    input: str | None = None  # of a custom tool


class PastToolCall(ApiObject):
    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: PastCall = Field(validation_alias=AliasChoices("function", "custom"))

    def call(self) -> Json:
        called = self.function
        return past_tool_call(
            self.id, called.name, called.arguments if called.input is None else {"input": called.input}
        )


class ApiMessage(ApiObject):
    """Its other keys, such as `name`, go on to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
    content: Content = Field(default_factory=list)
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[PastToolCall] = Field(default_factory=list)
    function_call: PastCall | None = None  # the older form of one call, whose result has the role `function`
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        """Text under another key would be lost in silence."""
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("give its text as `content`")
        return self

    def message(self) -> Json:
        text = joined(self.content)
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        message = {"role": role, "content": text}
        if role == "assistant":
            older = [PastToolCall(function=self.function_call)] if self.function_call else []
            message = assistant_message(text, self.reasoning_content, [each.call() for each in self.tool_calls + older])
        elif role == "tool":
            message["tool_call_id"] = self.tool_call_id
        return message | (self.model_extra or {})


class OpenAiMessage(ApiMessage):
    """Over HTTP, a role that OpenAI's API lacks is more likely a mistake than a template's own."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]


class FunctionTool(ApiObject):
    type: Literal["function"]
    function: Function

    def define(self) -> Definition:
        return self.function.define()


class CustomTool(ApiObject):
    type: Literal["custom"]
    custom: Custom

    def define(self) -> Definition:
        return self.custom.define()


def _typed(tool: object) -> object:
    """Data sets often list bare functions, and some clients leave out the type."""
    if isinstance(tool, dict) and "name" in tool and tool.get("type", "function") == "function":
        tool = {"function": tool} | tool
    return {"type": "function"} | tool if isinstance(tool, dict) and "function" in tool else tool


Tools = list[Annotated[FunctionTool | CustomTool, Field(discriminator="type"), BeforeValidator(_typed)]]


class Allowed(ApiObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class AllowedTools(ApiObject):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


NamedChoice = Annotated[FunctionTool | CustomTool | AllowedTools, Field(discriminator="type"), BeforeValidator(_typed)]


class ChatConversation(ApiConversation):
    messages: Annotated[list[ApiMessage], Field(min_length=1)]
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def _convert(self) -> ChatRequest:
        refuse_new_media("messages", [(message.role, message.content) for message in self.messages])
        self.toolbox.declare(tool.define() for tool in self.tools)
        return self._chat_request(
            [message.message() for message in self.messages],
            **self._choice(),
            parallel_calls=self.parallel_tool_calls,
            reasoning=Reasoning.at(self.reasoning_effort, "reasoning_effort"),
            template_variables=self.chat_template_kwargs,
            ending=self._ending(),
        )

    def _choice(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tool_choice": choice}
        if isinstance(choice, AllowedTools):
            names = {tool.define().tool.name for tool in choice.allowed_tools.tools}
            return {"tool_choice": choice.allowed_tools.mode, "allowed_tools": names}
        return {"tool_choice": "required", "forced_tool": choice.define().tool.name}

    def _ending(self) -> str:
        if not self.continue_final_message:
            return "after_message" if self.add_generation_prompt is False else "new_reply"
        name = "continue_final_message"
        if self.add_generation_prompt:
            raise FieldError(f"`{name}` and `add_generation_prompt` cannot both be true. Leave one out.", name)
        if self.messages[-1].tool_calls:
            raise FieldError(f"`{name}` cannot continue a message that has tool calls. Leave one out.", name)
        return "inside_message"


def read_chat(messages: object, **options: object) -> ChatRequest:
    """From Python values. The `options` are the other fields of `ChatConversation`."""
    return ChatConversation.validated(_as_json({"messages": messages, **options})).chat


def _as_json(value: object, depth: int = 0) -> Any:
    """With any mapping as a dict and any sequence as a list. A message from OpenAI's client counts as a mapping."""
    if isinstance(value, str | int | float | None) or depth > MAX_SCHEMA_DEPTH:
        return value
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes) or not isinstance(value, Sequence):
        raise DFlash2Error(f"A {type(value).__name__} cannot be part of a chat. Use dicts, lists, text and numbers.")
    return [_as_json(item, depth + 1) for item in value]
