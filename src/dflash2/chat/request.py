"""A chat request in no API's terms, and what it takes to answer one: a prompt, a grammar and a splitter."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dflash2.chat.grammar import Grammar, Matcher, Schema, Vocabulary, check_schema
from dflash2.chat.output_parser import OutputParser
from dflash2.chat.tool_formats import format_of
from dflash2.chat.tools import Tool
from dflash2.errors import DFlash2Error
from dflash2.text.template import Message
from dflash2.text.tokenizer import Tokenizer

MAX_TOOLS = 512

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Reasoning(NamedTuple):
    option: str  # the request's own name for it
    wanted: bool
    effort: Effort | None = None
    budget: int | None = None  # in tokens

    @classmethod
    def at(cls, effort: Effort | None, option: str) -> "Reasoning | None":
        if effort == "none":
            return cls(option, wanted=False)
        return cls(option, True, effort) if effort else None


@dataclass(frozen=True)
class ChatRequest:
    """
    Attributes:
        messages: As chat templates take them, with text as content, and a call's arguments as an object.
        tool_choice: Whether the reply may or must call tools.
        forced_tool: The one tool to call, once.
        schema: What the answer must match. Reasoning and calls are free of it.
        begun: The answer's first words, which the reply continues.
        variables: More for the chat template.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    schema: Schema | None = None
    reasoning: Reasoning | None = None
    begun: str = ""
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise DFlash2Error(f"There are {len(self.tools):,} tools. Give at most {MAX_TOOLS}.")
        for tool in self.tools:
            if not re.fullmatch(r"[\w.-]{1,128}", tool.name):
                raise DFlash2Error(f"A tool is named {tool.name!r:.60}. Use 1 to 128 letters, digits, _, . or -.")
            check_schema(tool.parameters, f"tool {tool.name}")
        check_schema(self.schema or {}, "the answer")
        if self.must_call and not self.callable_tools:
            raise DFlash2Error(f"tool_choice asks for {self.forced_tool or 'a call'!r:.60}. Add that tool to `tools`.")

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> Sequence[Tool]:
        return [tool for tool in self.offered_tools if self.forced_tool in (None, tool.name)]


class Prompt(NamedTuple):
    tokens: list[int]
    splitter: Callable[[], OutputParser] = OutputParser
    markers: frozenset[int] = frozenset()  # the special tokens that the splitter must see
    matcher: Matcher | None = None


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, context: int, vocabulary: Callable[[], Vocabulary]) -> None:
        self._tokenizer, self._context, self._vocabulary = tokenizer, context, vocabulary
        self._source = tokenizer.template.source if tokenizer.template else ""
        self._format = format_of(self._source)

    def count(self, chat: ChatRequest) -> int:
        return len(self._encode(self._render(chat)[0]))

    def prompt(self, chat: ChatRequest) -> Prompt:
        form, added = self._format, self._tokenizer.added_tokens
        text, begun = self._render(chat)
        splits = form.reasons or chat.offered_tools
        return Prompt(
            self._encode(text),
            lambda: OutputParser(form, chat.offered_tools, begun),
            frozenset(added[marker] for marker in form.markers if splits and marker in added),
            self._matcher(chat, thinking=begun == form.thought_start) if self._is_constrained(chat) else None,
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, framed=False, context=self._context)

    def _render(self, chat: ChatRequest) -> tuple[str, str]:
        """The prompt, and the part of it that belongs to the reply."""
        form, reasoning = self._format, chat.reasoning
        variables = dict(chat.variables)
        if reasoning and reasoning.wanted and not form.reasons:
            raise DFlash2Error(
                f"`{reasoning.option}` asks for reasoning, which this model cannot do. "
                "Leave it out, or start the server with --ignore for it."
            )
        if reasoning or chat.begun:
            variables["enable_thinking"] = not self._skips_thought(chat)
        if reasoning and reasoning.effort:
            variables |= dict.fromkeys(["reasoning_effort", "reasoning_strength"], reasoning.effort)
        text = self._tokenizer.render(*form.arrange(_one_system_message(chat.messages), chat.offered_tools), variables)
        if form.reasons and text.rstrip().endswith(form.thought_start):
            if not self._skips_thought(chat):
                return text, form.thought_start
            text += f"{form.thought.closing}{form.after_thought}"
        begun = chat.begun and form.answer_start + chat.begun
        return text + begun, begun

    def _skips_thought(self, chat: ChatRequest) -> bool:
        return bool(chat.begun or (chat.reasoning and not chat.reasoning.wanted))

    def _is_constrained(self, chat: ChatRequest) -> bool:
        """A reply of which nothing is demanded stays exactly what the model would write."""
        tools, reasoning = chat.offered_tools, chat.reasoning
        demands = chat.schema is not None or chat.must_call or any(tool.strict for tool in tools)
        demands |= bool(tools) and not chat.parallel_calls
        if chat.begun:
            if demands:
                raise DFlash2Error("A begun reply cannot be held to a schema or to rules on tools. Leave one out.")
            return False
        has_switch = not self._format.reasons or "enable_thinking" in self._source
        return demands or bool(reasoning and (reasoning.budget or not (reasoning.wanted or has_switch)))

    def _matcher(self, chat: ChatRequest, *, thinking: bool) -> Matcher:
        form, grammar = self._format, Grammar(self._vocabulary())
        thought = ""
        switched_off = self._skips_thought(chat) or chat.variables.get("enable_thinking") is False
        if form.thought.closing and (thinking or (form.reasons and not switched_off)):
            budget = chat.reasoning.budget if chat.reasoning else None
            thought = f"{grammar.through(form.thought.closing, budget=budget)} {grammar.literal(form.after_thought)}"
            thought = thought if thinking else f"({grammar.literal(form.thought_start)} {thought})?"
        return grammar.matcher(f"{thought} {self._reply_rule(chat, grammar)}")

    def _reply_rule(self, chat: ChatRequest, grammar: Grammar) -> str:
        form = self._format
        before_call = grammar.literal(form.call_start)
        if chat.must_call:
            answers = []
        elif chat.schema is not None:
            answers = [f"{grammar.literal(form.answer_start)} {grammar.json(chat.schema, strict=True)}"]
        else:
            *answers, before_call = form.prose_rules(grammar)
        if not chat.callable_tools:
            return grammar.either(*answers)
        call = grammar.either(*(form.call_rule(grammar, tool) for tool in chat.callable_tools))
        calls = f"{before_call} {call}"
        if chat.parallel_calls and not chat.forced_tool and form.between_calls:
            calls += f" ({grammar.literal(form.between_calls + form.call_start)} {call})*"
        return grammar.either(*answers, calls)


def _one_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    """Many templates read only one at the start."""
    count = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if count < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(m["content"] for m in messages[:count])}, *messages[count:]]
