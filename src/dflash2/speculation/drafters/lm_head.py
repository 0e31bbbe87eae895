"""From the drafter's hidden states to the lattice of each position's best candidates, through the target's head."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash2.core import LinearMap, Request
from dflash2.models.drafter import Drafter, Lattice
from dflash2.models.modules import Linear
from dflash2.speculation.drafters.select_path import foresee

_GUESTS = 768
_ROWS_AT_ONCE = 512


class DraftHead(Protocol):
    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        """`hidden` is [requests, drafts, hidden]."""


class FullHead:
    """Scores every token, as published. A drafter's own head has rows for some `tokens` only."""

    def __init__(self, drafter: Drafter, table: LinearMap, tokens: Tensor | None = None) -> None:
        self._drafter, self._table, self._tokens = drafter, table, tokens

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        drafter, hidden = self._drafter, hidden.contiguous()
        logits, candidates = drafter.ops.top_k(drafter.ops.cast(self._table(hidden)), drafter.config.candidates)
        if self._tokens is not None:
            candidates = self._tokens[candidates]
        anchors = candidates.new_tensor([request.tokens[-1] for request in requests])
        return drafter.lattice(hidden, anchors, candidates, logits)


class SteppedHead:
    """DSpark's: every token's logit is corrected by the token drafted before, so the positions go one at a time."""

    def __init__(self, drafter: Drafter, table: LinearMap, tokens: Tensor | None = None, *, rejection: bool) -> None:
        self._drafter, self._table, self._tokens, self._rejection = drafter, table, tokens, rejection

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        drafter, markov, k = self._drafter, self._drafter.markov_head, self._drafter.config.candidates
        assert markov
        before = torch.tensor([[request.tokens[-1]] * k for request in requests], device=hidden.device)
        drafted, candidates, scores = before[:, 0].contiguous(), [], []
        for depth, logits in enumerate(drafter.shaped(self._table(hidden.contiguous())).unbind(1)):
            best, entries = drafter.ops.top_k(logits + markov(drafted), k)
            scores.append(logits.gather(1, entries)[:, None] + markov.pair_scores(before, entries))
            candidates.append(before := entries if self._tokens is None else self._tokens[entries])
            drafted = before.gather(1, foresee(requests, depth, before, best, rejection=self._rejection))[:, 0]
        return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))


class PrunedHead:
    """Scores the frequent tokens, and as guests the latest rare ones of the requests' own text.

    That gives nearly the same drafts for much less. The selector's codes are kept ready for each entry.
    """

    def __init__(self, drafter: Drafter, table: LinearMap, frequent: Tensor) -> None:
        self._drafter, self._table, ops = drafter, table, drafter.ops
        rare = torch.ones(table.out_features, dtype=torch.bool).index_fill(0, frequent, False).nonzero()[:, 0]
        self._tokens = torch.cat([frequent, rare[:_GUESTS]]).to(ops.device)
        self._entries = {token: entry for entry, token in enumerate(self._tokens.tolist())}
        self._first_guest = self._next_guest = len(frequent)
        self._read: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

        size, rank = len(self._tokens), drafter.config.selector_rank or 0
        self._codes = torch.empty(2, size, rank, dtype=torch.bfloat16, device=ops.device)
        self._linear = Linear(ops, table.in_features, size)
        self._linear.load(lambda _: torch.zeros((), dtype=torch.bfloat16).expand(size, table.in_features))
        for first in range(0, size, _ROWS_AT_ONCE):
            self._fill(first, min(first + _ROWS_AT_ONCE, size))
        self._best = ops.capture(self._score)

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        for request in requests:
            self._admit(request)
        anchors = self._tokens.new_tensor([self._entries.get(request.tokens[-1], 0) for request in requests])
        logits, entries, *pairs = self._best(hidden, anchors)
        return self._drafter.scored(self._tokens[entries], logits, pairs[0] if pairs else None)

    def _score(self, hidden: Tensor, anchors: Tensor) -> list[Tensor]:
        ops, selector = self._drafter.ops, self._drafter.candidate_selector
        logits, entries = ops.top_k(self._linear(hidden), self._drafter.config.candidates)
        if not selector:
            return [logits, entries]
        return [
            logits,
            entries,
            ops.pair_scores(selector.hidden_projection(hidden), anchors, entries, self._codes.unbind()),
        ]

    def _admit(self, request: Request) -> None:
        unread, self._read[request] = request.tokens[self._read.get(request, 0) :], len(request.tokens)
        if new := [token for token in dict.fromkeys(unread) if token not in self._entries][-_GUESTS:]:
            first = self._next_guest if self._next_guest + len(new) <= len(self._tokens) else self._first_guest
            self._next_guest = end = first + len(new)
            for token in self._tokens[first:end].tolist():
                del self._entries[token]
            self._entries.update(zip(new, range(first, end), strict=True))
            self._tokens[first:end] = self._tokens.new_tensor(new)
            self._fill(first, end)

    def _fill(self, first: int, end: int) -> None:
        tokens = self._tokens[first:end]
        self._drafter.ops.put_rows(self._linear, first, self._table.rows(tokens))
        if selector := self._drafter.candidate_selector:
            self._codes[:, first:end] = torch.stack(list(selector.codes(tokens)))
