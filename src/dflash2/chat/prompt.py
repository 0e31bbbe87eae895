"""From a request to what answering it takes: the prompt's tokens, a grammar, and a parser for the output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from dflash2.chat.grammar import Grammar, Matcher, Vocabulary, check_schema
from dflash2.chat.output_parser import OutputParser
from dflash2.chat.reasoning import EFFORT_VARIABLES, Reasoning, known_efforts, nearest_effort
from dflash2.chat.request import ChatRequest
from dflash2.chat.schemas import Schema
from dflash2.chat.system_messages import fold_system_messages, takes_later_system_messages
from dflash2.chat.tool_formats import format_of
from dflash2.chat.tools import Tool
from dflash2.config.options import Effort
from dflash2.errors import CannotReasonError, DFlash2Error
from dflash2.text.template import Message
from dflash2.text.tokenizer import Tokenizer

_CUT = "dflash2:continue-here"  # marks the end of the last message in the rendered text


class Prompt(NamedTuple):
    tokens: list[int]
    new_parser: Callable[[], OutputParser] = OutputParser
    markers: frozenset[int] = frozenset()  # the tokens whose text the parser must see, even if they are special
    matcher: Matcher | None = None  # each reply takes a copy
    may_reason: bool = False


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context_length: int,
        vocabulary: Callable[[], Vocabulary],
        default_effort: Effort | None = None,
    ) -> None:
        """`default_effort` applies to the requests that say nothing about reasoning."""
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._vocabulary = vocabulary
        self._source = tokenizer.template.source if tokenizer.template else ""
        self._format = format_of(self._source)
        self._default_reasoning = Reasoning.at(default_effort, "--reasoning-effort")
        self._check_can_reason(self._default_reasoning)

    def raw(self, prompt: str | Sequence[int], schema: Schema | None = None) -> Prompt:
        """Text or token ids, without the chat template."""
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, context=self._context_length)
        if schema is None:
            return Prompt(list(prompt))
        check_schema(schema, "the answer")
        grammar = Grammar(self._vocabulary())
        return Prompt(list(prompt), matcher=grammar.matcher(grammar.json(schema, strict=True)))

    def chat(self, request: ChatRequest, schema: Schema | None = None) -> Prompt:
        """`schema` constrains the answer, but neither reasoning nor tool calls."""
        check_schema(schema or {}, "the answer")
        request = self._with_default_reasoning(request)
        text, reply_start = self._render(request)
        tokens = self._encode(text)
        if len(tokens) >= self._context_length:
            return Prompt(tokens)  # the engine refuses it, so no grammar is compiled
        form = self._format
        in_reasoning = reply_start == form.reasoning_start
        switched_off = request.skips_reasoning or request.template_variables.get("enable_thinking") is False
        may_reason = in_reasoning or (form.reasons and not switched_off)
        parallel_calls = request.parallel_calls and not request.forced_tool
        added = self._tokenizer.added_tokens
        markers = [added[marker] for marker in form.markers if marker in added]
        return Prompt(
            tokens,
            new_parser=partial(OutputParser, form, request.callable_tools, reply_start, parallel_calls=parallel_calls),
            markers=frozenset(markers if form.reasons or request.offered_tools else ()),
            matcher=self._matcher(request, schema, may_reason=may_reason, in_reasoning=in_reasoning),
            may_reason=may_reason,
        )

    def tokens(self, request: ChatRequest) -> list[int]:
        text, _ = self._render(self._with_default_reasoning(request))
        return self._encode(text)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self.tokens(request))

    @property
    def can_reason(self) -> bool:
        return bool(self._format.reasons or self._efforts)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, framed=False, context=self._context_length)

    @cached_property
    def _efforts(self) -> list[Effort]:
        return known_efforts(self._tokenizer.template) if self._tokenizer.template else []

    def _check_can_reason(self, reasoning: Reasoning | None) -> None:
        if reasoning and reasoning.enabled and not self.can_reason:
            raise CannotReasonError(
                f"`{reasoning.option}` asks for reasoning, which this model cannot do. Leave it out."
            )

    def _with_default_reasoning(self, request: ChatRequest) -> ChatRequest:
        stated = request.template_variables.keys() & {"enable_thinking", *EFFORT_VARIABLES}
        if not self._default_reasoning or stated:
            return request
        own = request.reasoning
        if own and own.enabled and not own.effort:
            return replace(request, reasoning=own._replace(effort=self._default_reasoning.effort))
        return replace(request, reasoning=own or self._default_reasoning)

    def _template_variables(self, request: ChatRequest) -> dict[str, Any]:
        variables = {**request.template_variables, "add_generation_prompt": request.ending == "new_reply"}
        reasoning = request.reasoning
        if reasoning or request.answer_prefix:
            variables["enable_thinking"] = bool(reasoning and reasoning.enabled and not request.answer_prefix)
        if reasoning and reasoning.effort:
            variables |= dict.fromkeys(EFFORT_VARIABLES, nearest_effort(reasoning.effort, self._efforts))
        elif reasoning and not reasoning.enabled and not self._format.reasons and self._efforts:
            # We cannot close this model's reasoning for it, so the template's lowest level has to do.
            variables |= dict.fromkeys(EFFORT_VARIABLES, self._efforts[0])
        return variables

    def _render(self, request: ChatRequest) -> tuple[str, str]:
        """The prompt's text, and its ending that already belongs to the reply, such as an opening <think>."""
        self._check_can_reason(request.reasoning)
        form = self._format
        messages = request.messages
        apply_template = partial(self._apply_template, variables=self._template_variables(request))
        if any(each["role"] == "system" for each in messages[1:]) and not takes_later_system_messages(apply_template):
            messages = fold_system_messages(messages)
        render = partial(apply_template, tools=request.listed_tools)
        if request.ending == "inside_message":
            return _left_open(messages, render), form.answer_start + messages[-1]["content"]
        text = render(messages)
        if form.reasons and text.rstrip().endswith(form.reasoning_start):
            if not request.skips_reasoning:
                return text, form.reasoning_start
            text += f"{form.reasoning_end}{form.after_reasoning}"
        reply_start = request.answer_prefix and form.answer_start + request.answer_prefix
        return text + reply_start, reply_start

    def _apply_template(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        return self._tokenizer.render(*self._format.arrange(messages, tools), variables)

    def _needs_grammar(self, request: ChatRequest, schema: Schema | None) -> bool:
        """Without a demand on its form, a reply stays exactly what the model would write."""
        tools = request.offered_tools
        constrained = (
            schema is not None
            or request.must_call
            or any(tool.strict for tool in tools)
            or len(request.callable_tools) < len(tools)
            # Codex, which sends other kinds of tool, always bans parallel calls and sorts properties by name.
            # A grammar would force that order on the model, and cost it optional arguments.
            or (bool(tools) and not request.parallel_calls and request.only_functions)
        )
        if request.is_begun:
            if constrained:
                raise DFlash2Error("A begun reply cannot be held to a schema or to rules on tools. Leave one out.")
            return False
        if constrained or not request.reasoning:
            return constrained
        template_can_switch_off = not self._format.reasons or "enable_thinking" in self._source
        return bool(request.reasoning.budget) or not (request.reasoning.enabled or template_can_switch_off)

    def _matcher(
        self, request: ChatRequest, schema: Schema | None, *, may_reason: bool, in_reasoning: bool
    ) -> Matcher | None:
        if not self._needs_grammar(request, schema):
            return None
        form = self._format
        grammar = Grammar(self._vocabulary())
        reasoning = ""
        if may_reason:
            budget = request.reasoning.budget if request.reasoning else None
            body = grammar.through(form.reasoning_end, budget=budget)
            reasoning = f"{body} {grammar.literal(form.after_reasoning)}"
            if not in_reasoning:
                reasoning = f"({grammar.literal(form.reasoning_start)} {reasoning})?"
        return grammar.matcher(f"{reasoning} {self._answer_rule(request, schema, grammar)}")

    def _answer_rule(self, request: ChatRequest, schema: Schema | None, grammar: Grammar) -> str:
        """What may follow the reasoning: an answer, or tool calls."""
        form = self._format
        before_call = grammar.literal(form.call_start)
        if request.must_call:
            answers = []
        elif schema is not None:
            answers = [f"{grammar.literal(form.answer_start)} {grammar.json(schema, strict=True)}"]
        else:
            *answers, before_call = form.prose_rules(grammar)
        if not request.callable_tools:
            return grammar.either(*answers)
        call = grammar.either(*(form.call_rule(grammar, tool) for tool in request.callable_tools))
        calls = f"{before_call} {call}"
        if request.parallel_calls and not request.forced_tool and form.between_calls:
            calls += f" ({grammar.literal(form.between_calls + form.call_start)} {call})*"
        return grammar.either(*answers, calls)


def _left_open(messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> str:
    """The text up to the end of the last message's content, without a trailing space if the template trims those."""
    last = messages[-1]
    text, found, rest = render([*messages[:-1], {**last, "content": f"{last['content']}{_CUT} "}]).rpartition(_CUT)
    if not found:
        raise DFlash2Error("The chat template leaves out the last message's text, so it cannot be continued.")
    return text if rest.startswith(" ") else text.rstrip()
