"""What every drafting network shares: a KV cache made from the target's hidden states, and candidates as output."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.kv_cache import KVCache
from dflash2.backends.segments import Segment
from dflash2.engine.contracts import Draft, Proposer, Request
from dflash2.errors import notices
from dflash2.models.spec import ModelConfig
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.heads.walk import DeviceWalk, Lattice

PREFILL_CHUNK = 96  # rows; on a CPU, more would only take more memory
MAX_PENDING_ROWS = 128


def joined_rows(pieces: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but a lone piece is not copied."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


class PendingStates:
    """One request's [rows, taps * hidden] states, oldest first."""

    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[Tensor] = deque()

    def append(self, states: Tensor) -> None:
        """The states are a view of a whole pass's, so they are copied if they have to wait behind others."""
        self._pieces.append(states.clone() if self._pieces and states.stride(0) else states)
        self.rows += states.shape[0]

    def pop(self, rows: int) -> Tensor:
        """Remove and return the oldest `rows`."""
        self.rows -= rows
        taken = []
        while rows:
            piece = self._pieces.popleft()
            if piece.shape[0] > rows:
                self._pieces.appendleft(piece[rows:])
                piece = piece[:rows]
            taken.append(piece)
            rows -= piece.shape[0]
        return joined_rows(taken)


@dataclass
class _Context:
    """What a drafter has of one request's text."""

    length: int  # the rows in its KV cache
    first_gap: int  # the first position whose hidden state was replaced with zeros, or the request's limit
    pending: PendingStates = field(default_factory=PendingStates)


class NetworkProposer(Proposer, ABC):
    """Hidden states wait until a draft needs them, so a short request that is never drafted costs the drafter nothing.

    Args:
        state_bytes: The size of one token's hidden states.
        token_shift: How many tokens after a position its row depends on. So many of the newest hidden states stay
            out of the cache between drafts.
        rejection: Draw drafts for rejection sampling.
    """

    storage: KVCache

    def __init__(
        self,
        ops: Ops,
        backbone: ModelConfig,
        taps: tuple[int, ...],
        candidates_type: type[Candidates],
        *,
        state_bytes: int,
        token_shift: int = 0,
        rejection: bool,
    ) -> None:
        self.taps = taps
        self._candidates_type = candidates_type
        self.storage = ops.cache(backbone.attention_layers)
        self.token_shift = token_shift
        self._state_bytes = state_bytes
        self._ops = ops
        self._rejection = rejection
        self._device_walk = DeviceWalk(ops) if ops.capabilities.asynchronous and not rejection else None
        self._chunk = ops.capabilities.prefill_chunk if ops.capabilities.asynchronous else PREFILL_CHUNK
        self._contexts: dict[int, _Context] = {}  # by slot
        self._zero_row: Tensor | None = None
        self._warned = False

    @abstractmethod
    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """The candidates that may follow each request's newest token. No draft token stays in the cache."""

    @abstractmethod
    def _prefill(self, states: dict[Request, Tensor]) -> object:
        """Append [rows, taps * hidden] hidden states to each request's cache."""

    def request_bytes(self, length: int, *, on_host: bool) -> int:
        return 0 if on_host else min(length, MAX_PENDING_ROWS) * self._state_bytes

    def open(self, request: Request) -> None:
        self._contexts[request.slot] = _Context(request.computed, request.limit)

    def observe(self, request: Request, features: Tensor) -> None:
        if self._zero_row is None:
            self._zero_row = features.new_zeros(1, features.shape[1])
        pending = self._contexts[request.slot].pending
        pending.append(features)
        if pending.rows >= MAX_PENDING_ROWS:
            self._flush([request], held_back=self.token_shift)

    def skip_to(self, request: Request, length: int) -> None:
        """Put zeros in place of any hidden states before `length` that were never captured, so positions stay right."""
        context = self._contexts[request.slot]
        known = context.length + context.pending.rows
        if length > known and self._zero_row is not None:
            context.first_gap = min(context.first_gap, known)
            self.observe(request, self._zero_row.expand(length - known, -1))

    def flush(self, request: Request, length: int) -> int:
        """Rows that were made from zeros would spoil other requests' drafts, so they are never shared."""
        context = self._contexts[request.slot]
        length = min(length, context.first_gap)
        self._flush([request], held_back=max(0, context.length + context.pending.rows - length))
        return min(length, context.length)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        if not requests:
            return []
        if self._device_walk:
            paths = self._device_walk(requests, self._caught_up_lattice(requests))
            self._warn_unless(all(paths))
            return [Draft.chain(path, drafter=True) if path else Draft() for path in paths]
        return [
            own.chain(request, rejection=self._rejection) if own else Draft()
            for request, own in zip(requests, self.candidates(requests), strict=True)
        ]

    def close(self, request: Request) -> None:
        self._contexts.pop(request.slot, None)

    def candidates(self, requests: Sequence[Request]) -> list[Candidates | None]:
        """Each request's candidates, or None if its scores are not finite."""
        lattice = self._caught_up_lattice(requests)
        candidates, scores = _read_together(lattice) if self._ops.capabilities.asynchronous else lattice
        lattices = [
            self._candidates_type(*own) if np.isfinite(own[1]).all() else None
            for own in zip(candidates.numpy(), scores.numpy(), strict=True)
        ]
        self._warn_unless(all(lattices))
        return lattices

    def _caught_up_lattice(self, requests: Sequence[Request]) -> Lattice:
        for request in requests:
            self.skip_to(request, len(request.tokens) - 1)
        return self.lattice(requests)

    def _warn_unless(self, finite: bool) -> None:
        if not finite and not self._warned:
            notices.warning("The drafter gave scores that are not finite, so those drafts are skipped.")
            self._warned = True

    def _segment(self, request: Request, rows: int) -> Segment:
        """The next rows of the request's KV cache in the drafter."""
        return Segment(request.slot, rows, None, (), request.blocks, self._contexts[request.slot].length)

    def _commit(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            self._contexts[segment.slot].length += segment.rows

    def _flush(self, requests: Sequence[Request], held_back: int = 0) -> None:
        """Move pending hidden states into the cache, in chunks that several requests may share."""
        chunk: dict[Request, Tensor] = {}
        free = self._chunk
        for request in requests:
            pending = self._contexts[request.slot].pending
            while (rows := min(free, pending.rows - held_back)) > 0:
                chunk[request] = pending.pop(rows)
                free -= rows
                if not free:
                    self._prefill(chunk)
                    chunk = {}
                    free = self._chunk
        if chunk:
            self._prefill(chunk)


def _read_together(lattice: Lattice) -> Lattice:
    """On the host, after one read from the device. Token ids are exact in float32, up to 16 million."""
    both = torch.cat([lattice.candidates[:, :, None].float(), lattice.scores], 2).cpu()
    return Lattice(both[:, :, 0].long(), both[:, :, 1:])
