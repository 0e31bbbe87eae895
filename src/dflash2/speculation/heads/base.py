"""LM heads for drafting: from the drafter's hidden states to a lattice of each position's best candidates."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash2.backends.base import graphed
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import LinearMap, Request
from dflash2.speculation.drafter.network import Drafter, Lattice
from dflash2.speculation.heads.pruned import PrunedVocabulary
from dflash2.speculation.heads.walk import select_next


class DraftHead(Protocol):
    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        """`hidden` is [requests, drafts, hidden]."""


class FullHead:
    """Scores every token, as published. A drafter with a reduced vocabulary has head rows for some `tokens` only."""

    def __init__(self, drafter: Drafter, table: LinearMap, tokens: Tensor | None = None) -> None:
        self._drafter = drafter
        self._table = table
        self._tokens = tokens
        self._lattice = graphed(drafter.ops, self._score)

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        return Lattice(*self._lattice(hidden, upload([request.tokens[-1] for request in requests], hidden.device)))

    def _score(self, hidden: Tensor, anchors: Tensor) -> Lattice:
        drafter = self._drafter
        hidden = hidden.contiguous()
        logits, candidates = drafter.ops.top_k(drafter.ops.cast(self._table(hidden)), drafter.config.candidates)
        if self._tokens is not None:
            candidates = self._tokens[candidates]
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
        previous = upload([[request.tokens[-1]] * k for request in requests], hidden.device)
        drafted = previous[:, 0].contiguous()
        candidates = []
        scores = []
        for depth, logits in enumerate(drafter.shaped(self._table(hidden.contiguous())).unbind(1)):
            best, entries = drafter.ops.top_k(logits + markov(drafted), k)
            scores.append(logits.gather(1, entries)[:, None] + markov.pair_scores(previous, entries))
            candidates.append(previous := entries if self._tokens is None else self._tokens[entries])
            taken = select_next(drafter.ops, requests, depth, previous, best, rejection=self._rejection)
            drafted = previous.gather(1, taken)[:, 0]
        return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))


class PrunedHead:
    """Scores only a pruned vocabulary, which gives nearly the same drafts for a fraction of the matmul.

    If there is a `fallback`, it scores the batches whose text that vocabulary covers badly.
    """

    def __init__(self, drafter: Drafter, table: LinearMap, frequent: Tensor, fallback: DraftHead | None = None) -> None:
        self._drafter = drafter
        self._fallback = fallback
        selector = drafter.candidate_selector
        codes = selector.codes if selector else None
        self._vocabulary = PrunedVocabulary(drafter.ops, table, frequent, codes, drafter.config.selector_rank or 0)
        self._top_candidates = drafter.ops.capture(self._score)

    def __call__(self, requests: Sequence[Request], hidden: Tensor) -> Lattice:
        vocabulary = self._vocabulary
        if not vocabulary.update(requests) and self._fallback:
            return self._fallback(requests, hidden)
        anchors = upload([vocabulary.entry(request.tokens[-1]) for request in requests], hidden.device)
        logits, entries, *pairs = self._top_candidates(hidden, anchors)
        return self._drafter.scored(vocabulary.tokens[entries], logits, pairs[0] if pairs else None)

    def refill(self, ranking: Tensor) -> None:
        self._vocabulary.refill(ranking)

    def _score(self, hidden: Tensor, anchors: Tensor) -> list[Tensor]:
        ops = self._drafter.ops
        selector = self._drafter.candidate_selector
        logits, entries = ops.top_k(self._vocabulary.head(hidden), self._drafter.config.candidates)
        if not selector:
            return [logits, entries]
        codes = self._vocabulary.codes.unbind()
        return [logits, entries, ops.pair_scores(selector.hidden_projection(hidden), anchors, entries, codes)]
