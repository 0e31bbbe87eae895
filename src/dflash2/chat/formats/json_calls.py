"""Formats in which a call is a JSON object with a name and arguments."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dflash2.chat.call_writer import CallWriter, read_arguments
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.grammar import Grammar
from dflash2.chat.literals import LiteralReader
from dflash2.chat.scanner import MalformedError, Reading, Scanner, read_whole
from dflash2.chat.tools import Tool, dump_json

_NAME = re.compile(r"[\w.-]")
_FIELDS = [f"{quote}{key}{quote}" for key in ("name", "arguments", "parameters", "type", "id") for quote in "\"'"]


class JsonFormat(ToolFormat):
    """Qwen3 and its kin: JSON between tool_call tags."""

    name = "JSON in <tool_call> tags"
    signs: tuple[str, ...] = ("<tool_call>", '"arguments"')
    call_marker: str = "<tool_call>"

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"<tool_call>\n{dump_json({'name': name, 'arguments': arguments})}\n</tool_call>"

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return self.call_marker, "{"

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        marked = yield from scanner.take(self.call_marker)
        if not (yield from _read_fields(scanner, call)) and self.marks_calls and not marked:
            raise MalformedError  # any object may have a name
        closed = yield from scanner.take_after_space("}")
        if (yield from scanner.take_after_space("</tool_call>")):
            return
        if not closed:
            yield from scanner.space()
            if (yield from scanner.more()) or scanner.cut_off or not marked:
                raise MalformedError
        # A brace too many among the arguments would end the object early, and leave the rest of them here.
        separator = yield from scanner.take_after_space(";", ",")
        following = yield from scanner.ahead(scanner.take_after_space("{", ",", "}", "]", '"', "'"))
        if following not in (("{",) if separator == "," else ("{", "")):
            raise MalformedError

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f'\n{{"name": "{tool.name}", "arguments": '
        closing = "}\n</tool_call>"
        return f"{grammar.literal(opening)} {tool.json_arguments(grammar)} {grammar.literal(closing)}"


class LlamaFormat(JsonFormat):
    """Llama 3.1 and later: a JSON object, bare or after <|python_tag|>."""

    name = "Llama 3's JSON"
    signs = ('"parameters":', "ipython")
    markers = ("<|python_tag|>",)
    call_start = '{"name": "'
    between_calls = None
    marks_calls = False
    call_marker = "<|python_tag|>"

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return dump_json({"name": name, "parameters": arguments})

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f'{tool.name}", "parameters": '
        return f"{grammar.literal(opening)} {tool.json_arguments(grammar)} {grammar.literal('}')}"

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        prose, before_call = super().prose_rules(grammar)
        return prose, f"{grammar.literal('<|python_tag|>')}? {before_call}"


class MistralFormat(ToolFormat):
    """[TOOL_CALLS]name[ARGS]{...} for each call. Older models write one [TOOL_CALLS] and a JSON list of calls."""

    name = "Mistral's [TOOL_CALLS]"
    signs = ("[TOOL_CALLS]",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    call_start = call_marker = "[TOOL_CALLS]"
    call_ends = ("[TOOL_CALLS]",)

    def __init__(self, rendered: str, template: str, tokens: Collection[str]) -> None:
        super().__init__(rendered, template, tokens)
        self._listed = "[ARGS]" not in rendered
        self._has_ids = "[CALL_ID]" in rendered
        self.between_calls = None if self._listed else ""

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return (self.call_start, "{") if self._listed else (self.call_start,)

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        marked = yield from scanner.take(self.call_start)
        if not marked or (yield from scanner.take_after_space("[")):  # an item of a list
            if not (yield from _read_fields(scanner, call)) or not (yield from scanner.take_after_space("}")):
                raise MalformedError
            if not (yield from scanner.take_after_space(",", "]")):
                raise MalformedError
            return
        yield from scanner.space()
        call.begin((yield from scanner.span(_NAME, 300)))
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.span(_NAME, 300)
        yield from scanner.take("[ARGS]")
        yield from read_arguments(LiteralReader(scanner), call)
        if (yield from scanner.ahead(scanner.take_after_space(",", "}", "]", '"'))):
            raise MalformedError  # a brace too many has ended the arguments early

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        arguments = tool.json_arguments(grammar)
        if self._listed:
            opening = f'[{{"name": "{tool.name}", "arguments": '
            return f"{grammar.literal(opening)} {arguments} {grammar.literal('}]')}"
        call_id = f"({grammar.literal('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?" if self._has_ids else ""
        return f"{grammar.literal(tool.name)} {call_id} {grammar.literal('[ARGS]')} {arguments}"


def _read_fields(scanner: Scanner, call: CallWriter) -> Reading[bool]:
    """A call's object, up to its closing brace. Returns whether it has arguments."""
    reader = LiteralReader(scanner)
    arguments_at = None
    yield from scanner.space()
    yield from scanner.expect("{")
    while True:
        if not (yield from scanner.ahead(scanner.take_after_space(*_FIELDS))):
            raise MalformedError
        key = yield from reader.key()
        if key == "name" and not call.tool:
            call.begin((yield from reader.whole_string()))
            if arguments_at is not None:  # they came first, and could not be typed until now
                end = scanner.position
                scanner.position = arguments_at
                yield from _read_arguments_field(reader, call)
                scanner.position = end
        elif key in ("arguments", "parameters") and arguments_at is None:
            arguments_at = scanner.position
            yield from _read_arguments_field(reader, call) if call.tool else reader.value(len)
        elif key in ("type", "id"):
            yield from reader.whole_string()
        else:
            raise MalformedError
        if not (yield from scanner.take_after_space(",")) or (yield from scanner.ahead(scanner.take_after_space("}"))):
            break
    if not call.tool:
        raise MalformedError
    return arguments_at is not None


def _read_arguments_field(reader: LiteralReader, call: CallWriter) -> Reading[None]:
    """An object, or one that is encoded as a string, as in OpenAI's API."""
    if (yield from reader.scanner.peek(*reader.quotes)):
        read_whole((yield from reader.whole_string()), lambda scanner: read_arguments(LiteralReader(scanner), call))
    else:
        yield from read_arguments(reader, call)
