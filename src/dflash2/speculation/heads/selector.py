"""The selector, which scores how well a candidate follows the token before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.modules import Linear, Module, unloaded

Embed = Callable[[Tensor], Tensor]


class Selector(Module, ABC):
    def __init__(self, ops: Ops, hidden_size: int, rank: int) -> None:
        super().__init__(ops)
        self.hidden_projection = Linear(ops, hidden_size, rank)

    @abstractmethod
    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        """Each token's [..., rank] code as a predecessor, and as a successor."""

    def pair_scores(self, hidden: Tensor, anchors: Tensor, candidates: Tensor) -> Tensor:
        """[blocks, drafts, k before, k], for a whole lattice."""
        k = candidates.shape[-1]
        predecessors, successors = self.codes(torch.cat([anchors[:, None, None].expand(-1, 1, k), candidates], 1))
        return self(hidden, predecessors[:, :-1], successors[:, 1:])

    def forward(self, hidden: Tensor, predecessors: Tensor, successors: Tensor) -> Tensor:
        """[..., j, k] scores for [..., hidden], the codes of j tokens before and the codes of k candidates."""
        return (predecessors * self.hidden_projection(hidden).float()[..., None, :]) @ successors.float().mT


class StoredSelector(Selector):
    """The authors' form: a codebook for each side, with a row for every token."""

    def __init__(self, ops: Ops, hidden_size: int, rank: int, vocab_size: int) -> None:
        super().__init__(ops, hidden_size, rank)
        self.predecessor_codebook = unloaded(vocab_size, rank)
        self.successor_codebook = unloaded(vocab_size, rank)

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored.to(self.ops.device)  # in its stored type: it is large, and a draft reads only a few rows

    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        return F.embedding(tokens, self.predecessor_codebook), F.embedding(tokens, self.successor_codebook)

    def pair_scores(self, hidden: Tensor, anchors: Tensor, candidates: Tensor) -> Tensor:
        codes = self.predecessor_codebook, self.successor_codebook
        return self.ops.pair_scores(self.hidden_projection(hidden), anchors, candidates, codes)


class ProjectedSelector(Selector):
    """The compact form: a code is a projection of the token's embedding, minus the mean embedding."""

    def __init__(self, ops: Ops, hidden_size: int, rank: int, vocab_size: int, embed: Embed, width: int) -> None:
        """`width` is that of the embeddings."""
        super().__init__(ops, hidden_size, rank)
        self.predecessor_projection = Linear(ops, width, rank)
        self.successor_projection = Linear(ops, width, rank)
        self._embed = embed
        self._vocab_size = vocab_size

    @cached_property
    def _mean(self) -> Tensor:
        return self.ops.cast(mean_embedding(self._embed, self._vocab_size, self.ops.device))

    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        centred = self.ops.cast(self._embed(tokens)) - self._mean
        return self.ops.linear(centred, self.predecessor_projection, self.successor_projection)


def mean_embedding(embed: Embed, vocab_size: int, device: torch.device) -> Tensor:
    pieces = torch.arange(vocab_size, device=device).split(512)
    return torch.stack([embed(tokens).float().sum(0) for tokens in pieces]).sum(0) / vocab_size
