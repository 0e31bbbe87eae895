"""Turns the hidden states that serving computes anyway into training samples."""

import zlib
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.engine.contracts import Draft, Proposer, Request
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.idle.buffer import SampleBuffer
from dflash2.train.recorder import Sample

MAX_CONTEXT = 1024  # the tokens before a sample's reply
MAX_REPLY = 512  # a longer reply makes several samples
RECENT_SAMPLES = 8
_HELD_OUT_ONE_IN = 6


@dataclass
class _Recording:
    held_out: bool
    reply_start: int  # of the sample that is being gathered
    first: int  # the position of the first state
    states: list[Tensor]  # [rows, (taps + 1) * hidden] each. Only the reply's rows need their final states


class _Recent(NamedTuple):
    tokens: list[int]  # its request's, from the start
    first: int
    features: Tensor


class Observer:
    """It stands between the engine and the `proposer`, and asks the target for its final states too.

    Requests with a `cache_salt` are left out: they ask to be kept apart from others, and all share one drafter.
    """

    def __init__(self, proposer: Proposer, config: DrafterConfig, last_layer: int, buffer: SampleBuffer) -> None:
        self.taps = (*config.taps, last_layer)
        self.storage = proposer.storage
        self.lookahead = proposer.lookahead
        self._proposer = proposer
        self._buffer = buffer
        self._hidden = config.target_width
        self._context = min(config.window or MAX_CONTEXT, MAX_CONTEXT)
        self._recordings: dict[Request, _Recording] = {}
        self._recent: deque[_Recent] = deque(maxlen=RECENT_SAMPLES)

    def request_bytes(self, length: int) -> int:
        rows = min(length, self._context + MAX_REPLY)
        return self._proposer.request_bytes(length) + rows * len(self.taps) * self._hidden * torch.bfloat16.itemsize

    def open(self, request: Request) -> None:
        self._proposer.open(request)
        if request.salt == "":
            # By a hash of the prompt, so that a repeated request is never on both sides.
            held_out = zlib.crc32(array("q", request.tokens)) % _HELD_OUT_ONE_IN == 0
            first = max(0, len(request.tokens) - self._context)
            states = self._cached_states(request, first)
            first = max(first, request.computed - sum(map(len, states)))
            self._recordings[request] = _Recording(held_out, len(request.tokens), first, states)

    def observe(self, request: Request, features: Tensor) -> None:
        self._proposer.observe(request, features[:, : -self._hidden])
        if (recording := self._recordings.get(request)) and (rows := request.computed - recording.first) > 0:
            recording.states.append(features[-rows:].to(torch.bfloat16, copy=True))
            if request.computed - recording.reply_start >= MAX_REPLY:
                self._take_sample(request, recording)

    def close(self, request: Request) -> None:
        self._proposer.close(request)
        if recording := self._recordings.pop(request, None):
            self._take_sample(request, recording)

    def flush(self, request: Request, length: int) -> int:
        return self._proposer.flush(request, length)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return self._proposer.propose(requests)

    def timed(self, seconds: float) -> None:
        self._proposer.timed(seconds)

    def _cached_states(self, request: Request, first: int) -> list[Tensor]:
        """The target skips a cached prefix. Its states from `first` on come from a recent sample, if one has them."""
        end = request.computed
        for recent in sorted(self._recent, key=lambda recent: recent.first):
            start = max(first, recent.first)
            if start < end <= recent.first + len(recent.features) and recent.tokens[:end] == request.tokens[:end]:
                features = recent.features[start - recent.first : end - recent.first]
                return [torch.nn.functional.pad(features, (0, self._hidden))]
        return []

    def _take_sample(self, request: Request, recording: _Recording) -> None:
        """The recording goes on from there, with the end of this sample as its context."""
        if not recording.states:
            return
        device = recording.states[-1].device
        states = torch.cat([each.to(device) for each in recording.states]).cpu()
        tokens = request.tokens[recording.first : recording.first + len(states) + 1]
        states = states[: len(tokens) - 1]
        start = recording.reply_start - recording.first
        if len(states) <= start:
            return
        sample = Sample.of(torch.tensor(tokens), start, states, self._hidden)
        self._buffer.add(sample, held_out=recording.held_out)
        self._recent.append(_Recent(request.tokens, recording.first, sample.features))
        recording.states = [states[-self._context :].clone()]
        recording.reply_start = recording.first + len(states)
        recording.first = recording.reply_start - len(recording.states[0])
