"""Draft token by token with a model's own MTP head."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash2.core import LinearMap, Request, Segment
from dflash2.models.drafter import Lattice
from dflash2.models.mtp import Mtp
from dflash2.speculation.drafters.base import LatticeProposer
from dflash2.speculation.drafters.select_path import foresee

_CANDIDATES = 16
_MOST_WAITING_ROWS = 96


class MtpProposer(LatticeProposer):
    """Its cache has a row for each of the target's states, made with the token after that state."""

    def __init__(
        self, model: Mtp, tables: tuple[LinearMap, LinearMap], tap: int, drafts: int, *, rejection: bool
    ) -> None:
        super().__init__((tap,), rejection=rejection)
        self._model, (self._embedding, self._head), self._drafts = model, tables, drafts
        self._ops, self._cache = model.ops, model.ops.cache(model.backbone)
        self._waiting: dict[int, Tensor] = {}  # states that are not in the cache; the latest always is one

    def open(self, request: Request) -> None:
        self._cache.open(request.slot, self._capacity(request))

    def rewind(self, request: Request, length: int) -> None:
        """The last row kept may have been made with another token. That can cost a draft, and no more."""
        cached, waiting = self._cache.slots[request.slot].length, self._waiting.pop(request.slot, None)
        self._cache.rewind(request.slot, min(length, cached), self._capacity(request))
        if waiting is not None and length > cached:
            self._waiting[request.slot] = waiting[: length - cached]

    def observe(self, request: Request, features: Tensor) -> None:
        if (waiting := self._waiting.get(request.slot)) is not None:
            features = torch.cat([waiting, features.to(waiting)])
        self._waiting[request.slot] = self._ops.cast(features)
        if len(features) > _MOST_WAITING_ROWS:  # all but the row whose next token may still be unknown
            self._absorb([request], [self._waiting[request.slot][:-1]])
            self._waiting[request.slot] = self._waiting[request.slot][-1:]

    def close(self, request: Request) -> None:
        self._cache.close(request.slot)
        self._waiting.pop(request.slot, None)

    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """Only the path that the walk will take is followed. After any other candidate, all score alike."""
        waiting = [self._waiting[request.slot] for request in requests]
        states = self._absorb(requests, waiting)[[end - 1 for end in accumulate(map(len, waiting))]]
        k = min(_CANDIDATES, self._head.out_features)
        followed = torch.ones(len(requests), k, dtype=torch.bool, device=states.device)
        candidates, scores = [], []
        for depth in range(self._drafts):
            logits, tokens = self._ops.top_k(self._head(states).float(), k)
            candidates.append(tokens)
            scores.append(followed[:, :, None] * logits[:, None])
            if depth < self._drafts - 1:
                taken = foresee(requests, depth, tokens, logits, rejection=self._rejection)
                followed = taken == torch.arange(k, device=taken.device)
                states = self._run([Segment(request.slot, 1) for request in requests], states, tokens.gather(1, taken))
        for request, rows in zip(requests, waiting, strict=True):
            self._cache.rewind(request.slot, len(request.tokens) - 2, 0)
            self._waiting[request.slot] = rows[-1:]
        return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))

    def _capacity(self, request: Request) -> int:
        return max(request.limit, request.capacity) + self._drafts

    def _absorb(self, requests: Sequence[Request], states: list[Tensor]) -> Tensor:
        segments, following = [], []
        for request, rows in zip(requests, states, strict=True):
            start = self._cache.slots[request.slot].length + 1
            segments.append(Segment(request.slot, len(rows)))
            following += request.tokens[start : start + len(rows)]
        return self._run(segments, torch.cat(states), torch.tensor(following, device=self._ops.device))

    def _run(self, segments: list[Segment], states: Tensor, following: Tensor) -> Tensor:
        embeddings = self._ops.cast(self._embedding.rows(following.flatten()))
        later = self._model(states, embeddings, self._cache.plan(segments), self._cache)
        for segment in segments:
            self._cache.commit(segment.slot, range(segment.rows))
        return later
