"""Draft a whole block in one pass of a drafter."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.backends.base import LinearMap
from dflash2.engine.contracts import Request
from dflash2.speculation.drafter.network import Drafter
from dflash2.speculation.heads.base import Scorer
from dflash2.speculation.heads.walk import Lattice
from dflash2.speculation.proposers.network import NetworkProposer, joined_rows


class DFlashProposer(NetworkProposer):
    def __init__(self, drafter: Drafter, embedding: LinearMap, scorer: Scorer, *, rejection: bool = False) -> None:
        config = drafter.config
        state_bytes = drafter.fc.in_features * drafter.ops.dtype.itemsize
        super().__init__(
            drafter.ops,
            config.backbone,
            config.taps,
            drafter.head.candidates_type,
            state_bytes=state_bytes,
            rejection=rejection,
        )
        cache = self.storage
        self._drafter = drafter
        self._embedding = embedding
        self._scorer = scorer
        self._run_blocks = drafter.capture(lambda x, positions, *anchors: [drafter(x, positions, cache, *anchors)])
        self._run_context = drafter.ops.capture(self._store_context)

    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """Run one block for each request, anchored at its newest token. The blocks are never committed."""
        config = self._drafter.config
        self._flush(requests)
        x, anchors = self._drafter.blocks(self._embedding, [request.tokens[-1] for request in requests])
        positions = self.storage.plan([self._segment(request, config.block_size) for request in requests])
        (hidden,) = self._run_blocks(x, positions.view(len(requests), -1), *[anchors] * config.head_type.between_layers)
        return self._scorer(requests, hidden[:, config.head.first_row :])

    def _prefill(self, states: dict[Request, Tensor]) -> None:
        segments = [self._segment(request, rows.shape[0]) for request, rows in states.items()]
        self._run_context(self._drafter.ops.cast(joined_rows(list(states.values()))), self.storage.plan(segments))
        self._commit(segments)

    def _store_context(self, features: Tensor, positions: Tensor) -> list[Tensor]:
        for layer, (keys, values) in enumerate(self._drafter.context(features, positions)):
            self.storage.store(layer, keys, values)
        return []
