"""Draft token by token with a model's own multi-token prediction (MTP) head."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash2.backends.base import LinearMap
from dflash2.backends.segments import Segment
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Request
from dflash2.models.mtp import Mtp
from dflash2.speculation.heads.candidates import PrefixCandidates
from dflash2.speculation.heads.pruned import PrunedVocabulary
from dflash2.speculation.heads.walk import Lattice, select_next
from dflash2.speculation.proposers.network import PREFILL_CHUNK, NetworkProposer

_CANDIDATES = 16


class MtpProposer(NetworkProposer):
    """Each row of its KV cache is made from one hidden state of the target and the token after that state.

    So the newest state is held back, since its next token may still be unknown, and a row is shared only by
    requests that agree on that token too.
    """

    def __init__(
        self,
        model: Mtp,
        tables: tuple[LinearMap, LinearMap],
        tap: int,
        drafts: int,
        *,
        rejection: bool,
        pruned: PrunedVocabulary | None = None,
    ) -> None:
        state_bytes = model.backbone.hidden_size * model.ops.dtype.itemsize
        super().__init__(
            model.ops,
            model.backbone,
            (tap,),
            PrefixCandidates,
            state_bytes=state_bytes,
            token_shift=1,
            rejection=rejection,
        )
        self._model = model
        self._step = model.ops.capture_torch(self._forward)
        self._embedding, self._head = tables
        self._drafts = drafts
        self._pruned = pruned

    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """The head runs along its top path. Each position has one row of scores, which holds only on that path."""
        states = self._first_step(requests)
        pruned = self._pruned if self._pruned and self._pruned.update(requests) else None
        head = pruned.head if pruned else self._head
        k = min(_CANDIDATES, head.out_features)
        candidates = []
        scores = []
        for depth in range(self._drafts):
            logits, entries = self._ops.top_k(head(states).float(), k)
            tokens = pruned.tokens[entries] if pruned else entries
            candidates.append(tokens)
            scores.append(logits[:, None].expand(-1, k, -1))
            if depth < self._drafts - 1:
                taken = select_next(self._ops, requests, depth, tokens, logits, rejection=self._rejection)
                states = self._run([self._segment(request, 1) for request in requests], states, tokens.gather(1, taken))
        for request in requests:
            self._contexts[request.slot].length = len(request.tokens) - 2
        return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))

    def _first_step(self, requests: Sequence[Request]) -> Tensor:
        """[requests, hidden]: the output for each newest state. A few older pending states share its pass."""
        behind = [request for request in requests if self._contexts[request.slot].pending.rows > PREFILL_CHUNK]
        self._flush(behind, held_back=1)
        states = {}
        for request in requests:
            pending = self._contexts[request.slot].pending
            states[request] = pending.pop(pending.rows)
            pending.append(states[request][-1:])
        newest = [end - 1 for end in accumulate(map(len, states.values()))]
        return self._prefill(states)[upload(newest, self._ops.device)]

    def _prefill(self, states: dict[Request, Tensor]) -> Tensor:
        segments = []
        next_tokens = []
        for request, rows in states.items():
            start = self._contexts[request.slot].length + 1
            segments.append(self._segment(request, len(rows)))
            next_tokens += request.tokens[start : start + len(rows)]
        packed = self._ops.cast(torch.cat(list(states.values())))
        return self._run(segments, packed, upload(next_tokens, self._ops.device))

    def _run(self, segments: list[Segment], states: Tensor, next_tokens: Tensor) -> Tensor:
        (outputs,) = self._step(states, next_tokens.flatten(), self.storage.plan(segments))
        self._commit(segments)
        return outputs

    def _forward(self, states: Tensor, next_tokens: Tensor, positions: Tensor) -> list[Tensor]:
        return [self._model(states, self._ops.cast(self._embedding.rows(next_tokens)), positions, self.storage)]
