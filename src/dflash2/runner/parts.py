"""A reply as runs of reasoning, runs of text and tool calls. The library's `Reply` and each API are made of these."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dflash2.chat.output_parser import Fragment
from dflash2.replies import TokenLogprob, ToolCall


@dataclass(frozen=True)
class Part:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str  # of a call's tool
    id: str
    text: str = ""  # of a call, its arguments as JSON
    logprobs: tuple[TokenLogprob, ...] = ()
    withdrawn: bool = False  # a call that began to stream, and then proved malformed or was cut off


class PartDelta(NamedTuple):
    """What was added to a part."""

    part: Part
    text: str
    logprobs: Sequence[TokenLogprob]
    opens: bool


class Parts:
    """Joins the parser's fragments. A part is replaced and never changed, so another thread may read what it took."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._taken: Sequence[Part] = ()
        self._logprobs: list[TokenLogprob] = []  # of the tokens that have released no text yet
        self._in_call = False

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self._parts if part.kind == kind)

    def add(self, fragments: Iterable[Fragment], logprob: TokenLogprob | None) -> tuple[ToolCall, ...]:
        """Take in what one token released, and return the calls that it completes."""
        if logprob:
            self._logprobs.append(logprob)
        calls = []
        for fragment in fragments:
            self._extend(fragment)
            if fragment.kind == "call":
                call = self._parts[-1]
                calls.append(ToolCall(f"call_{call.id}", call.name, json.loads(call.text)))
        return tuple(calls)

    def take(self) -> tuple[Sequence[Part], list[PartDelta]]:
        """All parts so far, and what they have gained since the last call."""
        before, self._taken = self._taken, tuple(self._parts)
        deltas = [PartDelta(part, part.text, part.logprobs, True) for part in self._parts[len(before) :]]
        if before and not (part := self._parts[before[-1].index]).withdrawn and part is not before[-1]:
            added = part.text[len(before[-1].text) :], part.logprobs[len(before[-1].logprobs) :]
            deltas.insert(0, PartDelta(part, *added, False))
        return self._taken, deltas

    def _extend(self, fragment: Fragment) -> None:
        parts = self._parts
        continues_call = self._in_call
        self._in_call = fragment.kind == "partial_call"
        if fragment.kind == "withdrawn_call":
            call = parts.pop()
            if call.index < len(self._taken):  # otherwise no client has seen it, and none will
                parts.append(replace(call, withdrawn=True))
            return
        kind = "call" if fragment.kind == "partial_call" else fragment.kind
        if not (continues_call if kind == "call" else parts and parts[-1].kind == kind):
            parts.append(Part(kind, len(parts), fragment.name, secrets.token_hex(12)))
        last = parts[-1]
        parts[-1] = Part(
            kind, last.index, last.name, last.id, last.text + fragment.text, (*last.logprobs, *self._logprobs)
        )
        self._logprobs.clear()
