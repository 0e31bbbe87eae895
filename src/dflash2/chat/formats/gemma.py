"""Gemma 4, whose arguments are like JSON, but with bare keys and with a marker around strings in place of escapes."""

import re
from collections.abc import Sequence

from dflash2.chat.call_writer import CallWriter, read_arguments
from dflash2.chat.formats.base import PartKind, ToolFormat
from dflash2.chat.grammar import Grammar
from dflash2.chat.literals import LiteralReader
from dflash2.chat.scanner import MalformedError, Reading, Scanner, Sink
from dflash2.chat.schemas import ANNOTATIONS, TYPES, Schema, listed, properties
from dflash2.chat.tools import Tool, dump_json, string_pattern
from dflash2.errors import DFlash2Error

_QUOTE = '<|"|>'
_CALL_END = "<tool_call|>"
_NAME = re.compile(r"[\w.-]")
_ENFORCED = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems", "enum"}


class GemmaFormat(ToolFormat):
    name = "Gemma 4's call:NAME{...}"
    signs = ("<|tool_call>call:",)
    markers = ("<|channel>", "<channel|>", "<|tool_call>", _CALL_END, _QUOTE)
    reasoning_start = "<|channel>thought"
    reasoning_end = "<channel|>"
    after_reasoning = ""
    call_start = call_marker = "<|tool_call>"
    between_calls = ""
    header_starts = ("<|channel>", "<channel|>")
    call_ends = (_CALL_END,)

    def read_header(self, scanner: Scanner) -> Reading[PartKind]:
        marker = yield from scanner.expect(self.reasoning_start, *self.header_starts)
        return "text" if marker == self.reasoning_end else "reasoning"

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return self.call_start, "call:"

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        yield from scanner.take(self.call_start)
        yield from scanner.space()
        yield from scanner.expect("call:")
        call.begin((yield from scanner.span(_NAME, 300)))
        yield from read_arguments(_GemmaReader(scanner), call)
        yield from scanner.take_after_space(_CALL_END)
        # If a string or a call is closed again before another is opened, this end was quoted in an argument.
        start = scanner.position
        if (yield from scanner.until(("call:", _QUOTE, _CALL_END))) in (_QUOTE, _CALL_END):
            raise MalformedError
        scanner.position = start

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        arguments = _GemmaGrammar(grammar, tool).value("arguments", {**tool.parameters, "type": "object"})
        return f"{grammar.literal(f'call:{tool.name}')} {arguments} {grammar.literal(_CALL_END)}"


class _GemmaReader(LiteralReader):
    quotes = (_QUOTE, *LiteralReader.quotes)
    key_character = re.compile(r"[^:<{}\n]")

    def string(self, write: Sink) -> Reading[None]:
        scanner = self.scanner
        if not (yield from scanner.take(_QUOTE)):
            yield from super().string(write)
            return
        start = scanner.position
        while (yield from scanner.until((_QUOTE,), write)):
            opens_another = scanner.position > start and scanner.since(scanner.position - 1) in ":[,"
            scanner.skip(len(_QUOTE))
            if (yield from scanner.ahead(scanner.take_after_space(",", "}", "]", ":"))):
                return
            if opens_another:  # so this string's closing marker may be missing
                break
            write(_QUOTE)
        raise MalformedError


class _GemmaGrammar:
    """llguidance compiles schemas only to JSON, so it is given just the numbers, booleans and nulls."""

    def __init__(self, grammar: Grammar, tool: Tool) -> None:
        self._grammar = grammar
        self._tool = tool

    def value(self, name: str, schema: object) -> str:
        def body() -> str:
            choices = self._tool.alternatives(schema, self._grammar.steps_left)
            return " | ".join(self._typed(name, each) for each in choices)

        return self._grammar.named(f"{self._tool.name} {dump_json(schema)}", body)

    def _typed(self, name: str, schema: Schema) -> str:
        grammar = self._grammar
        kind = schema.get("type")
        if kind is None:
            return self.value(name, {"type": list(TYPES.values())})
        if values := listed(schema, "enum"):
            return grammar.either(*(grammar.literal(_written(each)) for each in values))
        if kind == "string":
            return f"{grammar.literal(_QUOTE)} {grammar.through(_QUOTE, string_pattern(self._tool, name, schema))}"
        if kind not in ("array", "object"):
            return grammar.json(schema, strict=self._tool.strict)
        if self._tool.strict and (keywords := schema.keys() - _ENFORCED - ANNOTATIONS):
            raise DFlash2Error(
                f"This model does not write arguments as JSON, so `{min(keywords)}` cannot be enforced on `{name}` of "
                f"tool {self._tool.name}. Remove it, or `strict`."
            )
        return self._array(name, schema) if kind == "array" else self._object(name, schema)

    def _array(self, name: str, schema: Schema) -> str:
        item = self.value(name, schema.get("items", {}))
        least, most = (n if type(n := schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        if most == 0:
            return '"[]"'
        others = "" if most == 1 else f'("," {item}){{{max((least or 0) - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _object(self, name: str, schema: Schema) -> str:
        """The declared members, sorted as the template sorts them."""
        grammar = self._grammar
        if "properties" not in schema and (values := schema.get("additionalProperties", True)) is not False:
            member = grammar.rule(f'/[\\w.-]+/ ":" {self.value(name, values)}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first = later = '"}"'  # the members that are left, before any has been written and after
        for key in sorted(properties(schema), key=str.lower, reverse=True):
            member = f"{grammar.literal(key + ':')} {self.value(key, properties(schema)[key])} {later}"
            optional = key not in listed(schema, "required")
            first = grammar.either(member, *[first] * optional)
            later = grammar.either(f'"," {member}', *[later] * optional)
        return f'"{{" {first}'


def _written(value: object) -> str:
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else dump_json(value)
