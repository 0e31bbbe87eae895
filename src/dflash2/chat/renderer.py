"""Renders a whole conversation with any chat template.

Templates drop parts of a conversation without a word: past calls, reasoning, a system message. So each part is tried
in a short probe. Where its words do not come out, the first rewrite that brings them out is used from then on. If none
does, requests with that part are refused.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from dflash2.chat import rewrites
from dflash2.chat.controls import ControlTokens
from dflash2.chat.formats import FORMATS
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.formats.json_calls import JsonFormat
from dflash2.chat.reasoning import known_efforts
from dflash2.chat.request import past_tool_call
from dflash2.chat.rewrites import Messages, Rewrite
from dflash2.chat.template import ChatTemplate, Message
from dflash2.chat.tokenizer import Tokenizer
from dflash2.chat.tools import Tool
from dflash2.errors import DFlash2Error
from dflash2.replies import assistant_message

Remedy = Sequence[Rewrite]  # applied from first to last

_ROLES = ("system", "user", "assistant", "tool")
_MOST_FRAMING = 80  # the characters that a template may put around a message: its role and end markers
_WORD = re.compile(r"probe_\w+")  # each such word in a probe must reach the prompt
_PYTHON_REPR = re.compile(r"'(text|probe_key\d)': ")  # of a value that the template expected in another form
_SCHEMA = {"type": "object", "properties": {"probe_parameter": {"type": "string", "description": "Where."}}}
_TOOLS = [Tool("probe_tool", "It is a probe_description.", _SCHEMA | {"required": []}).described()]


def _said(role: str, number: int = 1) -> dict[str, Any]:
    return {"role": role, "content": f"A probe_{role}{number}."}


def _calls(*numbers: int, text: str = "", reasoning: str = "") -> list[dict[str, Any]]:
    """A message with calls, and their results."""
    calls = [past_tool_call(f"call_{n:024}", "probe_tool", {f"probe_key{n}": f"probe_value{n}"}) for n in numbers]
    results = [_said("tool", n) | {"tool_call_id": call["id"]} for n, call in zip(numbers, calls, strict=True)]
    return [assistant_message(text, reasoning, calls), *results]


_USER, _SYSTEM, _REPLY = _said("user"), _said("system"), _said("assistant")
_TWO_TURNS = [_USER, _REPLY, _said("user", 2)]
_CALL_FORMS: list[Remedy] = [
    (),
    (rewrites.arguments_as_json,),
    (rewrites.short_call_ids,),
    (rewrites.short_call_ids, rewrites.arguments_as_json),
]


class ChatRenderer:
    """
    Attributes:
        format: How the model writes reasoning and calls.
        lists_tools: Whether the template offers tools in a format that we know. If not, the system message does.
        efforts: The levels of reasoning that the template tells apart.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.efforts = known_efforts(template)
        self.lists_tools = True
        self._rewrites: Remedy = ()
        self._dropped: dict[str, Callable[[Message], object]] = {}  # by name, a test for messages that would be lost
        self._rendered: set[str] = set()  # of all probes
        self._learn_turns()
        self.format = self._learn_format(tokenizer)
        self._learn_calls()
        if self.format.has_think_tags:
            self._learn_reasoning()
        switched = {self._probe([_USER], enable_thinking=on) for on in (True, False)}
        self.can_switch_off_reasoning = len(switched) > 1 or not self.format.reasons
        if not self._takes_later_system_messages():
            self._rewrites = (rewrites.fold_later_system_messages, *self._rewrites)
        written = "".join(self._rendered)
        in_template = (
            text for text in tokenizer.added_tokens if re.fullmatch(r"[<\[].+[>\]]", text) and text in written
        )
        piped = (text for text in tokenizer.added_tokens if re.match("<[|\uff5c]", text))
        results = ("<tool_response>", "</tool_response>")
        markers = (*in_template, *piped, *results, *self.format.markers, *self.format.reply_markers)
        self.controls = ControlTokens(tokenizer, markers)

    def render(self, messages: Messages, tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        """The prompt, with the messages' text escaped. `controls.encode` tokenizes it."""
        self._check(messages)
        escape = self.controls.escaped
        described = [Tool(tool.name, escape(tool.description), escape(tool.parameters)).described() for tool in tools]
        variables = {name: escape(value) for name, value in variables.items()}
        return self.template.render(*self._arranged(list(map(self._escaped, messages)), described, (), variables))

    def _escaped(self, message: Message) -> Message:
        escape = self.controls.escaped
        allowed = self.format.reply_markers if message["role"] == "assistant" else ()
        escaped = {key: escape(value) for key, value in message.items() if key not in ("role", "content", "tool_calls")}
        if calls := message.get("tool_calls"):
            escaped["tool_calls"] = [
                past_tool_call(*escape([call["id"], call["function"]["name"], call["function"]["arguments"]]))
                for call in calls
            ]
        return {"role": message["role"], "content": escape(message["content"], allowed)} | escaped

    def _check(self, messages: Messages) -> None:
        dropped = [name for name, applies in self._dropped.items() if any(map(applies, messages))]
        for role in {message["role"] for message in messages}.difference(_ROLES):
            if (text := self._probe([_USER, _said("other") | {"role": role}])) and "probe_other" not in text:
                dropped.append(f"messages with the role {role!r}")
        if dropped:
            raise DFlash2Error(
                f"{self.template.name} leaves out {dropped[0]}, so the model would not see all of this conversation. "
                "Give another template with --chat-template."
            )

    def _arranged(
        self, messages: Messages, tools: list[Any] | None, remedy: Remedy, variables: Mapping[str, Any]
    ) -> tuple[Messages, list[Any] | None, Mapping[str, Any]]:
        """The template's arguments, after a `remedy` that is on trial and the rewrites that were adopted."""
        if tools and not self.lists_tools:
            messages, tools = rewrites.tools_into_system(messages, tools), None
            variables = {"drop_thinking": False, **variables}  # as DeepSeek's templates do when they are given tools
        for rewrite in (*remedy, *self._rewrites):
            messages = rewrite(messages)
        return messages, tools or None, variables

    def _probe(self, messages: Messages, tools: list[Any] | None = None, remedy: Remedy = (), **variables: bool) -> str:
        text = self.template.probe(*self._arranged(messages, tools, remedy, variables))
        self._rendered.add(text)
        return text

    def _learn(
        self, probes: Sequence[Messages], remedies: Sequence[Remedy], tools: list[Any] | None = None, **variables: bool
    ) -> bool:
        """Adopt the first remedy under which the probes render whole. False if the template drops them in silence.

        If it refuses them under every remedy, it will refuse such a request too, and in its own words.
        """
        silent = False
        for remedy in remedies:
            texts = [self._probe(messages, tools, remedy, **variables) for messages in probes]
            if all(map(_shows, texts, probes)):
                self._rewrites = (*remedy, *self._rewrites)
                return True
            silent |= any(text and not _shows(text, messages) for text, messages in zip(texts, probes, strict=True))
        return not silent

    def _learn_turns(self) -> None:
        only_user = partial(rewrites.content_as_parts, roles=["user"])
        forms: list[Remedy] = [(), (rewrites.content_as_parts,), (only_user,)]
        if not self._learn([_TWO_TURNS], forms):
            self._dropped["earlier turns"] = lambda message: message["role"] == "assistant"
            if not self._learn([[_USER]], forms):
                self._dropped = {"the user's text": lambda _: True}
        self._learn(
            [[_USER, _said("user", 3), _REPLY, _said("assistant", 2), _said("user", 2)]],
            [(), (rewrites.join_neighbours,)],
        )
        if not self._learn([[_SYSTEM, _USER], [_SYSTEM, *_TWO_TURNS]], [(), (rewrites.system_into_user,)]):
            self._dropped["the system message"] = lambda message: message["role"] == "system"

    def _learn_format(self, tokenizer: Tokenizer) -> ToolFormat:
        history = [_USER, *_calls(1, reasoning="A thought.")]
        offers = [self._probe(messages, _TOOLS) for messages in ([_USER], [_SYSTEM, _USER])]
        rendered = "".join([*offers, *(self._probe(history, _TOOLS, form) for form in _CALL_FORMS)])
        kind = next((kind for kind in FORMATS if all(sign in rendered for sign in kind.signs)), None)
        self.lists_tools = kind is not None and all(word in text for text in offers for word in _words(_TOOLS))
        return (kind if kind and self.lists_tools else JsonFormat)(
            rendered, self.template.source, tokenizer.added_tokens
        )

    def _learn_calls(self) -> None:
        as_text = partial(rewrites.calls_as_text, form=self.format)
        written: list[Remedy] = [(as_text,)] if self._knows_tool_role() else []
        written.append((as_text, rewrites.results_as_user))
        history = [_USER, *_calls(1), _REPLY, _said("user", 2), *_calls(2), *_calls(3)]
        remedies = [*_CALL_FORMS, *written] if self.lists_tools else written
        lost = not self._learn([history], remedies, _TOOLS)
        # A client may send a history with calls, and offer no tools for the next reply.
        if lost or not self._learn([history], [(), *written]):
            self._dropped["past tool calls or their results"] = lambda each: (
                each.get("tool_calls") or each["role"] == "tool"
            )
        if not self._learn([[_USER, *_calls(1, 2)]], [(), (rewrites.one_call_a_message,)], _TOOLS):
            self._dropped["all but one of a message's calls"] = lambda each: each.get("tool_calls", ())[1:]
        spoken = [_USER, *_calls(1, text="A probe_text.")]
        if not self._learn([spoken], [(), (rewrites.text_before_calls,), *written], _TOOLS):
            self._dropped["the text beside a call"] = lambda each: each.get("tool_calls") and each["content"]

    def _learn_reasoning(self) -> None:
        """Between calls, a model needs its reasoning so far. If no remedy works, the template drops it on purpose."""
        reasoned = [_USER, *_calls(1, text="A probe_text.", reasoning="A probe_thought.")]
        keys = [(partial(rewrites.reasoning_under, key=key),) for key in ("thinking", "reasoning")]
        inline = partial(rewrites.reasoning_in_content, form=self.format)
        self._learn([reasoned], [(), *keys, (rewrites.reasoning_with_text,), (inline,)], _TOOLS, enable_thinking=True)

    def _knows_tool_role(self) -> bool:
        """A template that writes any role's name into the prompt does not mean that its model has learned this one."""
        tool, other = (self._probe([_USER, _REPLY, _USER | {"role": role}]) for role in ("tool", "no_such_role"))
        return tool.lower() != other.lower().replace("no_such_role", "tool")

    def _takes_later_system_messages(self) -> bool:
        """Whether the template writes such a message in its place, and changes nothing else.

        Qwen3.5's raises an error, gpt-oss's drops the message, and Muse Glimmer's repeats every tool under it.
        """
        history = [_SYSTEM, _USER, *_calls(1, reasoning="A thought.")]
        before, after = (self._probe(messages, _TOOLS) for messages in (history, [*history, _said("system", 2)]))
        start, result, rest = after.partition("probe_tool1")
        return (
            before.startswith(start + result) and "probe_system2" in rest and len(after) - len(before) <= _MOST_FRAMING
        )


def _words(value: object) -> list[str]:
    return _WORD.findall(json.dumps(value))


def _shows(text: str, messages: Messages) -> bool:
    return all(word in text for word in _words(messages)) and not _PYTHON_REPR.search(text)
