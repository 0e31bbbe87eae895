"""Draft a whole block in one pass of a DFlash or DFlash 2 drafter."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dflash2.core import Draft, Request, Table
from dflash2.errors import notices
from dflash2.models.drafter import Drafter, Lattice
from dflash2.ops.cache import Segment
from dflash2.proposers.head import DraftHead
from dflash2.proposers.walk import Paths, walk

# Features wait until a draft needs them, or until this many rows make a pass of their own worthwhile.
_MOST_WAITING_ROWS = 96


class BlockProposer:
    def __init__(self, drafter: Drafter, embedding: Table, head: DraftHead, *, rejection: bool = False) -> None:
        self.taps = drafter.config.taps
        self._drafter, self._embedding, self._head, self._rejection = drafter, embedding, head, rejection
        self._ops = ops = drafter.ops
        self._cache = ops.cache(drafter.config.stack)
        self._waiting: dict[int, list[Tensor]] = {}
        self._waiting_rows: Counter[int] = Counter()
        self._warned = False
        self._masks = [drafter.config.mask_token] * (drafter.config.block_size - 1)
        self._run_blocks = ops.capture(lambda x, positions: [drafter(x, positions, self._cache)])
        self._run_context = ops.capture(self._store_context)

    def open(self, request: Request) -> None:
        self._cache.open(request.slot, self._capacity(request))

    def rewind(self, request: Request, length: int) -> None:
        self._absorb([request])
        self._cache.rewind(request.slot, length, self._capacity(request))

    def observe(self, request: Request, features: Tensor) -> None:
        self._waiting.setdefault(request.slot, []).append(features)
        self._waiting_rows[request.slot] += features.shape[0]
        if self._waiting_rows[request.slot] >= _MOST_WAITING_ROWS:
            self._absorb([request])

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        pairs = zip(requests, self.paths(requests) if requests else (), strict=True)
        return [walk(request, paths, rejection=self._rejection) if paths else Draft() for request, paths in pairs]

    def timed(self, seconds: float) -> None:
        """Its drafts do not depend on what they cost."""

    def close(self, request: Request) -> None:
        self._cache.close(request.slot)
        self._waiting.pop(request.slot, None)
        del self._waiting_rows[request.slot]

    def paths(self, requests: Sequence[Request]) -> list[Paths | None]:
        """Each request's lattice, unless its scores are not finite."""
        candidates, scores = (each.cpu().numpy() for each in self.lattice(requests))
        found = [Paths(*own) if np.isfinite(own[1]).all() else None for own in zip(candidates, scores, strict=True)]
        if not all(found) and not self._warned:
            notices.warning("The drafter gave scores that are not finite, so those drafts are skipped.")
            self._warned = True
        return found

    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """Run one block for each request, anchored at its newest token. The blocks are never committed."""
        config = self._drafter.config
        self._absorb(requests)
        x = self._embed([[request.tokens[-1], *self._masks] for request in requests])
        positions = self._cache.plan([Segment(request.slot, config.block_size) for request in requests])
        return self._head(requests, self._run_blocks(x, positions.view(len(requests), -1))[0][:, 1:])

    def _capacity(self, request: Request) -> int:
        return max(request.limit, request.capacity) + self._drafter.config.block_size

    def _embed(self, tokens: list[list[int]]) -> Tensor:
        rows = self._ops.place(self._embedding.rows(torch.tensor(tokens, device=self._ops.device)))
        scale = self._drafter.config.embedding_scale
        return rows if scale == 1 else rows * scale

    def _absorb(self, requests: Sequence[Request]) -> None:
        """Turn waiting features into context. They come from accepted tokens, so this is never undone."""
        waiting = {
            request.slot: self._waiting.pop(request.slot) for request in requests if request.slot in self._waiting
        }
        if not waiting:
            return
        segments = [Segment(slot, self._waiting_rows.pop(slot)) for slot in waiting]
        pieces = [rows for parts in waiting.values() for rows in parts]
        features = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        self._run_context(self._ops.place(features), self._cache.plan(segments))
        for segment in segments:
            self._cache.commit(segment.slot, range(segment.rows))

    def _store_context(self, features: Tensor, positions: Tensor) -> list[Tensor]:
        for layer, (keys, values) in enumerate(self._drafter.context(features, positions)):
            self._cache.store(layer, keys, values)
        return []
