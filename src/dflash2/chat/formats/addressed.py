"""Formats in which a reply is a series of messages, each to the model itself, to the user or to a tool."""

import re
from collections.abc import Collection, Sequence

from dflash2.chat.call_writer import CallWriter, read_arguments
from dflash2.chat.formats.base import PartKind, ToolFormat
from dflash2.chat.formats.tags import TaggedCallReader, Tags
from dflash2.chat.grammar import Grammar
from dflash2.chat.literals import LiteralReader
from dflash2.chat.scanner import MalformedError, Reading, Scanner
from dflash2.chat.tools import Tool

_HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>")
_HEADER_CHARACTER = re.compile(r"[\w .=-]")
_LONGEST_HEADER = 400


class _AddressedFormat(ToolFormat):
    after_reasoning = "<|start|>assistant"
    call_start = ""
    call_marker = None
    message_ends: tuple[str, ...]
    preamble_start: str  # of a message to the user that calls may follow

    def __init__(self, rendered: str, template: str, tokens: Collection[str]) -> None:
        self.reasons = self.has_think_tags = True
        self.header_starts = self.call_ends = (*self.message_ends, "<|start|>", "<|channel|>")

    @property
    def reply_markers(self) -> tuple[str, ...]:
        """None: the markers of these formats also begin and end the turns of a conversation."""
        return ()

    def read_header(self, scanner: Scanner) -> Reading[PartKind]:
        if (yield from scanner.take(*self.message_ends)):
            return "text"
        header = yield from _read_header(scanner)
        recipient = _recipient(header)
        if recipient not in ("", "self", "user"):
            return "call"
        return "reasoning" if recipient == "self" or "<|channel|>analysis" in header else "text"

    def reasoning_ends(self, names: Sequence[str]) -> tuple[str, ...]:
        return self.header_starts

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        text = grammar.without(self.reasoning_end)
        next_message = grammar.literal(self.reasoning_end + self.after_reasoning)
        return (
            f"{grammar.literal(self.answer_start)} {text}",
            f"({grammar.literal(self.preamble_start)} {text} {next_message})?",
        )


class MuseFormat(_AddressedFormat):
    """Muse Glimmer."""

    name = "Muse Glimmer's <atem:invoke> tags"
    signs = ("<atem:invoke",)
    markers = ("<|start|>", "<|message|>", "<|eom|>")
    reasoning_start = " to=self<|message|>"
    reasoning_end = "<|eom|>"
    answer_start = preamble_start = " to=user<|message|>"
    between_calls = "<|eom|><|start|>assistant"
    message_ends = ("<|eom|>",)
    _tags = Tags(
        wrapper="<atem:function_calls>",
        name=('<atem:invoke name="', '">'),
        key_tag="<atem:parameter",
        key=(' name="', '">'),
        value=("", "</atem:parameter>"),
        ends=("</atem:invoke>", "</atem:function_calls>"),
    )

    def reasoning_ends(self, names: Sequence[str]) -> tuple[str, ...]:
        """The model sometimes names its next recipient without having ended its message."""
        return *self.header_starts, *(f"to={name}<|message|>" for name in ["user", *names])

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return self._tags.wrapper, self._tags.name[0]

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        yield from scanner.attempt(_read_header(scanner))
        yield from TaggedCallReader(self._tags, scanner, call).read()

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f' to={tool.name}<|message|><atem:function_calls>\n<atem:invoke name="{tool.name}">\n'
        return f"{grammar.literal(opening)} {self._tags.arguments_rule(grammar, tool)}"


class HarmonyFormat(_AddressedFormat):
    """gpt-oss. A call's marker <|call|> is an end token, so a reply has at most one."""

    name = "gpt-oss's Harmony messages"
    signs = ("<|channel|>", "<|call|>")
    markers = (*_HEADER_MARKERS, "<|message|>", "<|end|>")
    reasoning_start = "<|channel|>analysis<|message|>"
    reasoning_end = "<|end|>"
    answer_start = "<|channel|>final<|message|>"
    preamble_start = "<|channel|>commentary<|message|>"
    between_calls = None
    message_ends = ("<|end|>", "<|call|>", "<|return|>")

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return ()

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        call.begin(_recipient((yield from _read_header(scanner))))
        yield from read_arguments(LiteralReader(scanner), call)
        if (yield from scanner.ahead(scanner.take_after_space(",", "}", "]", '"'))):
            raise MalformedError  # a brace too many has ended the arguments early

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        as_trained = f"<|channel|>commentary to=functions.{tool.name} <|constrain|>json<|message|>"
        as_in_template = f" to=functions.{tool.name}<|channel|>commentary json<|message|>"
        header = grammar.either(grammar.literal(as_trained), grammar.literal(as_in_template))
        return f"{header} {tool.json_arguments(grammar)}"


def _read_header(scanner: Scanner) -> Reading[str]:
    """Through <|message|>. One that is cut off says nothing, and is not shown."""
    start = scanner.position
    yield from scanner.take(" ")
    if not (yield from scanner.peek(*_HEADER_MARKERS, "to=", "<|message|>")):
        raise MalformedError
    scanner.starved = False
    while (marker := (yield from scanner.take(*_HEADER_MARKERS, "<|message|>"))) != "<|message|>":
        if scanner.starved and scanner.cut_off:
            scanner.position = len(scanner)
            return ""
        word = marker or (yield from scanner.span(_HEADER_CHARACTER, 1))
        if not word or scanner.position - start > _LONGEST_HEADER:
            raise MalformedError
    return scanner.since(start)


def _recipient(header: str) -> str:
    return found[1] if (found := re.search(r"to=([\w.-]+)", header)) else ""
