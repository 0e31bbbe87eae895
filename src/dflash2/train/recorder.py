"""Turns the hidden states of the target's passes into training samples."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from dflash2.engine.contracts import Observer, Request, Target
from dflash2.speculation.acceptance import Transcript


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


@dataclass(eq=False)
class _Recording:
    """The hidden states of one request, from position `first` up to `end`."""

    tokens: list[int]
    prompt_length: int
    reply_start: int  # of the sample that is being gathered
    first: int
    end: int
    pieces: deque[Tensor]  # [rows, (taps + 1) * hidden] each. Requests with a common prefix share them

    def until(self, end: int) -> tuple[int, deque[Tensor]]:
        """`first` and `pieces` for a request that has the same first `end` tokens."""
        if not self.first < end <= self.end:
            return end, deque()
        starts = accumulate(map(len, self.pieces), initial=self.first)
        return self.first, deque(piece[: end - at] for at, piece in zip(starts, self.pieces, strict=False) if at < end)

    def sample(self, context: int, hidden: int) -> Sample | None:
        """Of the reply from `reply_start` on, if it has a token to predict."""
        first = max(self.first, self.reply_start - context)
        end = min(self.end, len(self.tokens) - 1)  # a reply may end on a draft token, which was committed
        if not first <= self.reply_start < end:
            return None
        states = torch.cat(list(self.pieces))[first - self.first : end - self.first]
        return Sample.of(torch.tensor(self.tokens[first : end + 1]), self.reply_start - first, states, hidden)

    def forget_before(self, position: int) -> None:
        while self.pieces and self.first + len(self.pieces[0]) <= position:
            self.first += len(self.pieces.popleft())


class Recorder(Observer):
    """Requests with a `cache_salt` are left out: they ask to be kept apart from others, and all share one drafter.

    The target skips a cached prefix, so its hidden states come from the request that computed it.

    Args:
        taps: The drafter's. The recorder adds the last layer, for the final states.
        on_sample: Is given each sample, and the prompt of its request.
        context: The most tokens before a sample's reply. With a sliding window, the drafter never sees more.
        max_reply: A longer reply makes several samples. This also bounds the memory of a request, since no states
            are kept from before its `context`. A later request that shares only that early text gets a shorter context.
    """

    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        on_sample: Callable[[Sample, Sequence[int]], object],
        context: int | None,
        max_reply: int | None = None,
    ) -> None:
        self.taps = (*taps, target.layer_count - 1)
        self._hidden_size = target.embedding_and_head()[1].in_features
        self._on_sample = on_sample
        self._context = context or target.context_length
        self._max_reply = max_reply
        self._running: dict[_Recording, None] = {}
        self.existing: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def expect(self, tokens: list[int], reply_start: int) -> None:
        """A request for all but the last of these `tokens` will prefill a reply that exists already."""
        self.existing[tuple(tokens[:-1])] = tokens, reply_start

    def request_bytes(self, length: int, *, on_host: bool) -> int:
        rows = min(length, self._context + self._max_reply) if self._max_reply else length
        return rows * len(self.taps) * self._hidden_size * torch.bfloat16.itemsize if on_host else 0

    def open(self, request: Request) -> None:
        cached = request.observed.pop(self, None)
        if not (request.cache_salt or request.benchmark):
            tokens, start = self.existing.get(tuple(request.tokens), (request.tokens, len(request.tokens)))
            first, pieces = cached.until(request.computed) if cached else (request.computed, deque())
            request.observed[self] = _Recording(tokens, start, start, first, request.computed, pieces)
            self._running[request.observed[self]] = None

    def observe(self, request: Request, features: Tensor) -> None:
        if recording := request.observed.get(self):
            recording.pieces.append(features.to("cpu", torch.bfloat16, copy=True))
            recording.end += len(features)
            if self._max_reply:
                if recording.end - recording.reply_start >= self._max_reply:
                    self._take_sample(recording)
                recording.forget_before(recording.reply_start - self._context)

    def close(self, request: Request) -> None:
        if recording := request.observed.get(self):
            self._running.pop(recording, None)
            self._take_sample(recording)

    def unfinished(self) -> list[Sample]:
        """The samples that the running requests would give if they ended now."""
        return [sample for each in self._running if (sample := each.sample(self._context, self._hidden_size))]

    def _take_sample(self, recording: _Recording) -> None:
        """The recording goes on from there, with the end of this sample as its context."""
        if sample := recording.sample(self._context, self._hidden_size):
            self._on_sample(sample, recording.tokens[: recording.prompt_length])
            recording.reply_start += sample.anchors


class Collector(list[tuple[Sequence[int], Sample]]):
    """An `on_sample` that keeps every sample."""

    def __call__(self, sample: Sample, prompt: Sequence[int]) -> None:
        self.append((prompt, sample))

    def take(self) -> list[Sample]:
        """In an order that does not depend on what the prefix cache held, so that a resumed run repeats itself."""
        ordered = sorted(self, key=lambda each: (len(each[0]), each[0], each[1].tokens.tolist()))
        self.clear()
        return [sample for _, sample in ordered]
