"""OpenAI's /v1/chat/completions. The library and prompt files give their conversations in this form too."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dflash2.api.base import ConversationBody, Count, GenerationRequest, ResponseFormat, ServedModel, TopLogprobs
from dflash2.api.choice_lists import OPENAI_HINTS, ListBody, ListWriter
from dflash2.api.choices import Choice, Delta
from dflash2.api.conversation import ApiConversation, refuse_new_media
from dflash2.api.objects import ApiObject, Content, Json, joined
from dflash2.api.toolbox import Custom, Definition, Function
from dflash2.chat.grammar import MAX_SCHEMA_DEPTH
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.request import ChatRequest, past_tool_call
from dflash2.config.options import Effort
from dflash2.errors import DFlash2Error, FieldError
from dflash2.replies import TokenLogprob, assistant_message
from dflash2.runner.parts import Part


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
    thinking_token_budget: int = -1  # vLLM's name
    thinking_budget_tokens: int = -1  # llama.cpp's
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
            reasoning=self._reasoning(),
            template_variables=self.chat_template_kwargs,
            ending=self._ending(),
        )

    def _reasoning(self) -> Reasoning | None:
        """A budget of 0 turns reasoning off, and -1 is no limit."""
        asked = Reasoning.at(self.reasoning_effort, "reasoning_effort")
        name = "thinking_token_budget" if self.thinking_token_budget >= 0 else "thinking_budget_tokens"
        budget = getattr(self, name)
        switched_off = (asked and not asked.enabled) or self.chat_template_kwargs.get("enable_thinking") is False
        if budget < 0 or switched_off:
            return asked
        return Reasoning(name, budget > 0, self.reasoning_effort if budget else None, budget or None)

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
    """Read a chat from Python values. The `options` are the other fields of `ChatConversation`."""
    return ChatConversation.validated(_as_json({"messages": messages, **options})).chat


def _as_json(value: object, depth: int = 0) -> Any:
    """The value with each mapping as a dict and each sequence as a list. A client's message object is a mapping."""
    if isinstance(value, str | int | float | None) or depth > MAX_SCHEMA_DEPTH:
        return value
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes) or not isinstance(value, Sequence):
        raise DFlash2Error(f"A {type(value).__name__} cannot be part of a chat. Use dicts, lists, text and numbers.")
    return [_as_json(item, depth + 1) for item in value]


_KEYS = {"text": "content", "reasoning": "reasoning_content"}


class ChatBody(ListBody, ConversationBody, ChatConversation):
    hints = (*OPENAI_HINTS, "prediction", "verbosity")

    messages: Annotated[list[OpenAiMessage], Field(min_length=1)]  # type: ignore[assignment]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    modalities: list[Literal["text"]] | None = None

    def request(self, served: ServedModel) -> GenerationRequest:
        params = self.sampling(
            served,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            json_schema=self.response_format.required_schema(),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        return GenerationRequest([self.served_chat(served)], params, self.n)

    def writer(self, served: ServedModel, choices: Sequence[Choice]) -> "ChatWriter":
        return ChatWriter(self, served, choices)


class ChatWriter(ListWriter[ChatBody]):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")
    empty_chunk: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: ChatBody, served: ServedModel, choices: Sequence[Choice]) -> None:
        super().__init__(body, served, choices)
        self._started: set[Choice] = set()

    def _whole_choice(self, choice: Choice) -> Json:
        calls = [self._call(part, self.body.call_input(part)) for part in choice.calls]
        message = assistant_message(choice.text(), choice.text("reasoning"), calls)
        if choice.calls and not message["content"]:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs_field(choice.logprobs)}

    def _chunk_choice(self, delta: Delta) -> Json | None:
        choice = delta.choice
        change: Json = {} if choice in self._started else {"role": "assistant", "content": ""}
        self._started.add(choice)
        for part, text, _, opens in delta.parts:
            if part.kind == "call":
                index = sum(earlier.kind == "call" for earlier in choice.parts[: part.index])
                call = self._call(part, self.body.call_input(part, text), opens=opens)
                change.setdefault("tool_calls", []).append({"index": index} | call)
            else:
                change[_KEYS[part.kind]] = change.get(_KEYS[part.kind], "") + text
        return {"delta": change, "logprobs": self._logprobs_field(delta.logprobs)} if change or delta.logprobs else None

    def _logprobs_field(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        return {"content": self._logprob_entries(logprobs)} if logprobs else None

    def _call(self, part: Part, text: str, *, opens: bool = True) -> Json:
        """Clients join the strings of a call's chunks, so only the first has its id and name."""
        kind = self.body.client_name(part).kind
        written = {"input" if kind == "custom" else "arguments": text}
        if not opens:
            return {kind: written}
        return {"id": f"call_{part.id}", "type": kind, kind: {"name": part.name} | written}
