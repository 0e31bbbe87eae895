"""The samples that serving has left, within a memory bound. Nothing in it ever goes to disk."""

import zlib
from array import array
from collections import deque
from collections.abc import Sequence

import torch

from dflash2.train.recorder import Sample

_HELD_OUT = 24
_HELD_OUT_ONE_IN = 6


class SampleBuffer:
    """Past `limit` bytes the oldest training samples go. Held-out ones may take a quarter of it."""

    def __init__(self, limit: int, vocab_size: int) -> None:
        self.training: deque[Sample] = deque()
        self.held_out: deque[Sample] = deque()
        self.token_counts = torch.zeros(vocab_size)  # in all training replies so far
        self.added_anchors = 0  # likewise
        self._limit = limit
        self._training_bytes = 0

    def add(self, sample: Sample, prompt: Sequence[int]) -> None:
        """A hash of the prompt decides whether it is held out, so that a repeated request is never on both sides."""
        if zlib.crc32(array("q", prompt)) % _HELD_OUT_ONE_IN == 0:
            self.held_out.append(sample)
        else:
            self.training.append(sample)
            self._training_bytes += sample.nbytes
            self.added_anchors += sample.anchors
            reply = sample.tokens[sample.reply_start :]
            self.token_counts.index_add_(0, reply, torch.ones(len(reply)))
        while len(self.held_out) > _HELD_OUT or self._held_out_bytes > self._limit / 4:
            self.held_out.popleft()
        room = self._limit - self._held_out_bytes
        while self._training_bytes > room:
            self._training_bytes -= self.training.popleft().nbytes

    @property
    def _held_out_bytes(self) -> int:
        return sum(sample.nbytes for sample in self.held_out)
