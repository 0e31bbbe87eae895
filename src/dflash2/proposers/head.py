"""From the drafter's hidden states to each position's best candidates, through the target's output head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dflash2.core import Request, Table
from dflash2.models.parts import Linear
from dflash2.ops.reference import Ops


class DraftHead(Protocol):
    def __call__(self, requests: Sequence[Request], hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The top `k` logits of [requests, drafts, hidden], and their tokens."""

    def close(self, request: Request) -> None: ...


class WholeHead:
    """Scores every token, as published."""

    def __init__(self, ops: Ops, table: Table) -> None:
        self._ops, self._table = ops, table

    def __call__(self, requests: Sequence[Request], hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self._ops.top_k(self._ops.place(self._table(hidden)), k)

    def close(self, request: Request) -> None:
        """It keeps nothing for a request."""


class ReducedHead(WholeHead):
    """A drafter's own head, with a row for each of `tokens` only."""

    def __init__(self, ops: Ops, weight: Tensor, tokens: Tensor) -> None:
        linear = Linear(ops, weight.shape[1], len(tokens))
        linear.load(lambda _: weight)
        super().__init__(ops, linear)
        self._tokens = tokens.to(ops.device)

    def __call__(self, requests: Sequence[Request], hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        logits, rows = super().__call__(requests, hidden, k)
        return logits, self._tokens[rows]


class Shortlist:
    """The head's rows for a drafter's frequent tokens."""

    def __init__(self, ops: Ops, table: Table, tokens: Tensor) -> None:
        self.table, self.tokens = table, tokens.to(ops.device)
        self.members = frozenset(tokens.tolist())
        weight = torch.empty(len(tokens), table.in_features, dtype=torch.bfloat16, device=ops.device)
        for ids, rows in zip(self.tokens.split(512), weight.split(512), strict=True):
            rows.copy_(table.rows(ids))
        self.linear = Linear(ops, table.in_features, len(tokens))
        self.linear.load(lambda _: weight)


@dataclass
class _RareTokens:
    """The tokens of one request's text that the shortlist lacks."""

    tokens: Tensor
    rows: Tensor
    seen: set[int]
    read: int = 0


class ShortHead:
    """Scores the frequent tokens and those in the request's own text: nearly the same drafts for much less."""

    def __init__(self, ops: Ops, shortlist: Shortlist) -> None:
        self._ops, self._shortlist = ops, shortlist
        self._rare: dict[int, _RareTokens] = {}

    def __call__(self, requests: Sequence[Request], hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        frequent_logits, frequent = self._ops.top_k(self._shortlist.linear(hidden), k)
        frequent = self._shortlist.tokens[frequent]
        logits, tokens = [], []
        for i, request in enumerate(requests):
            rare = self._rare_tokens(request)
            best, where = torch.cat([frequent_logits[i], hidden[i] @ rare.rows.T], 1).topk(k)
            logits.append(best)
            tokens.append(torch.cat([frequent[i], rare.tokens.expand(len(best), -1)], 1).gather(1, where))
        return torch.stack(logits), torch.stack(tokens)

    def close(self, request: Request) -> None:
        self._rare.pop(request.slot, None)

    def _rare_tokens(self, request: Request) -> _RareTokens:
        table, none = self._shortlist.table, self._shortlist.tokens[:0]
        if request.slot not in self._rare:
            self._rare[request.slot] = _RareTokens(none, self._ops.place(table.rows(none)), set())
        rare = self._rare[request.slot]
        new = set(request.tokens[rare.read :]) - self._shortlist.members - rare.seen
        rare.read = len(request.tokens)
        if new:
            ids = none.new_tensor(sorted(new))
            rare.seen |= new
            rare.tokens = torch.cat([rare.tokens, ids])
            rare.rows = torch.cat([rare.rows, self._ops.place(table.rows(ids))])
        return rare
