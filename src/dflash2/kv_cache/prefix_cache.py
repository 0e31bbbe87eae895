"""Who holds which slot. The slots that ended requests leave idle are the prefix cache."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dflash2.core import MAX_DRAFT_NODES, Proposer, Request, Target
from dflash2.sampling import Tokens

_LEAST_GAIN = 4  # a slot is taken over only if that keeps this many tokens of its prompt for each one it forgets


@dataclass(frozen=True)
class KVBudget:
    """How much an engine may hold.

    Attributes:
        context: The most tokens in one request, if that is fewer than the target can take.
        tokens: The most tokens that all slots together may have room for. At least the context.
        idle_slots: How many slots stay for a later prompt to continue.
        overhead: What a slot takes besides, such as a recurrent state, counted in tokens.
    """

    context: int | None = None
    tokens: int | None = None
    idle_slots: int = 0
    overhead: int = 0


class _Idle(NamedTuple):
    request: Request
    cached: Tokens


class _Size(NamedTuple):
    capacity: int
    prompt: int


class PrefixCache:
    """A request that does not `speculate` is unknown to the proposer, so it neither takes nor leaves an idle slot."""

    def __init__(self, target: Target, proposer: Proposer | None, budget: KVBudget) -> None:
        self._target, self._proposer, self._budget = target, proposer, budget
        self.context = min(budget.context or target.context_length, target.context_length)
        self._sizes: dict[int, _Size] = {}
        self._idle: dict[int, _Idle] = {}  # the longest idle first

    def has_room(self, request: Request) -> bool:
        """Whether it has a slot, or fits beside the running requests."""
        if request.slot >= 0:
            return True
        running = self._sizes.keys() - self._idle.keys()
        return not running or self._fits(self._capacity(request), running)

    def take(self, request: Request) -> int:
        """Give the request a slot, and say how many of its tokens are in there already."""
        slot, shared = self._best_idle(request)
        capacity = self._capacity(request)
        if shared:
            del self._idle[slot]
            if (held := self._sizes.pop(slot).capacity) >= request.limit:
                capacity = held
        while self._idle and not self._fits(capacity, self._sizes):
            self._evict_oldest()
        request.slot = slot if shared else self._target.open(capacity + MAX_DRAFT_NODES)
        request.capacity, self._sizes[request.slot] = capacity, _Size(capacity, len(request.tokens))
        if shared:
            shared = self._target.rewind(slot, shared, capacity + MAX_DRAFT_NODES)
            if self._proposer:
                self._proposer.rewind(request, shared)
        elif self._proposer and request.speculate:
            self._proposer.open(request)
        return shared

    def release(self, request: Request, cached: int) -> None:
        """The request needs its slot no more. Its first `cached` tokens may serve another."""
        if request.slot < 0:
            return
        if cached and request.speculate and self._budget.idle_slots:
            self._idle[request.slot] = _Idle(request, np.array(request.tokens[:cached]))
            if len(self._idle) > self._budget.idle_slots:
                self._evict_oldest()
        else:
            self._close(request)

    def _capacity(self, request: Request) -> int:
        """A slot that may be continued has room to spare, since growing means copying."""
        return min(request.limit * 3 // 2, self.context) if self._budget.idle_slots else request.limit

    def _best_idle(self, request: Request) -> tuple[int, int]:
        """The slot to continue, and the tokens it shares. Another conversation is not spent for a common opening."""
        best = -1, 0
        if request.speculate and self._idle:
            prompt = np.array(request.tokens[:-1])  # the last token must run, for its logits
            doomed = next(iter(self._idle)) if len(self._idle) == self._budget.idle_slots else None
            for slot, idle in self._idle.items():
                shared = _shared_length(prompt, idle.cached)
                forgotten = min(self._sizes[slot].prompt, len(idle.cached)) - shared
                if shared > best[1] and (slot == doomed or shared >= _LEAST_GAIN * forgotten):
                    best = slot, shared
        return best

    def _fits(self, capacity: int, beside: Collection[int]) -> bool:
        needed = (
            capacity + sum(self._sizes[slot].capacity for slot in beside) + self._budget.overhead * (len(beside) + 1)
        )
        return not self._budget.tokens or needed <= self._budget.tokens

    def _evict_oldest(self) -> None:
        self._close(self._idle.pop(next(iter(self._idle))).request)

    def _close(self, request: Request) -> None:
        self._sizes.pop(request.slot, None)
        self._target.close(request.slot)
        if self._proposer and request.speculate:
            self._proposer.close(request)
        request.slot = -1


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length
