"""Formats in which a call is a JSON object with a name and arguments."""

from collections.abc import Sequence
from typing import Any

from dflash2.chat.call_writer import CallWriter, read_arguments
from dflash2.chat.grammar import Grammar
from dflash2.chat.literals import LiteralReader
from dflash2.chat.scanner import MalformedError, Reading, Scanner, read_whole
from dflash2.chat.tool_formats.base import Arranged, ToolFormat, one_call_a_message
from dflash2.chat.tools import Tool, dump_json
from dflash2.text.template import Message

_FIELDS = [f"{quote}{key}{quote}" for key in ("name", "arguments", "parameters", "type", "id") for quote in "\"'"]


class JsonFormat(ToolFormat):
    """Qwen3 and its kin: JSON between tool_call tags."""

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return "<tool_call>", "{"

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        marked = yield from scanner.take("<tool_call>")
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


class PromptedFormat(JsonFormat):
    """For a template whose tool format is absent or unknown: the system message describes Qwen3's format."""

    _REPLACED_KEYS = ("tool_calls", "tool_call_id", "reasoning_content")
    _INSTRUCTIONS = (
        "You can call these tools:\n{}\n\nTo call one, write:\n"
        '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
    )

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Arranged:
        plain: list[dict[str, Any]] = []
        for before, message in zip([None, *messages], messages, strict=False):
            role = message["role"]
            text = message["content"]
            if role == "tool":
                role = "user"
                text = f"<tool_response>\n{text}\n</tool_response>"
                if before and before["role"] == "tool":
                    text = f"{plain.pop()['content']}\n{text}"
            calls = [
                f"<tool_call>\n{dump_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())
            ]
            others = {key: value for key, value in message.items() if key not in self._REPLACED_KEYS}
            plain.append(others | {"role": role, "content": "\n".join([text, *calls] if text else calls)})
        if tools:
            instructions = self._INSTRUCTIONS.format(
                "\n".join(dump_json(tool.described()["function"]) for tool in tools)
            )
            system = f"{plain.pop(0)['content']}\n\n" if plain and plain[0]["role"] == "system" else ""
            plain.insert(0, {"role": "system", "content": system + instructions})
        return plain, None


class LlamaFormat(JsonFormat):
    """Llama 3.1 and later: a bare JSON object."""

    call_start = '{"name": "'
    between_calls = None
    marks_calls = False
    call_marker = None

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._single_calls = "only supports single tool-calls" in template

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Arranged:
        return super().arrange(one_call_a_message(messages) if self._single_calls else messages, tools)

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return ("{",)

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f'{tool.name}", "parameters": '
        return f"{grammar.literal(opening)} {tool.json_arguments(grammar)} {grammar.literal('}')}"

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        prose, before_call = super().prose_rules(grammar)
        return prose, f"{grammar.literal('<|python_tag|>')}? {before_call}"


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
