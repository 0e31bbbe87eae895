"""One reply as the APIs present it: a list of blocks of reasoning, text and tool calls, which grows as it streams."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dflash2.chat.output_parser import Fragment
from dflash2.replies import Reply, TokenLogprob
from dflash2.runner.generation import Generation, StepOutput

Finish = Literal["stop", "length", "tool_calls"]


@dataclass
class Block:
    """A run of reasoning, a run of text, or a call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    withdrawn: bool = False  # a call that began to stream, and then proved malformed or was cut off


class BlockDelta(NamedTuple):
    """What some steps added to a block."""

    block: Block
    text: str
    logprobs: list[TokenLogprob]
    opens: bool


class Delta(NamedTuple):
    choice: "Choice"
    blocks: list[BlockDelta]
    logprobs: list[TokenLogprob]  # of every token, a marker or an end token too
    outputs: Sequence[StepOutput]


class Choice:
    """It holds what has been delivered to the HTTP thread, which may lag behind its generation."""

    def __init__(self, index: int, generation: Generation) -> None:
        self.index = index
        self.generation = generation
        self.prompt_tokens = len(generation.prompt.tokens)
        self.blocks: list[Block] = []
        self.logprobs: list[TokenLogprob] = []
        self.prompt_only = False  # no tokens are wanted, so the one that prefill yields is dropped
        self.reply: Reply | None = None
        self.tokens = self.reasoning_tokens = self.cached = self.drafted = self.accepted = 0
        self.steps = 0
        self.first_step_time = self.last_step_time = 0.0
        self._logprobs_in_blocks = 0
        self._in_call = False

    @property
    def finish(self) -> Finish | None:
        if self.reply and self.prompt_only:
            return "length"
        if self.reply and self.reply.finish_reason == "stop" and self.calls:
            return "tool_calls"
        return self.reply.finish_reason if self.reply else None

    @property
    def kept_blocks(self) -> list[Block]:
        return [block for block in self.blocks if not block.withdrawn]

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.kept_blocks if block.kind == "call"]

    def text(self, kind: str = "text") -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def add(self, outputs: Sequence[StepOutput]) -> Delta:
        deltas: list[BlockDelta] = []
        earlier_logprobs = len(self.logprobs)
        for output in outputs:
            self.steps += 1
            self.first_step_time = self.first_step_time or output.time
            self.last_step_time = output.time
            self.cached = output.update.reported_cached
            self.reply = output.pieces[-1].reply
            if self.prompt_only:
                continue
            self.tokens += len(output.pieces)
            self.reasoning_tokens = output.reasoning_tokens
            self.drafted += output.update.drafted
            self.accepted += output.update.accepted
            for piece, fragments in zip(output.pieces, output.fragments, strict=True):
                if piece.logprob:
                    self.logprobs.append(piece.logprob)
                for fragment in fragments:
                    self._extend(fragment, deltas)
        return Delta(self, deltas, self.logprobs[earlier_logprobs:], outputs)

    def _extend(self, fragment: Fragment, deltas: list[BlockDelta]) -> None:
        continues_call = self._in_call
        self._in_call = fragment.kind == "partial_call"
        if fragment.kind == "withdrawn_call":
            self._withdraw_call(deltas)
            return
        kind = "call" if fragment.kind == "partial_call" else fragment.kind
        opens = not continues_call if kind == "call" else not self.blocks or self.blocks[-1].kind != kind
        if opens:
            self.blocks.append(Block(kind, len(self.blocks), fragment.name))
        logprobs = self.logprobs[self._logprobs_in_blocks :]
        self._logprobs_in_blocks = len(self.logprobs)
        block = self.blocks[-1]
        block.text += fragment.text
        block.logprobs += logprobs
        before = BlockDelta(block, "", [], opens) if opens or not deltas else deltas.pop()
        deltas.append(BlockDelta(block, before.text + fragment.text, before.logprobs + logprobs, before.opens))

    def _withdraw_call(self, deltas: list[BlockDelta]) -> None:
        """If none of it has been sent yet, none will be."""
        if deltas and deltas.pop().opens:
            self.blocks.pop()
        else:
            self.blocks[-1].withdrawn = True
