"""Draft a whole block in one pass of a DFlash, DFlash 2 or DSpark drafter."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2.core import LinearMap, Request, Segment
from dflash2.models.drafter import Drafter, Lattice
from dflash2.speculation.drafters.base import LatticeProposer
from dflash2.speculation.drafters.lm_head import DraftHead

# Features wait until a draft needs them, so a short request that is never drafted costs the drafter nothing.
_MOST_WAITING_ROWS = 512
_PASS_ROWS = 96  # of context; more would only take more memory


def embed_blocks(drafter: Drafter, embedding: LinearMap, anchors: Sequence[int]) -> Tensor:
    """[blocks, block_size, hidden]: each anchor, and then mask tokens."""
    config, masks = drafter.config, [drafter.config.mask_token] * (drafter.config.block_size - 1)
    tokens = torch.tensor([[anchor, *masks] for anchor in anchors], device=drafter.ops.device)
    rows = drafter.ops.cast(embedding.rows(tokens))
    return rows if config.embedding_scale == 1 else rows * config.embedding_scale


class DFlashProposer(LatticeProposer):
    def __init__(self, drafter: Drafter, embedding: LinearMap, head: DraftHead, *, rejection: bool = False) -> None:
        super().__init__(drafter.config.taps, rejection=rejection)
        self._drafter, self._embedding, self._head = drafter, embedding, head
        self._ops = ops = drafter.ops
        self._cache = ops.cache(drafter.config.backbone)
        self._waiting: dict[int, list[Tensor]] = {}
        self._waiting_rows: Counter[int] = Counter()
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

    def close(self, request: Request) -> None:
        self._cache.close(request.slot)
        self._waiting.pop(request.slot, None)
        del self._waiting_rows[request.slot]

    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """Run one block for each request, anchored at its newest token. The blocks are never committed."""
        config = self._drafter.config
        self._absorb(requests)
        x = embed_blocks(self._drafter, self._embedding, [request.tokens[-1] for request in requests])
        positions = self._cache.plan([Segment(request.slot, config.block_size) for request in requests])
        (hidden,) = self._run_blocks(x, positions.view(len(requests), -1))
        return self._head(requests, hidden[:, config.first_row :])

    def _capacity(self, request: Request) -> int:
        return max(request.limit, request.capacity) + self._drafter.config.block_size

    def _absorb(self, requests: Sequence[Request]) -> None:
        """Turn waiting features into context. They come from accepted tokens, so this is never undone."""
        batch: dict[int, list[Tensor]] = {}
        rows = 0
        for request in requests:
            del self._waiting_rows[request.slot]
            for piece in self._waiting.pop(request.slot, ()):
                batch.setdefault(request.slot, []).append(piece)
                if (rows := rows + piece.shape[0]) >= _PASS_ROWS:
                    self._extend(batch)
                    batch, rows = {}, 0
        if batch:
            self._extend(batch)

    def _extend(self, batch: dict[int, list[Tensor]]) -> None:
        segments = [Segment(slot, sum(piece.shape[0] for piece in own)) for slot, own in batch.items()]
        pieces = [piece for own in batch.values() for piece in own]
        features = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        self._run_context(self._ops.cast(features), self._cache.plan(segments))
        for segment in segments:
            self._cache.commit(segment.slot, range(segment.rows))

    def _store_context(self, features: Tensor, positions: Tensor) -> list[Tensor]:
        for layer, (keys, values) in enumerate(self._drafter.context(features, positions)):
            self._cache.store(layer, keys, values)
        return []
