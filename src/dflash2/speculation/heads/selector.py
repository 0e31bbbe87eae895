"""DFlash 2's selector, which scores how well a candidate follows the token before it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.family import Shape
from dflash2.models.modules import Linear, unloaded
from dflash2.speculation.heads.base import Embed, Head, HeadConfig
from dflash2.util.fields import Fields


class Selector(Head):
    title = "DFlash 2"
    tensor_prefix = "candidate_selector"
    convolution = True
    token_tables = ("_codebook",)

    def __init__(self, ops: Ops, config: HeadConfig) -> None:
        super().__init__(ops, config)
        self.hidden_projection = Linear(ops, config.hidden_size, config.rank)

    @classmethod
    def build(cls, ops: Ops, config: HeadConfig, embed: Embed | None) -> Head:
        return ProjectedSelector(ops, config, embed) if embed else StoredSelector(ops, config)

    @staticmethod
    def parse(fields: Fields, config: HeadConfig) -> HeadConfig:
        if (k := fields.positive("selector_top_k", int)) > config.vocab_size:
            fields.fail("selector_top_k", f"is {k}, more than the vocabulary's {config.vocab_size} tokens")
        return replace(config, candidates=k, rank=fields.positive("selector_rank", int))

    @staticmethod
    def add_settings(config: dict[str, Any], rank: int) -> None:
        config["dflash_config"] |= {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(config["hidden_size"], 16),
            "selector_rank": rank,
            "selector_top_k": min(config["vocab_size"], 16),
        }

    def forward(self, hidden: Tensor, predecessors: Tensor, successors: Tensor) -> Tensor:
        """[..., j, k] scores for [..., hidden], the codes of j tokens before and the codes of k candidates."""
        return (predecessors * self.hidden_projection(hidden).float()[..., None, :]) @ successors.float().mT

    def pair_scores(
        self, hidden: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor] | None = None
    ) -> Tensor:
        if codes := codes or self._codebooks():
            return self.ops.pair_scores(self.hidden_projection(hidden), anchors, candidates, codes)
        k = candidates.shape[-1]
        predecessors, successors = self.codes(torch.cat([anchors[:, None, None].expand(-1, 1, k), candidates], 1))
        return self(hidden, predecessors[:, :-1], successors[:, 1:])

    def initial_value(self, name: str, shape: Shape, generator: torch.Generator, embedding_std: float) -> Tensor | None:
        if "predecessor_projection" in name:
            return torch.randn(shape, generator=generator) * (1 / embedding_std) / math.sqrt(shape[1])
        return torch.zeros(shape) if "successor_projection" in name else None

    def taught_scores(self, hidden: Tensor, before: Tensor, candidates: Tensor, vocabulary: Tensor) -> Tensor:
        before = before[..., None]
        if len(vocabulary) < candidates.numel():
            predecessors, successors = (codes.float() for codes in self.codes(vocabulary))
            codes = F.embedding(before, predecessors), F.embedding(candidates, successors)
        else:
            codes = self.codes(vocabulary[before])[0].float(), self.codes(vocabulary[candidates])[1].float()
        return self(hidden, *codes)[:, :, 0]

    def _codebooks(self) -> Sequence[Tensor]:
        """The `codes` of all tokens, if they are stored."""
        return []


class StoredSelector(Selector):
    """The authors' form: a codebook for each side, with a row for every token."""

    def __init__(self, ops: Ops, config: HeadConfig) -> None:
        super().__init__(ops, config)
        self.predecessor_codebook = unloaded(config.vocab_size, config.rank)
        self.successor_codebook = unloaded(config.vocab_size, config.rank)

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored.to(self.ops.device)  # in its stored type: it is large, and a draft reads only a few rows

    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        return [F.embedding(tokens, codebook) for codebook in self._codebooks()]

    def _codebooks(self) -> Sequence[Tensor]:
        return self.predecessor_codebook, self.successor_codebook


class ProjectedSelector(Selector):
    """The compact form: a code is a projection of the token's embedding, minus the mean embedding."""

    def __init__(self, ops: Ops, config: HeadConfig, embed: Embed) -> None:
        super().__init__(ops, config)
        self.predecessor_projection = Linear(ops, config.target_width, config.rank)
        self.successor_projection = Linear(ops, config.target_width, config.rank)
        self._embed = embed

    @cached_property
    def _mean(self) -> Tensor:
        return self.ops.cast(mean_embedding(self._embed, self.config.vocab_size, self.ops.device))

    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        centred = self.ops.cast(self._embed(tokens)) - self._mean
        return self.ops.linear(centred, self.predecessor_projection, self.successor_projection)


def mean_embedding(embed: Embed, vocab_size: int, device: torch.device) -> Tensor:
    pieces = torch.arange(vocab_size, device=device).split(512)
    return torch.stack([embed(tokens).float().sum(0) for tokens in pieces]).sum(0) / vocab_size
