"""What a format has to say. The defaults are those of think tags and tool_call tags."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from dflash2.chat.call_writer import CallWriter
from dflash2.chat.grammar import Grammar
from dflash2.chat.scanner import MalformedError, Reading, Scanner
from dflash2.chat.tools import Tool

PartKind = Literal["reasoning", "text", "call"]
_THINK_TAGS = (
    ("[THINK]", "[/THINK]"),
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<thought>", "</thought>"),
)


class ToolFormat(ABC):
    name: str  # for the user
    signs: tuple[str, ...]  # what a template of this format writes, given tools and a past call
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")  # that a reply may hold, besides its think tags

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

    def __init__(self, rendered: str, template: str, tokens: Collection[str]) -> None:
        """`rendered` is what the `template` makes of a conversation with tools. `tokens` are the added tokens."""
        own = (self.reasoning_start, self.reasoning_end)
        pairs = _THINK_TAGS if own in _THINK_TAGS else (own,)
        in_template = [pair for pair in pairs if pair[1] in template]
        known = in_template or [pair for pair in pairs if pair[1] in tokens]
        self.reasons = bool(in_template)  # so reasoning can be asked for
        self.has_think_tags = bool(known)  # so the model may reason unasked
        self.reasoning_start, self.reasoning_end = known[0] if known else own
        if self.reasoning_start == "[THINK]":
            self.after_reasoning = ""

    @property
    def reply_markers(self) -> tuple[str, ...]:
        """The markers that an assistant message may hold, where a client has kept a reply's whole text."""
        return *self.markers, self.reasoning_start.strip(), self.reasoning_end

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str | None:
        """A past call as the model wrote it, for a template that leaves it out. None if only a template can."""
        return None

    def read_header(self, scanner: Scanner) -> Reading[PartKind]:
        """The markers that begin a part of the reply."""
        opening = self.reasoning_start.strip()
        if self.has_think_tags and scanner.position == 0 and (yield from scanner.take_after_space(opening)):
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
