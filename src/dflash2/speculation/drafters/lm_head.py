"""LM heads for drafting: from the drafter's hidden states to a lattice of each position's best candidates."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash2.core import LinearMap, Request
from dflash2.models.drafter import Drafter, Lattice
from dflash2.models.modules import Linear
from dflash2.speculation.drafters.select_path import select_next

_DYNAMIC_ENTRIES = 768
_LOAD_CHUNK = 512


class DraftHead(Protocol):
    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        """`hidden` is [requests, drafts, hidden]."""


class FullHead:
    """Scores every token, as published. A drafter with a reduced vocabulary has head rows for some `tokens` only."""

    def __init__(self, drafter: Drafter, table: LinearMap, tokens: Tensor | None = None) -> None:
        self._drafter = drafter
        self._table = table
        self._tokens = tokens

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        drafter = self._drafter
        hidden = hidden.contiguous()
        logits, candidates = drafter.ops.top_k(drafter.ops.cast(self._table(hidden)), drafter.config.candidates)
        if self._tokens is not None:
            candidates = self._tokens[candidates]
        anchors = candidates.new_tensor([request.tokens[-1] for request in requests])
        return drafter.lattice(hidden, anchors, candidates, logits)


class SteppedHead:
    """DSpark's head. The token drafted before corrects every logit, so it scores one position at a time."""

    def __init__(self, drafter: Drafter, table: LinearMap, tokens: Tensor | None = None, *, rejection: bool) -> None:
        self._drafter = drafter
        self._table = table
        self._tokens = tokens
        self._rejection = rejection

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        drafter = self._drafter
        markov = self._drafter.markov_head
        k = self._drafter.config.candidates
        assert markov
        previous = torch.tensor([[request.tokens[-1]] * k for request in requests], device=hidden.device)
        drafted = previous[:, 0].contiguous()
        candidates = []
        scores = []
        for depth, logits in enumerate(drafter.shaped(self._table(hidden.contiguous())).unbind(1)):
            best, entries = drafter.ops.top_k(logits + markov(drafted), k)
            scores.append(logits.gather(1, entries)[:, None] + markov.pair_scores(previous, entries))
            candidates.append(previous := entries if self._tokens is None else self._tokens[entries])
            drafted = previous.gather(1, select_next(requests, depth, previous, best, rejection=self._rejection))[:, 0]
        return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))


class PrunedHead:
    """Scores only the `frequent` tokens, and in a ring of dynamic entries the latest other tokens of the requests.

    That gives nearly the same drafts for a fraction of the matmul. Each entry's selector codes are precomputed.
    """

    def __init__(self, drafter: Drafter, table: LinearMap, frequent: Tensor) -> None:
        self._drafter = drafter
        self._table = table
        ops = drafter.ops
        rare = torch.ones(table.out_features, dtype=torch.bool).index_fill(0, frequent, False).nonzero()[:, 0]
        self._tokens = torch.cat([frequent, rare[:_DYNAMIC_ENTRIES]]).to(ops.device)
        self._entries = {token: entry for entry, token in enumerate(self._tokens.tolist())}
        self._first_dynamic = self._next_dynamic = len(frequent)
        self._scanned: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

        size = len(self._tokens)
        rank = drafter.config.selector_rank or 0
        self._codes = torch.empty(2, size, rank, dtype=torch.bfloat16, device=ops.device)
        self._linear = Linear(ops, table.in_features, size)
        self._linear.load(lambda _: torch.zeros((), dtype=torch.bfloat16).expand(size, table.in_features))
        for first in range(0, size, _LOAD_CHUNK):
            self._fill(first, min(first + _LOAD_CHUNK, size))
        self._top_candidates = ops.capture(self._score)

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        for request in requests:
            self._add_new_tokens(request)
        anchors = self._tokens.new_tensor([self._entries.get(request.tokens[-1], 0) for request in requests])
        logits, entries, *pairs = self._top_candidates(hidden, anchors)
        return self._drafter.scored(self._tokens[entries], logits, pairs[0] if pairs else None)

    def _score(self, hidden: Tensor, anchors: Tensor) -> list[Tensor]:
        ops = self._drafter.ops
        selector = self._drafter.candidate_selector
        logits, entries = ops.top_k(self._linear(hidden), self._drafter.config.candidates)
        if not selector:
            return [logits, entries]
        return [
            logits,
            entries,
            ops.pair_scores(selector.hidden_projection(hidden), anchors, entries, self._codes.unbind()),
        ]

    def _add_new_tokens(self, request: Request) -> None:
        unscanned = request.tokens[self._scanned.get(request, 0) :]
        self._scanned[request] = len(request.tokens)
        if new := [token for token in dict.fromkeys(unscanned) if token not in self._entries][-_DYNAMIC_ENTRIES:]:
            first = self._next_dynamic if self._next_dynamic + len(new) <= len(self._tokens) else self._first_dynamic
            self._next_dynamic = end = first + len(new)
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
