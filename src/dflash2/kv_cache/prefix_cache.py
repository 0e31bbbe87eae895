"""Allocates a slot of KV cache to each request. The slots that finished requests leave behind are the prefix cache."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dflash2.core import MAX_DRAFT_NODES, Proposer, Request, Target
from dflash2.sampling import Tokens

# Reusing an entry discards all of it after the shared prefix. That is done only if it keeps this many tokens of the
# entry's prompt for each one that it discards, so a short shared prefix does not evict a cached conversation.
_MIN_KEPT_PER_DISCARDED = 4


@dataclass(frozen=True)
class KVBudget:
    """How much KV cache an engine may hold.

    Attributes:
        context: The most tokens in one request, if that is fewer than the target can take.
        tokens: The most tokens that all slots together may reserve. At least the context.
        prefix_entries: How many finished requests keep their slot, for a later prompt to continue.
        overhead: What a slot takes besides its tokens, such as a recurrent state, counted in tokens.
    """

    context: int | None = None
    tokens: int | None = None
    prefix_entries: int = 0
    overhead: int = 0


class _Entry(NamedTuple):
    request: Request
    tokens: Tokens  # those in its KV cache


class _Allocation(NamedTuple):
    capacity: int
    prompt_length: int


class PrefixCache:
    """A request that does not `speculate` has no drafter cache, so it neither reuses nor leaves an entry."""

    def __init__(self, target: Target, proposer: Proposer | None, budget: KVBudget) -> None:
        self.context_length = min(budget.context or target.context_length, target.context_length)
        self._target = target
        self._proposer = proposer
        self._budget = budget
        self._allocations: dict[int, _Allocation] = {}  # by slot, of running requests and of entries
        self._entries: dict[int, _Entry] = {}  # by slot, least recently used first

    def can_admit(self, request: Request) -> bool:
        """Whether it has a slot, or fits beside the running requests."""
        if request.slot >= 0:
            return True
        running = self._allocations.keys() - self._entries.keys()
        return not running or self._fits(self._capacity(request), running)

    def allocate(self, request: Request) -> int:
        """Give the request a slot, and return how many of its tokens are cached there already."""
        slot, shared = self._best_entry(request)
        capacity = self._capacity(request)
        if shared:
            del self._entries[slot]
            if (held := self._allocations.pop(slot).capacity) >= request.limit:
                capacity = held
        while self._entries and not self._fits(capacity, self._allocations):
            self._evict_oldest()
        request.slot = slot if shared else self._target.open(capacity + MAX_DRAFT_NODES)
        request.capacity = capacity
        self._allocations[request.slot] = _Allocation(capacity, len(request.tokens))
        if shared:
            shared = self._target.rewind(slot, shared, capacity + MAX_DRAFT_NODES)
            if self._proposer:
                self._proposer.rewind(request, shared)
        elif self._proposer and request.speculate:
            self._proposer.open(request)
        return shared

    def release(self, request: Request, reusable: int) -> None:
        """Take the request's slot back. Its first `reusable` tokens may serve a later prompt."""
        if request.slot < 0:
            return
        if reusable and request.speculate and self._budget.prefix_entries:
            self._entries[request.slot] = _Entry(request, np.array(request.tokens[:reusable]))
            if len(self._entries) > self._budget.prefix_entries:
                self._evict_oldest()
        else:
            self._close(request)

    def _capacity(self, request: Request) -> int:
        """A slot that a next turn may continue gets 50% extra, since growing it means copying it."""
        return min(request.limit * 3 // 2, self.context_length) if self._budget.prefix_entries else request.limit

    def _best_entry(self, request: Request) -> tuple[int, int]:
        """The slot to reuse, and the length of the prefix that it shares with the request."""
        best = -1, 0
        if request.speculate and self._entries:
            prompt = np.array(request.tokens[:-1])  # the last token must be computed, for its logits
            full = len(self._entries) == self._budget.prefix_entries
            next_to_evict = next(iter(self._entries)) if full else None
            for slot, entry in self._entries.items():
                shared = _shared_length(prompt, entry.tokens)
                discarded = min(self._allocations[slot].prompt_length, len(entry.tokens)) - shared
                if shared > best[1] and (slot == next_to_evict or shared >= _MIN_KEPT_PER_DISCARDED * discarded):
                    best = slot, shared
        return best

    def _fits(self, capacity: int, beside: Collection[int]) -> bool:
        reserved = sum(self._allocations[slot].capacity for slot in beside)
        needed = capacity + reserved + self._budget.overhead * (len(beside) + 1)
        return not self._budget.tokens or needed <= self._budget.tokens

    def _evict_oldest(self) -> None:
        self._close(self._entries.pop(next(iter(self._entries))).request)

    def _close(self, request: Request) -> None:
        self._allocations.pop(request.slot, None)
        self._target.close(request.slot)
        if self._proposer and request.speculate:
            self._proposer.close(request)
        request.slot = -1


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length
