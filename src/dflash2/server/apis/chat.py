"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from dflash2.chat.messages import assistant_message, merge_system_messages
from dflash2.chat.request import ChatRequest
from dflash2.config.options import Effort
from dflash2.replies import TokenLogprob
from dflash2.server.apis.base import (
    ApiObject,
    Count,
    Format,
    Function,
    Texts,
    TopLogprobs,
)
from dflash2.server.apis.choice_lists import OPENAI_IGNORED, ListBody, ListWriter
from dflash2.server.choices import Block, Choice, Delta
from dflash2.server.errors import Json
from dflash2.server.service import GenerationRequest, Service

_KEYS = {"text": "content", "reasoning": "reasoning_content"}


class CalledFunction(ApiObject):
    name: str
    arguments: str | Json = ""


class PastToolCall(ApiObject):
    type: Literal["function"] = "function"
    id: str = ""
    function: CalledFunction


class ApiMessage(ApiObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Texts = Field(default_factory=list)
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[PastToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        """Text under another key would be lost in silence."""
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("give its text as `content`")
        return self


def chat_request(messages: Sequence[ApiMessage], **options: Any) -> ChatRequest:
    """The library's reading of validated messages. Each keeps only the keys that its role can have."""
    keys = {"assistant": {"reasoning_content", "tool_calls"}, "tool": {"tool_call_id"}}
    given = [message.model_dump(include={"role", "content", *keys.get(message.role, ())}) for message in messages]
    request = ChatRequest.from_openai(given, **options)
    return replace(request, messages=merge_system_messages(request.messages))


class FunctionTool(ApiObject):
    type: Literal["function"]
    function: Function


class ChatBody(ListBody):
    ignored_options = (*OPENAI_IGNORED, "prediction")

    messages: Annotated[list[ApiMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = Field(default_factory=Format)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, bool | int | str] = Field(default_factory=dict)
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"

    def request(self, service: Service) -> GenerationRequest:
        choice = self.tool_choice
        chat = chat_request(
            self.messages,
            tools=[tool.model_dump() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        params = self.sampling(
            service,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            json_schema=self.response_format.required_schema(),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        return GenerationRequest([chat], params, self.n)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "ChatWriter":
        return ChatWriter(self, service, choices)


class ChatWriter(ListWriter[ChatBody]):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")
    empty_chunk: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: ChatBody, service: Service, choices: Sequence[Choice]) -> None:
        super().__init__(body, service, choices)
        self._started: set[Choice] = set()

    def _whole_choice(self, choice: Choice) -> Json:
        message = assistant_message(choice.text(), choice.text("reasoning"), [_call(block) for block in choice.calls])
        if choice.calls and not message["content"]:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs_field(choice.logprobs)}

    def _chunk_choice(self, delta: Delta) -> Json | None:
        choice = delta.choice
        change: Json = {} if choice in self._started else {"role": "assistant", "content": ""}
        self._started.add(choice)
        for block, text, *_ in delta.blocks:
            if block.kind == "call":
                change.setdefault("tool_calls", []).append({"index": choice.calls.index(block)} | _call(block))
            else:
                change[_KEYS[block.kind]] = change.get(_KEYS[block.kind], "") + text
        return {"delta": change, "logprobs": self._logprobs_field(delta.logprobs)} if change or delta.logprobs else None

    def _logprobs_field(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        return {"content": self._logprob_entries(logprobs)} if logprobs else None


def _call(block: Block) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": block.text}}
