"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dflash2.api.base import ConversationBody, Count, Format, TopLogprobs
from dflash2.api.choice_lists import OPENAI_HINTS, ListBody, ListWriter
from dflash2.api.choices import Block, Choice, Delta
from dflash2.api.errors import Json
from dflash2.api.openai_chat import ChatConversation, OpenAiMessage
from dflash2.chat.messages import assistant_message
from dflash2.replies import TokenLogprob
from dflash2.server.service import GenerationRequest, Service

_KEYS = {"text": "content", "reasoning": "reasoning_content"}


class ChatBody(ListBody, ConversationBody, ChatConversation):
    hints = (*OPENAI_HINTS, "prediction", "verbosity")

    messages: Annotated[list[OpenAiMessage], Field(min_length=1)]  # type: ignore[assignment]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: Format = Field(default_factory=Format)
    modalities: list[Literal["text"]] | None = None

    def request(self, service: Service) -> GenerationRequest:
        params = self.sampling(
            service,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            json_schema=self.response_format.required_schema(),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        return GenerationRequest([self.served_chat(service)], params, self.n)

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
        calls = [self._call(block, self.body.call_input(block)) for block in choice.calls]
        message = assistant_message(choice.text(), choice.text("reasoning"), calls)
        if choice.calls and not message["content"]:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs_field(choice.logprobs)}

    def _chunk_choice(self, delta: Delta) -> Json | None:
        choice = delta.choice
        change: Json = {} if choice in self._started else {"role": "assistant", "content": ""}
        self._started.add(choice)
        for block, text, _, opens in delta.blocks:
            if block.kind == "call":
                index = sum(earlier.kind == "call" for earlier in choice.blocks[: block.index])
                call = self._call(block, self.body.call_input(block, text), opens=opens)
                change.setdefault("tool_calls", []).append({"index": index} | call)
            else:
                change[_KEYS[block.kind]] = change.get(_KEYS[block.kind], "") + text
        return {"delta": change, "logprobs": self._logprobs_field(delta.logprobs)} if change or delta.logprobs else None

    def _logprobs_field(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        return {"content": self._logprob_entries(logprobs)} if logprobs else None

    def _call(self, block: Block, text: str, *, opens: bool = True) -> Json:
        """Clients join the strings of a call's chunks, so only the first has its id and name."""
        kind = self.body.client_name(block).kind
        written = {"input" if kind == "custom" else "arguments": text}
        if not opens:
            return {kind: written}
        return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name} | written}
