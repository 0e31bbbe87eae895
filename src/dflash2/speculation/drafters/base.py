"""What every drafting network shares: a KV cache made from the target's hidden states, and a lattice as output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from dflash2.backends.eager.attention import KVCache
from dflash2.core import Draft, Request, Segment
from dflash2.errors import notices
from dflash2.models.drafter import Lattice
from dflash2.speculation.drafters.pending import PendingStates
from dflash2.speculation.drafters.select_path import HostLattice, walk

PREFILL_CHUNK = 96  # rows; more would only take more memory
_MAX_PENDING_ROWS = 128


@dataclass
class _Context:
    """What a drafter has of one request's text."""

    length: int  # the rows in its KV cache
    first_gap: int  # the first position whose hidden state was replaced with zeros, or the request's limit
    pending: PendingStates = field(default_factory=PendingStates)


class LatticeProposer(ABC):
    """Hidden states wait until a draft needs them, so a short request that is never drafted costs the drafter nothing.

    Args:
        state_bytes: The size of one token's hidden states.
        lookahead: How many of the tokens after a position its row depends on. So many of the newest hidden states stay
            out of the cache between drafts.
        rejection: Draw drafts for rejection sampling.
    """

    def __init__(
        self, taps: tuple[int, ...], cache: KVCache, *, state_bytes: int, lookahead: int = 0, rejection: bool
    ) -> None:
        self.taps = taps
        self.storage = cache
        self.lookahead = lookahead
        self._state_bytes = state_bytes
        self._rejection = rejection
        self._contexts: dict[int, _Context] = {}  # by slot
        self._zero_row: Tensor | None = None
        self._warned = False

    @abstractmethod
    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """The candidates that may follow each request's newest token. No draft token stays in the cache."""

    @abstractmethod
    def _prefill(self, states: dict[Request, Tensor]) -> object:
        """Append [rows, taps * hidden] hidden states to each request's cache."""

    def request_bytes(self, length: int) -> int:
        return min(length, _MAX_PENDING_ROWS) * self._state_bytes

    def open(self, request: Request) -> None:
        self._contexts[request.slot] = _Context(request.computed, request.limit)

    def observe(self, request: Request, features: Tensor) -> None:
        if self._zero_row is None:
            self._zero_row = features.new_zeros(1, features.shape[1])
        pending = self._contexts[request.slot].pending
        pending.append(features)
        if pending.rows >= _MAX_PENDING_ROWS:
            self._flush([request], held_back=self.lookahead)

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
        lattices = self.paths(requests) if requests else []
        return [
            walk(request, lattice, rejection=self._rejection) if lattice else Draft()
            for request, lattice in zip(requests, lattices, strict=True)
        ]

    def timed(self, seconds: float) -> None:  # noqa: B027 (not abstract)
        """Its drafts do not depend on what they cost."""

    def close(self, request: Request) -> None:
        self._contexts.pop(request.slot, None)

    def paths(self, requests: Sequence[Request]) -> list[HostLattice | None]:
        """Each request's lattice on the host, or None if its scores are not finite."""
        for request in requests:
            self.skip_to(request, len(request.tokens) - 1)
        candidates, scores = (each.cpu().numpy() for each in self.lattice(requests))
        lattices = [
            HostLattice(*own) if np.isfinite(own[1]).all() else None for own in zip(candidates, scores, strict=True)
        ]
        if not all(lattices) and not self._warned:
            notices.warning("The drafter gave scores that are not finite, so those drafts are skipped.")
            self._warned = True
        return lattices

    def _segment(self, request: Request, rows: int) -> Segment:
        """The next rows of its KV cache."""
        return Segment(request.slot, rows, None, (), request.blocks, self._contexts[request.slot].length)

    def _commit(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            self._contexts[segment.slot].length += segment.rows

    def _flush(self, requests: Sequence[Request], held_back: int = 0) -> None:
        """Move pending hidden states into the cache, in chunks that several requests may share."""
        chunk: dict[Request, Tensor] = {}
        free = PREFILL_CHUNK
        for request in requests:
            pending = self._contexts[request.slot].pending
            while (rows := min(free, pending.rows - held_back)) > 0:
                chunk[request] = pending.pop(rows)
                free -= rows
                if not free:
                    self._prefill(chunk)
                    chunk = {}
                    free = PREFILL_CHUNK
        if chunk:
            self._prefill(chunk)
