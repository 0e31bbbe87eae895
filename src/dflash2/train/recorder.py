"""Turns the hidden states of the target's passes into training samples."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from dflash2.engine.contracts import BLOCK_SIZE, Request
from dflash2.speculation.acceptance import Transcript
from dflash2.speculation.null import NullProposer


@dataclass(frozen=True)
class Sample(Transcript):
    """A reply, and as much of its prompt as the drafter can see. The loss covers only the reply, with its end token."""

    # The target's final states, [reply tokens - 1, hidden], from the reply's first token on. Through the
    # LM head they give the soft label of each next token, and they take far less memory than logits would.
    finals: Tensor

    @classmethod
    def of(cls, tokens: Tensor, reply_start: int, states: Tensor, hidden: int) -> Self:
        """`states` is [tokens - 1, (taps + 1) * hidden], and ends with the final states."""
        return cls(tokens, reply_start, states[:, :-hidden].contiguous(), states[reply_start:, -hidden:].contiguous())

    @property
    def nbytes(self) -> int:
        return self.features.nbytes + self.finals.nbytes


class _StatesByBlock:
    """Hidden states on the host, under the ids of the KV blocks, so that a prefix-cache hit brings its own."""

    layout = "hidden states"

    def __init__(self, width: int) -> None:
        self.block_bytes = BLOCK_SIZE * width * torch.bfloat16.itemsize
        self._width = width
        self._blocks: dict[int, Tensor] = {}

    def reserve(self, blocks: int) -> None:
        """Blocks are allocated as they are written."""

    def copy_block(self, source: int, destination: int) -> None:
        self._rows(destination).copy_(self._rows(source))

    def read_block(self, block: int) -> Tensor:
        return self._rows(block).view(torch.uint8).flatten()

    def write_block(self, block: int, data: Tensor) -> None:
        self.read_block(block).copy_(data)

    def read(self, table: list[int], start: int, end: int) -> list[Tensor]:
        return [rows.clone() for rows in self._spans(table, start, end)]

    def write(self, table: list[int], start: int, states: Tensor) -> None:
        spans = self._spans(table, start, start + len(states))
        for span, rows in zip(spans, states.split(list(map(len, spans))), strict=True):
            span.copy_(rows)

    def _spans(self, table: list[int], start: int, end: int) -> list[Tensor]:
        firsts = range(start - start % BLOCK_SIZE, end, BLOCK_SIZE)
        return [self._rows(table[at // BLOCK_SIZE])[max(0, start - at) : end - at] for at in firsts]

    def _rows(self, block: int) -> Tensor:
        if block not in self._blocks:
            self._blocks[block] = torch.zeros(BLOCK_SIZE, self._width, dtype=torch.bfloat16)
        return self._blocks[block]


@dataclass
class _Recording:
    reply_start: int
    first: int  # the position from which states are kept
    tokens: list[int]
    length: int = 0  # the positions observed, or taken from the prefix cache
    states: list[Tensor] = field(default_factory=list)


class Recorder(NullProposer):
    """A proposer that drafts nothing. Its last tap is the final state.

    With a sliding `window` the drafter never sees the start of a long prompt, so a sample leaves that out.
    """

    storage: _StatesByBlock

    def __init__(self, taps: tuple[int, ...], hidden_size: int, window: int | None) -> None:
        self.taps = taps
        self.storage = _StatesByBlock(len(taps) * hidden_size)
        self._hidden_size = hidden_size
        self._window = window
        self._recordings: dict[Request, _Recording] = {}
        self._existing: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def expect(self, tokens: list[int], reply_start: int) -> None:
        """A request for all but the last of these `tokens` will prefill a reply that exists already."""
        self._existing[tuple(tokens[:-1])] = tokens, reply_start

    def open(self, request: Request) -> None:
        if request not in self._recordings:  # otherwise it is being recomputed
            tokens, start = self._existing.get(tuple(request.tokens), (request.tokens, len(request.tokens)))
            self._recordings[request] = _Recording(start, max(0, start - (self._window or start)), tokens)
        recording = self._recordings[request]
        recording.length = request.computed
        recording.states = self.storage.read(request.blocks, min(recording.first, request.computed), request.computed)

    def observe(self, request: Request, features: Tensor) -> None:
        recording = self._recordings[request]
        states = features.to("cpu", torch.bfloat16)
        self.storage.write(request.blocks, recording.length, states)
        recording.states.append(states[max(0, recording.first - recording.length) :].clone())
        recording.length += len(states)

    def take_samples(self) -> list[Sample]:
        """Once every request has ended. Their order does not depend on what the prefix cache held."""
        recordings = sorted(self._recordings.values(), key=lambda each: (each.reply_start, each.tokens))
        self._recordings.clear()
        self._existing.clear()
        return [self._sample(each) for each in recordings if each.length > each.reply_start]

    def _sample(self, recording: _Recording) -> Sample:
        states = torch.cat(recording.states)
        recording.states.clear()
        start = recording.reply_start - recording.first
        tokens = torch.tensor(recording.tokens[recording.first : recording.length + 1])
        return Sample.of(tokens, start, states, self._hidden_size)
