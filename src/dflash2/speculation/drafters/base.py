"""What every drafting network shares: a KV cache made from the target's hidden states, and a lattice as output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dflash2.backends.eager.attention import KVCache
from dflash2.core import Draft, Request
from dflash2.errors import notices
from dflash2.models.drafter import Lattice
from dflash2.speculation.drafters.pending import PendingStates
from dflash2.speculation.drafters.select_path import HostLattice, walk

PREFILL_CHUNK = 96  # rows; more would only take more memory
_MAX_PENDING_ROWS = 512


class LatticeProposer(ABC):
    """Hidden states wait until a draft needs them, so a short request that is never drafted costs the drafter nothing.

    Args:
        block_size: The rows that drafting needs in the cache beyond a request's text.
        held_back: How many of the newest hidden states stay out of the cache between drafts.
        rejection: Draw drafts for rejection sampling.
    """

    def __init__(
        self, taps: tuple[int, ...], cache: KVCache, *, block_size: int, held_back: int = 0, rejection: bool
    ) -> None:
        self.taps = taps
        self._cache = cache
        self._block_size = block_size
        self._held_back = held_back
        self._rejection = rejection
        self._pending: dict[int, PendingStates] = {}  # by slot
        self._zero_row: Tensor | None = None
        self._warned = False

    @abstractmethod
    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """The candidates that may follow each request's newest token. No draft token stays in the cache."""

    @abstractmethod
    def _prefill(self, states: dict[Request, Tensor]) -> object:
        """Append [rows, taps * hidden] hidden states to each request's cache."""

    def open(self, request: Request) -> None:
        self._cache.open(request.slot, self._capacity(request))
        self._pending[request.slot] = PendingStates()

    def rewind(self, request: Request, length: int) -> None:
        cached = min(length, self._cache.slots[request.slot].length)
        self._cache.rewind(request.slot, cached, self._capacity(request))
        self._pending[request.slot].truncate(length - cached)
        self.skip_to(request, length)

    def observe(self, request: Request, features: Tensor) -> None:
        if self._zero_row is None:
            self._zero_row = features.new_zeros(1, features.shape[1])
        pending = self._pending[request.slot]
        pending.append(features)
        if pending.rows >= _MAX_PENDING_ROWS:
            self._flush([request])

    def skip_to(self, request: Request, length: int) -> None:
        """Put zeros in place of any hidden states before `length` that were never captured, so positions stay right."""
        missing = length - self._cache.slots[request.slot].length - self._pending[request.slot].rows
        if missing > 0 and self._zero_row is not None:
            self.observe(request, self._zero_row.expand(missing, -1))

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        lattices = self.paths(requests) if requests else []
        return [
            walk(request, lattice, rejection=self._rejection) if lattice else Draft()
            for request, lattice in zip(requests, lattices, strict=True)
        ]

    def timed(self, seconds: float) -> None:  # noqa: B027 (not abstract)
        """Its drafts do not depend on what they cost."""

    def close(self, request: Request) -> None:
        self._cache.close(request.slot)
        self._pending.pop(request.slot, None)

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

    def _capacity(self, request: Request) -> int:
        return max(request.limit, request.capacity) + self._block_size

    def _flush(self, requests: Sequence[Request]) -> None:
        """Move pending hidden states into the cache, in chunks that several requests may share."""
        chunk: dict[Request, Tensor] = {}
        free = PREFILL_CHUNK
        for request in requests:
            pending = self._pending[request.slot]
            while (rows := min(free, pending.rows - self._held_back)) > 0:
                chunk[request] = pending.pop(rows)
                free -= rows
                if not free:
                    self._prefill(chunk)
                    chunk = {}
                    free = PREFILL_CHUNK
        if chunk:
            self._prefill(chunk)
