"""How each family of models writes its reasoning and its tool calls."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dflash2.chat.grammar import Grammar
from dflash2.chat.messages import merge_system_messages
from dflash2.chat.tools import Call, Tool, dump_json, parse_json
from dflash2.text.template import Message


class Region(NamedTuple):
    """A part of a reply, from a regular expression to a literal, or else to the reply's end."""

    opening: str
    closing: str | None


class ToolFormat:
    """Qwen3 and its kin: JSON between tool_call tags, and reasoning between think tags."""

    markers: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    reasoning = Region(r"^\s*<think>", "</think>")
    call = Region("<tool_call>", "</tool_call>")
    answer: Region | None = None  # without one, whatever lies outside the others

    # The usual spellings, which grammars insist on.
    reasoning_start = "<think>"
    reasoning_end = "</think>"
    after_reasoning = "\n\n"
    answer_start = ""
    call_start = "<tool_call>"
    between_calls: str | None = "\n"

    def __init__(self, *, reasons: bool) -> None:
        self.reasons = reasons

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sequence[Message], list[Any] | None]:
        """What to give the chat template."""
        return messages, [tool.described() for tool in tools] or None

    def read_calls(self, opening: str, body: str, tools: Sequence[Tool]) -> list[Call]:
        """The calls in one region: none if it is malformed."""
        return _json_call(body)

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        """What follows `call_start`."""
        opening = f'\n{{"name": "{tool.name}", "arguments": '
        closing = "}\n</tool_call>"
        return f"{grammar.literal(opening)} {tool.json_arguments(grammar)} {grammar.literal(closing)}"

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        """Free text that ends the reply, and free text, if any, through `call_start`."""
        return grammar.without(self.call_start), grammar.through(self.call_start)


class PromptedFormat(ToolFormat):
    """For a template whose tool format is absent or unknown: the system message describes Qwen3's format."""

    _REPLACED_KEYS = ("tool_calls", "tool_call_id", "reasoning_content")
    _INSTRUCTIONS = (
        "You can call these tools:\n{}\n\nTo call one, write:\n"
        '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
    )

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sequence[Message], list[Any] | None]:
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


class QwenXmlFormat(ToolFormat):
    """Qwen3.5, Qwen3.8 and Qwen3-Coder: a tag for the function, and one for each argument."""

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Sequence[Message], list[Any] | None]:
        messages = merge_system_messages(messages)
        later = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[1:]]
        return super().arrange([*messages[:1], *later], tools)  # the template refuses a later system message

    def read_calls(self, opening: str, body: str, tools: Sequence[Tool]) -> list[Call]:
        function = r"<function=([^>\n]+)>(.*)</function>"
        argument = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
        return _tagged_calls(function, argument, body, tools)

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f"\n<function={tool.name}>\n"
        closing = "</function>\n</tool_call>"
        arguments = tool.tagged_arguments(grammar, "<parameter={}>\n", "\n</parameter>\n")
        return f"{grammar.literal(opening)} {arguments} {grammar.literal(closing)}"


class LlamaFormat(ToolFormat):
    """Llama 3.1 and later: one bare JSON object, which is a call only if it names a tool."""

    call = Region(r'\{\s*(?:"type": "function",\s*)?"name":\s*"', None)
    call_start = '{"name": "'
    between_calls = None

    def read_calls(self, opening: str, body: str, tools: Sequence[Tool]) -> list[Call]:
        return [call for call in _json_call(opening + body) if any(call.name == tool.name for tool in tools)]

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f'{tool.name}", "parameters": '
        return f"{grammar.literal(opening)} {tool.json_arguments(grammar)} {grammar.literal('}')}"

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        prose, before_call = super().prose_rules(grammar)
        return prose, f"{grammar.literal('<|python_tag|>')}? {before_call}"


class MuseFormat(ToolFormat):
    """Muse Glimmer: a reply is a series of messages, each to the model itself, to the user or to a tool."""

    _NEXT = r"(?:<\|start\|>assistant)?"
    markers = ("<|start|>", "<|message|>", "<|eom|>")
    reasoning = Region(_NEXT + r" ?to=self<\|message\|>", "<|eom|>")
    answer = Region(_NEXT + r"(?: ?to=user)?<\|message\|>", "<|eom|>")
    call = Region(_NEXT + r" ?to=[\w.-]+(?<!=self|=user)<\|message\|>", "<|eom|>")

    reasoning_start = " to=self<|message|>"
    reasoning_end = "<|eom|>"
    after_reasoning = "<|start|>assistant"
    answer_start = " to=user<|message|>"
    call_start = ""
    between_calls = "<|eom|><|start|>assistant"

    def read_calls(self, opening: str, body: str, tools: Sequence[Tool]) -> list[Call]:
        function = r'<atem:invoke name="([^"\n]+)">(.*?)</atem:invoke>'
        return _tagged_calls(function, r'<atem:parameter name="([^"\n]+)">(.*?)</atem:parameter>', body, tools)

    def call_rule(self, grammar: Grammar, tool: Tool) -> str:
        opening = f' to={tool.name}<|message|><atem:function_calls>\n<atem:invoke name="{tool.name}">\n'
        closing = "</atem:invoke>\n</atem:function_calls>"
        arguments = tool.tagged_arguments(grammar, '<atem:parameter name="{}">', "</atem:parameter>\n")
        return f"{grammar.literal(opening)} {arguments} {grammar.literal(closing)}"

    def prose_rules(self, grammar: Grammar) -> tuple[str, str]:
        message = f"{grammar.literal(self.answer_start)} {grammar.without('<|eom|>')}"
        return message, f"({message} {grammar.literal(self.between_calls)})?"


def format_of(template: str) -> ToolFormat:
    """Detected from the source of a chat template."""
    if "<atem:invoke" in template:
        return MuseFormat(reasons=True)
    reasons = "</think>" in template
    if "<tool_call>" in template and "<function=" in template:
        return QwenXmlFormat(reasons=reasons)
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return ToolFormat(reasons=reasons)
    if "ipython" in template and '"parameters"' in template:
        return LlamaFormat(reasons=reasons)
    return PromptedFormat(reasons=reasons)


def _json_call(text: str) -> list[Call]:
    call = parse_json(text)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments := parse_json(arguments) if isinstance(arguments, str) else arguments, dict):
            return [Call(call["name"], arguments)]
    return []


def _tagged_calls(function: str, argument: str, text: str, tools: Sequence[Tool]) -> list[Call]:
    calls = []
    for name, inside in re.findall(function, text, re.DOTALL):
        tool = next((tool for tool in tools if tool.name == name), Tool(name, "", {}))
        calls.append(Call(name, {key: tool.typed(key, raw) for key, raw in re.findall(argument, inside, re.DOTALL)}))
    return calls
