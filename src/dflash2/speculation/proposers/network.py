"""What every drafting network shares: a KV cache made from the target's hidden states, and a lattice as output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.engine.contracts import Draft, Request, Segment
from dflash2.errors import notices
from dflash2.models.spec import ModelConfig
from dflash2.speculation.drafter.network import Lattice
from dflash2.speculation.heads.walk import DeviceWalk, HostLattice, walk
from dflash2.speculation.proposers.pending import PendingStates

PREFILL_CHUNK = 96  # rows; on a CPU, more would only take more memory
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
        self,
        ops: Ops,
        backbone: ModelConfig,
        taps: tuple[int, ...],
        *,
        state_bytes: int,
        lookahead: int = 0,
        rejection: bool,
    ) -> None:
        self.taps = taps
        self.storage = ops.cache(backbone)
        self.lookahead = lookahead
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
        if not requests:
            return []
        if self._device_walk:
            paths = self._device_walk(requests, self._caught_up_lattice(requests))
            self._warn_unless(all(paths))
            return [Draft.chain(path, drafter=True) if path else Draft() for path in paths]
        return [
            walk(request, lattice, rejection=self._rejection) if lattice else Draft()
            for request, lattice in zip(requests, self.paths(requests), strict=True)
        ]

    def timed(self, seconds: float) -> None:  # noqa: B027 (not abstract)
        """Its drafts do not depend on what they cost."""

    def close(self, request: Request) -> None:
        self._contexts.pop(request.slot, None)

    def paths(self, requests: Sequence[Request]) -> list[HostLattice | None]:
        """Each request's lattice on the host, or None if its scores are not finite."""
        lattice = self._caught_up_lattice(requests)
        candidates, scores = _read_together(lattice) if self._ops.capabilities.asynchronous else lattice
        lattices = [
            HostLattice(*own) if np.isfinite(own[1]).all() else None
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
        """The next rows of its KV cache."""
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
