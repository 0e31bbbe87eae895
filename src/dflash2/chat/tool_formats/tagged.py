"""Formats with a tag for each argument, inside tool_call tags."""

from collections.abc import Sequence

from dflash2.chat.call_writer import CallWriter
from dflash2.chat.grammar import Grammar
from dflash2.chat.messages import merge_system_messages
from dflash2.chat.scanner import Reading, Scanner
from dflash2.chat.tool_formats.base import Arranged, ToolFormat
from dflash2.chat.tool_formats.tags import TaggedCallReader, Tags
from dflash2.chat.tools import Tool
from dflash2.text.template import Message


class QwenXmlFormat(ToolFormat):
    """Qwen3.5, Qwen3.8 and Qwen3-Coder."""

    _tags = Tags(
        wrapper="<tool_call>",
        name=("<function=", ">"),
        key_tag="<parameter",
        key=("=", ">"),
        value=("", "</parameter>"),
        ends=("</function>", "</tool_call>"),
        padding="\n",
    )

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Arranged:
        messages = merge_system_messages(messages)
        later = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[1:]]
        return super().arrange([*messages[:1], *later], tools)  # the template refuses a later system message

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return "<tool_call>", "<function="

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        return TaggedCallReader(self._tags, scanner, call).read()

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f"\n<function={tool.name}>\n"
        return f"{grammar.literal(opening)} {self._tags.arguments_rule(grammar, tool)}"


class GlmFormat(ToolFormat):
    """GLM-4.5 and later. Only 4.5 and 4.6 put line breaks between their tags."""

    markers = (*ToolFormat.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, template: str) -> None:
        super().__init__(template)
        separator = "\n" if "</arg_key>\n" in template.replace(r"\n", "\n") else ""
        self.after_reasoning = self.between_calls = separator
        if r"'\n<think>" in template:
            self.reasoning_start = "\n<think>"
        self._tags = Tags(
            wrapper="<tool_call>",
            name=("", ""),
            key_tag="<arg_key>",
            key=("", "</arg_key>"),
            value=("<arg_value>", "</arg_value>"),
            ends=("</tool_call>",),
            separator=separator,
        )

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return "<tool_call>", *(f"{name}{self._tags.separator}<arg_key>" for name in names)

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        return TaggedCallReader(self._tags, scanner, call).read()

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        return f"{grammar.literal(tool.name + self._tags.separator)} {self._tags.arguments_rule(grammar, tool)}"
