"""DSpark's Markov head, which corrects a position's logits by the token before it."""

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.modules import Linear, Module
from dflash2.speculation.drafter.config import MarkovConfig


class MarkovHead(Module):
    def __init__(self, ops: Ops, vocab_size: int, config: MarkovConfig) -> None:
        super().__init__(ops)
        self.markov_w1 = Linear(ops, config.rank, vocab_size)
        self.markov_w2 = Linear(ops, config.rank, config.outputs)

    def forward(self, before: Tensor) -> Tensor:
        """[..., outputs]: what each of the tokens `before` adds to every logit."""
        return self.markov_w2(self.markov_w1.rows(before))

    def pair_scores(self, before: Tensor, outputs: Tensor) -> Tensor:
        """[..., j, k]: what each of j tokens adds to each of k logits."""
        return self.markov_w1.rows(before) @ self.markov_w2.rows(outputs).mT
