"""The objective: match the target's own distribution at every draft position, with and without the selector."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash2.config.training import Recipe
from dflash2.core import LinearMap
from dflash2.models.drafter import Drafter
from dflash2.train.blocks import Blocks, run_blocks
from dflash2.train.copying import copying_score
from dflash2.train.matmul import product

_RANDOM_TOKENS = 300  # they keep the tokens outside the loss from drifting upwards


def loss_vocabulary(blocks: Blocks, counts: Tensor, size: int | None, generator: torch.Generator) -> Tensor:
    """The tokens to score, sorted. A small model's whole head would cost more than all the rest of a step."""
    if size is None or size >= len(counts):
        return torch.arange(len(counts), device=blocks.tokens.device)
    others = torch.cat([counts.topk(size).indices, torch.randint(len(counts), (_RANDOM_TOKENS,), generator=generator)])
    return torch.cat([others.to(blocks.tokens.device), blocks.tokens.flatten()]).unique()


class Objective(nn.Module):
    def __init__(
        self, drafter: Drafter, tables: tuple[LinearMap, LinearMap], feature_scale: Tensor, recipe: Recipe
    ) -> None:
        super().__init__()
        self.drafter, self._feature_scale, self._recipe = drafter, feature_scale, recipe
        self._tables = tables  # in a tuple, so that the target's weights are not taken for parameters

    def forward(self, blocks: Blocks, vocabulary: Tensor) -> Tensor:
        """The backbone's loss, the selector's, and the one that teaches copying."""
        drafter, (embedding, head) = self.drafter, self._tables
        hidden, attention = run_blocks(drafter, embedding, blocks, self._feature_scale)
        rows, bias = head.rows(vocabulary).to(hidden), None if head.bias is None else head.bias[vocabulary].to(hidden)
        logits = drafter.shaped(product(hidden, rows, bias))
        if markov := drafter.markov_head:  # like the selector, it is given the true token before
            logits = logits + product(markov.markov_w1.rows(blocks.tokens[:, :-1]), markov.markov_w2.rows(vocabulary))
        log_q = logits.log_softmax(-1)
        with torch.no_grad():
            teacher = drafter.shaped(product(blocks.finals.to(hidden), rows, bias))
            labels = teacher.div_(self._recipe.label_temperature).softmax(-1)
            truth = torch.searchsorted(vocabulary, blocks.tokens)
            weights = _position_weights(log_q.gather(-1, truth[:, 1:, None])[..., 0].exp(), blocks.real)
            labels *= weights[..., None]

        selecting = log_q.new_zeros(())
        # The selector is given the true token before. Where the label is not among the candidates, it has no weight.
        if selector := drafter.candidate_selector:
            unary, candidates = log_q.topk(drafter.config.candidates)
            predecessors, successors = (codes.float() for codes in selector.codes(vocabulary))
            codes = F.embedding(truth[:, :-1, None], predecessors), F.embedding(candidates, successors)
            log_selected = (unary + selector(hidden, *codes)[:, :, 0]).log_softmax(-1)
            selecting = self._recipe.selector_weight * (labels.gather(-1, candidates) * log_selected).sum()
        copying = self._recipe.copy_weight * copying_score(blocks, attention, weights)
        return -torch.stack([(labels * log_q).sum(), selecting, copying])


def _position_weights(confidence: Tensor, real: Tensor) -> Tensor:
    """D-PACE (arXiv 2605.18810): each position's share in the expected acceptance length, as [blocks, drafts]."""
    survival = ((1 + confidence) / 2).cumprod(1) * real
    weights = survival.flip(1).cumsum(1).flip(1)
    return weights / weights.sum()
