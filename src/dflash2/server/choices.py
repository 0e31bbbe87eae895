"""One reply as the APIs see it, put together from its passes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dflash2.chat.output_parser import Fragment
from dflash2.chat.request import Prompt
from dflash2.replies import Reply
from dflash2.sampling import Logprobs
from dflash2.server.worker import Pass
from dflash2.text.detokenizer import Detokenizer

Finish = Literal["stop", "length", "tool_calls"]


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs


@dataclass
class Block:
    """A run of reasoning, a run of text, or a call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    text: str = ""
    scores: list[Scored] = field(default_factory=list)


class Growth(NamedTuple):
    """What some passes added to a block."""

    block: Block
    text: str
    scores: list[Scored]
    opens: bool


class Delta(NamedTuple):
    choice: "Choice"
    growths: list[Growth]
    scores: list[Scored]  # of every token, a marker or an end token too
    passes: Sequence[Pass]


class Choice:
    def __init__(self, index: int, prompt: Prompt, stream: Detokenizer) -> None:
        self.index, self.prompt_tokens, self._stream = index, len(prompt.tokens), stream
        self.blocks: list[Block] = []
        self.scores: list[Scored] = []
        self.reply: Reply | None = None
        self.tokens = self.reasoning_tokens = self.cached = self.drafted = self.accepted = 0
        self._splitter = prompt.splitter()
        self._placed = 0  # the scores that belong to a block

    @property
    def finish(self) -> Finish | None:
        if self.reply and self.reply.finish_reason == "stop" and self.calls:
            return "tool_calls"
        return self.reply.finish_reason if self.reply else None

    @property
    def stop_string(self) -> str | None:
        return self._stream.stopped_by

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def text(self, kind: str = "text") -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def add(self, passes: Sequence[Pass]) -> Delta:
        growths: list[Growth] = []
        scored = len(self.scores)
        for each in passes:
            self.cached, self.drafted = each.cached, self.drafted + each.drafted
            for index, piece in enumerate(each.pieces):
                if each.logprobs:
                    self.scores.append(Scored(piece.token_id, each.logprobs[index]))
                was_reasoning, parts = self._splitter.reasoning, self._splitter.feed(piece.text)
                self.tokens, self.accepted = self.tokens + 1, self.accepted + piece.drafted
                self.reasoning_tokens += was_reasoning or self._splitter.reasoning
                if piece.reply:
                    self.reply = piece.reply
                    parts += self._splitter.finish(cut_off=piece.reply.finish_reason == "length")
                for part in parts:
                    self._grow(part, growths)
        return Delta(self, growths, self.scores[scored:], passes)

    def _grow(self, part: Fragment, growths: list[Growth]) -> None:
        opens = part.kind == "call" or not self.blocks or self.blocks[-1].kind != part.kind
        if opens:
            self.blocks.append(Block(part.kind, len(self.blocks), part.name))
        block, scores, self._placed = self.blocks[-1], self.scores[self._placed :], len(self.scores)
        block.text += part.text
        block.scores += scores
        before = Growth(block, "", [], opens) if opens or not growths else growths.pop()
        growths.append(Growth(block, before.text + part.text, before.scores + scores, before.opens))
