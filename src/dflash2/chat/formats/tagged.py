"""Formats with a tag for each argument, inside tool_call tags."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dflash2.chat.call_writer import CallWriter
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.formats.tags import TaggedCallReader, Tags
from dflash2.chat.grammar import Grammar
from dflash2.chat.scanner import Reading, Scanner
from dflash2.chat.tools import Tool, dump_json


class QwenXmlFormat(ToolFormat):
    """Qwen3.5, Qwen3.8, Qwen3-Coder and Nemotron 3."""

    name = "Qwen's <function=...> tags"
    signs = ("<tool_call>", "<function=")
    _tags = Tags(
        wrapper="<tool_call>",
        name=("<function=", ">"),
        key_tag="<parameter",
        key=("=", ">"),
        value=("", "</parameter>"),
        ends=("</function>", "</tool_call>"),
        padding="\n",
    )

    def __init__(self, rendered: str, template: str, tokens: Collection[str]) -> None:
        super().__init__(rendered, template, tokens)
        if "<think></think>" in template:  # Nemotron's
            self.after_reasoning = "\n"

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        lines = "".join(f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"

    def call_openers(self, names: Sequence[str]) -> tuple[str, ...]:
        return "<tool_call>", "<function="

    def read_call(self, scanner: Scanner, call: CallWriter) -> Reading[None]:
        return TaggedCallReader(self._tags, scanner, call).read()

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f"\n<function={tool.name}>\n"
        return f"{grammar.literal(opening)} {self._tags.arguments_rule(grammar, tool)}"


class GlmFormat(ToolFormat):
    """GLM-4.5 and later. Only 4.5 and 4.6 put line breaks between their tags."""

    name = "GLM's <arg_key> tags"
    signs = ("<tool_call>", "<arg_key>")
    markers = (*ToolFormat.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, rendered: str, template: str, tokens: Collection[str]) -> None:
        super().__init__(rendered, template, tokens)
        separator = "\n" if "</arg_key>\n" in rendered else ""
        self.after_reasoning = self.between_calls = separator
        if "|>\n<think>" in rendered:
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


def _bare(value: object) -> str:
    return value if isinstance(value, str) else dump_json(value)
