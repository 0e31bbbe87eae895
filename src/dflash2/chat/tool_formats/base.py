"""What a format has to say. The defaults are those of think tags and tool_call tags."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from dflash2.chat.call_writer import CallWriter
from dflash2.chat.grammar import Grammar
from dflash2.chat.scanner import MalformedError, Reading, Scanner
from dflash2.chat.tools import Tool
from dflash2.text.template import Message

Part = Literal["reasoning", "text", "call"]
Arranged = tuple[Sequence[Message], list[Any] | None]


class ToolFormat(ABC):
    markers: tuple[str, ...] = (
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
    )  # they may be special tokens

    # The usual spellings, which grammars insist on.
    reasoning_start = "<think>"
    reasoning_end = "</think>"
    after_reasoning = "\n\n"
    answer_start = ""
    call_start = "<tool_call>"
    between_calls: str | None = "\n"

    # What the parser looks out for.
    header_starts: tuple[str, ...] = ()  # of the headers that may follow text
    marks_calls = True  # by a marker or a header
    call_marker: str | None = "<tool_call>"
    call_ends: tuple[str, ...] = ("</tool_call>",)

    def __init__(self, template: str) -> None:
        self.reasons = self.reasoning_end in template

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Arranged:
        """What to give the chat template."""
        return messages, [tool.described() for tool in tools] or None

    def read_header(self, scanner: Scanner) -> Reading[Part]:
        """The markers that begin a part of the reply."""
        if self.reasons and scanner.position == 0 and (yield from scanner.take_after_space("<think>")):
            return "reasoning"
        raise MalformedError

    def reasoning_ends(self, names: Sequence[str]) -> tuple[str, ...]:
        """`names` are those of the tools."""
        return (self.reasoning_end,)

    @abstractmethod
    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        """How a call may begin in text: with `call_marker`, or without."""

    @abstractmethod
    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        """One call, from its opener or header through its closing markers."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        """What follows `call_start`."""

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        """Free text that ends the reply, and free text, if any, through `call_start`."""
        return grammar.without(self.call_start), grammar.through(self.call_start)


def one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """For templates that take no more: each of a message's calls becomes a message, followed by its result."""
    arranged: list[Message] = []
    waiting: list[Any] = []  # the calls of the latest assistant message that have no result yet
    head: Message = {}  # its text and reasoning, which go with the first call

    def add_call(index: int) -> None:
        nonlocal head
        arranged.append({"role": "assistant", "content": "", **head, "tool_calls": [waiting.pop(index)]})
        head = {}

    for message in messages:
        if message["role"] == "tool" and waiting:
            add_call(next((i for i, call in enumerate(waiting) if call.get("id") == message.get("tool_call_id")), 0))
        while message["role"] != "tool" and waiting:
            add_call(0)
        if message.get("tool_calls"):
            waiting += message["tool_calls"]
            head = message
        else:
            arranged.append(message)
    while waiting:
        add_call(0)
    return arranged
