"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from dflash2.chat.request import ChatRequest, Effort, Reasoning
from dflash2.server.apis.base import (
    Count,
    Format,
    Function,
    Schema,
    Texts,
    TopLogprobs,
    assistant_turn,
    joined,
    past_call,
)
from dflash2.server.apis.choice_lists import OPENAI_HARMLESS, ListBody, ListWriter
from dflash2.server.choices import Block, Choice, Delta, Scored
from dflash2.server.errors import Json
from dflash2.server.service import Order, Service

_KEYS = {"text": "content", "reasoning": "reasoning_content"}


class Invocation(Schema):
    name: str
    arguments: str | Json = ""


class PastCall(Schema):
    type: Literal["function"] = "function"
    id: str = ""
    function: Invocation


class Turn(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Texts = Field(default_factory=list)
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        """Text under another key would be lost without a word."""
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("give its text as `content`")
        return self

    def message(self) -> Json:
        text = joined(self.content)
        if self.role == "assistant":
            calls = [past_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
            return assistant_turn(text, self.reasoning, calls)
        if self.role == "tool":
            return {"role": "tool", "content": text, "tool_call_id": self.tool_call_id}
        return {"role": "user" if self.role == "user" else "system", "content": text}


class FunctionTool(Schema):
    type: Literal["function"]
    function: Function


class ChatBody(ListBody):
    harmless = (*OPENAI_HARMLESS, "prediction")

    messages: Annotated[list[Turn], Field(min_length=1)]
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

    def order(self, service: Service) -> Order:
        choice = self.tool_choice
        chat = ChatRequest(
            [turn.message() for turn in self.messages],
            [tool.function.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            forced_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            schema=self.response_format.demanded(),
            reasoning=Reasoning.at(self.reasoning_effort, "reasoning_effort"),
            variables=self.chat_template_kwargs,
        )
        params = self.sampling(service, self.max_completion_tokens or self.max_tokens, self.stop)
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return Order([service.prompter.prompt(chat)], params, self.n, logprobs)

    def writer(self, service: Service, choices: Sequence[Choice]) -> "ChatWriter":
        return ChatWriter(self, service, choices)


class ChatWriter(ListWriter[ChatBody]):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    no_change: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: ChatBody, service: Service, choices: Sequence[Choice]) -> None:
        super().__init__(body, service, choices)
        self._begun: set[Choice] = set()

    def _entry(self, choice: Choice) -> Json:
        message = assistant_turn(choice.text(), choice.text("reasoning"), [_call(block) for block in choice.calls])
        if choice.calls and not message["content"]:
            message["content"] = None
        return {"message": message, "logprobs": self._table(choice.scores)}

    def _change(self, delta: Delta) -> Json | None:
        choice = delta.choice
        change: Json = {} if choice in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(choice)
        for block, text, *_ in delta.growths:
            if block.kind == "call":
                change.setdefault("tool_calls", []).append({"index": choice.calls.index(block)} | _call(block))
            else:
                change[_KEYS[block.kind]] = change.get(_KEYS[block.kind], "") + text
        return {"delta": change, "logprobs": self._table(delta.scores)} if change or delta.scores else None

    def _table(self, scores: Sequence[Scored]) -> Json | None:
        return {"content": self._logprobs(scores)} if scores else None


def _call(block: Block) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": block.text}}
