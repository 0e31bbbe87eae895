"""DSpark's Markov head, which corrects a position's logits by the token before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dflash2.backends.base import LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Request
from dflash2.models.family import Shape
from dflash2.models.modules import Linear
from dflash2.speculation.heads.base import Head, HeadConfig, Scorer
from dflash2.speculation.heads.walk import Lattice, select_next
from dflash2.util.fields import Fields


class MarkovHead(Head):
    title = "DSpark"
    tensor_prefix = "markov_head"
    token_tables = ("markov_w1.weight", "markov_w2.weight")
    prunable = False
    unsupported_keys: ClassVar = {
        key: values
        for key, values in Head.unsupported_keys.items()
        if key not in ("draft_vocab_size", "sample_from_anchor")
    } | {"markov_head_type": ("vanilla",), "projector_type": ("dspark",)}

    def __init__(self, ops: Ops, config: HeadConfig) -> None:
        super().__init__(ops, config)
        self.markov_w1 = Linear(ops, config.rank, config.vocab_size)
        self.markov_w2 = Linear(ops, config.rank, config.outputs)

    @staticmethod
    def parse(fields: Fields, config: HeadConfig) -> HeadConfig:
        return replace(
            config,
            outputs=fields.positive("draft_vocab_size", int, config.vocab_size),
            rank=fields.positive("markov_rank", int),
            first_row=int(not fields.get("sample_from_anchor", bool, True)),
        )

    @staticmethod
    def add_settings(config: dict[str, Any], rank: int) -> None:
        """DSpark drafts from the anchor's row too, so its draft block is one row shorter.

        Its keys are stated twice, because some engines read them at the top level and others in `dflash_config`.
        """
        own = {"markov_rank": rank, "markov_head_type": "vanilla", "enable_confidence_head": False}
        nested = config["dflash_config"]
        nested |= own | {"projector_type": "dspark", "block_size": nested["block_size"] - 1}
        config |= own

    def scorer(self, lm_head: LinearMap, tokens: Tensor | None = None, *, rejection: bool = False) -> Scorer:
        """The token that was drafted before changes which tokens are candidates, so it takes one position at a time."""
        k = self.config.candidates

        def score(requests: Sequence[Request], hidden: Tensor) -> Lattice:
            previous = upload([[request.tokens[-1]] * k for request in requests], hidden.device)
            drafted = previous[:, 0].contiguous()
            candidates = []
            scores = []
            for depth, logits in enumerate(self.shaped(lm_head(hidden.contiguous())).unbind(1)):
                best, entries = self.ops.top_k(logits + self.markov_w2(self.markov_w1.rows(drafted)), k)
                pairs = self.markov_w1.rows(previous) @ self.markov_w2.rows(entries).mT
                scores.append(logits.gather(1, entries)[:, None] + pairs)
                candidates.append(previous := entries if tokens is None else tokens[entries])
                taken = select_next(self.ops, requests, depth, previous, best, rejection=rejection)
                drafted = previous.gather(1, taken)[:, 0]
            return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1))

        return score

    def initial_value(self, name: str, shape: Shape, generator: torch.Generator, embedding_std: float) -> Tensor:
        return torch.randn(shape, generator=generator) if "markov_w1" in name else torch.zeros(shape)

    def corrected(
        self, logits: Tensor, hidden: Tensor, before: Tensor, vocabulary: Tensor, linear: Callable[..., Tensor]
    ) -> Tensor:
        return logits + linear(self.markov_w1.rows(before), self.markov_w2.rows(vocabulary))
