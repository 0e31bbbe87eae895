"""From a request to what answering it takes: the prompt's tokens, a grammar, and a parser for the output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from dflash2.chat.controls import unescaped
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.grammar import Grammar, Matcher, Vocabulary, check_schema
from dflash2.chat.infill import Infill
from dflash2.chat.output_parser import OutputParser
from dflash2.chat.reasoning import EFFORT_VARIABLES, Reasoning, nearest_effort
from dflash2.chat.renderer import ChatRenderer
from dflash2.chat.request import ChatRequest
from dflash2.chat.schemas import Schema
from dflash2.chat.template import Message
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import Effort
from dflash2.errors import CannotReasonError, DFlash2Error

_CUT = "dflash2:continue-here"  # marks the end of the last message in the rendered text


class Prompt(NamedTuple):
    tokens: list[int]
    new_parser: Callable[[], OutputParser] = OutputParser
    matcher: Matcher | None = None  # each reply takes a copy
    may_reason: bool = False
    continued: bool = True  # the reply continues the prompt's text, and does not open a message of its own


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
        self._renderer_of = cache(partial(ChatRenderer, tokenizer=tokenizer))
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
        tokens, reply_start = self._encode(request)
        if len(tokens) >= self._context_length:
            return Prompt(tokens)  # the engine refuses it, so no grammar is compiled
        renderer = self._renderer(request.offered_tools)
        form = renderer.format
        in_reasoning = reply_start == form.reasoning_start
        switched_off = request.skips_reasoning or request.template_variables.get("enable_thinking") is False
        may_reason = in_reasoning or (form.reasons and not switched_off)
        parallel_calls = request.parallel_calls and not request.forced_tool
        matcher = None
        if _needs_grammar(request, schema, renderer):
            grammar = Grammar(self._vocabulary())
            reasoning = _reasoning_rule(request, form, grammar, begun=in_reasoning) if may_reason else ""
            matcher = grammar.matcher(f"{reasoning} {_answer_rule(request, schema, form, grammar)}")
        new_parser = partial(OutputParser, form, request.callable_tools, reply_start, parallel_calls=parallel_calls)
        return Prompt(tokens, new_parser, matcher, may_reason, continued=request.is_begun)

    def tokens(self, request: ChatRequest) -> list[int]:
        return self._encode(self._with_default_reasoning(request))[0]

    @cached_property
    def infill(self) -> Infill:
        return Infill(self._tokenizer, self._context_length)

    @property
    def can_reason(self) -> bool:
        renderer = self._tokenizer.template and self._renderer(())
        return bool(renderer and (renderer.format.reasons or renderer.efforts))

    def describe_tool_format(self) -> str:
        renderer = self._renderer(["any tool"])
        taught = ", explained in the system message, since the chat template has no format that dflash2 reads"
        return renderer.format.name + ("" if renderer.lists_tools else taught)

    def _renderer(self, tools: Sequence[object]) -> ChatRenderer:
        return self._renderer_of(self._tokenizer.template_for(tools))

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

    def _encode(self, request: ChatRequest) -> tuple[list[int], str]:
        """The prompt's tokens, and the end of its text that belongs to the reply, such as an opening <think>."""
        renderer = self._renderer(request.offered_tools)
        self._check_can_reason(request.reasoning)
        text, reply_start = _render(request, renderer)
        return self._tokenizer.with_bos(renderer.controls.encode(text, self._context_length)), unescaped(reply_start)


def _render(request: ChatRequest, renderer: ChatRenderer) -> tuple[str, str]:
    form = renderer.format
    render = partial(renderer.render, tools=request.listed_tools, variables=_template_variables(request, renderer))
    if request.ending == "inside_message":
        return _left_open(request.messages, render), form.answer_start + request.messages[-1]["content"]
    text = render(request.messages)
    if form.has_think_tags and text.rstrip().endswith(form.reasoning_start):
        if not request.skips_reasoning:
            return text, form.reasoning_start
        text += f"{form.reasoning_end}{form.after_reasoning}"
    prefix = renderer.controls.escaped(request.answer_prefix, form.reply_markers)
    reply_start = prefix and form.answer_start + prefix
    return text + reply_start, reply_start


def _template_variables(request: ChatRequest, renderer: ChatRenderer) -> dict[str, Any]:
    variables = {**request.template_variables, "add_generation_prompt": request.ending == "new_reply"}
    reasoning = request.reasoning
    if reasoning or request.answer_prefix:
        variables["enable_thinking"] = bool(reasoning and reasoning.enabled and not request.answer_prefix)
    if reasoning and reasoning.effort:
        variables |= dict.fromkeys(EFFORT_VARIABLES, nearest_effort(reasoning.effort, renderer.efforts))
    elif reasoning and not reasoning.enabled and "none" in renderer.efforts:
        variables |= dict.fromkeys(EFFORT_VARIABLES, "none")
    elif reasoning and not reasoning.enabled and not renderer.format.reasons and renderer.efforts:
        # We cannot close this model's reasoning for it, so the template's lowest level has to do.
        variables |= dict.fromkeys(EFFORT_VARIABLES, renderer.efforts[0])
    return variables


def _needs_grammar(request: ChatRequest, schema: Schema | None, renderer: ChatRenderer) -> bool:
    """Without a demand on its form, a reply stays exactly what the model would write."""
    tools = request.offered_tools
    constrained = (
        schema is not None
        or request.must_call
        or any(tool.strict for tool in tools)
        or len(request.callable_tools) < len(tools)
        # Codex, which sends other kinds of tool, always bans parallel calls and sorts properties by name.
        # A grammar would force that order on the model, and cost it optional arguments.
        or (bool(tools) and not request.parallel_calls and request.all_plain_functions)
    )
    if request.is_begun:
        if constrained:
            raise DFlash2Error("A begun reply cannot be held to a schema or to rules on tools. Leave one out.")
        return False
    if constrained or not request.reasoning:
        return constrained
    return bool(request.reasoning.max_tokens) or not (request.reasoning.enabled or renderer.can_switch_off_reasoning)


def _reasoning_rule(request: ChatRequest, form: ToolFormat, grammar: Grammar, *, begun: bool) -> str:
    body = grammar.through(form.reasoning_end, max_tokens=request.reasoning.max_tokens if request.reasoning else None)
    rule = f"{body} {grammar.literal(form.after_reasoning)}"
    return rule if begun else f"({grammar.literal(form.reasoning_start)} {rule})?"


def _answer_rule(request: ChatRequest, schema: Schema | None, form: ToolFormat, grammar: Grammar) -> str:
    """What may follow the reasoning: an answer, or tool calls."""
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
    if request.parallel_calls and not request.forced_tool and form.between_calls is not None:
        calls += f" ({grammar.literal(form.between_calls + form.call_start)} {call})*"
    return grammar.either(*answers, calls)


def _left_open(messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> str:
    """The text up to the end of the last message's content, without a trailing space if the template trims those."""
    last = messages[-1]
    text, found, rest = render([*messages[:-1], {**last, "content": f"{last['content']}{_CUT} "}]).rpartition(_CUT)
    if not found:
        raise DFlash2Error("The chat template leaves out the last message's text, so it cannot be continued.")
    return text if rest.startswith(" ") else text.rstrip()
