"""The objective: match the target's own distribution at every draft position, with and without the selector."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash2.config.training import Recipe
from dflash2.core import LinearMap
from dflash2.models.drafter import Drafter
from dflash2.train.blocks import Blocks, run_blocks
from dflash2.train.copying import copying_score
from dflash2.train.matmul import linear

_RANDOM_TOKENS = 300  # negatives, which keep the logits of rare tokens from drifting upwards


def loss_vocabulary(blocks: Blocks, counts: Tensor, size: int | None, generator: torch.Generator) -> Tensor:
    """The sorted tokens of a sampled softmax: the `size` most frequent, random ones, and those of the batch.

    For a small model, the whole LM head would cost more than all the rest of a step.
    """
    if size is None or size >= len(counts):
        return torch.arange(len(counts), device=blocks.tokens.device)
    others = torch.cat([counts.topk(size).indices, torch.randint(len(counts), (_RANDOM_TOKENS,), generator=generator)])
    return torch.cat([others.to(blocks.tokens.device), blocks.tokens.flatten()]).unique()


class Objective(nn.Module):
    def __init__(
        self, drafter: Drafter, embedding_and_head: tuple[LinearMap, LinearMap], feature_scale: Tensor, recipe: Recipe
    ) -> None:
        super().__init__()
        self.drafter = drafter
        self._feature_scale = feature_scale
        self._recipe = recipe
        # In a tuple, so that the target's weights are not registered as parameters.
        self._embedding_and_head = embedding_and_head

    def forward(self, blocks: Blocks, vocabulary: Tensor) -> Tensor:
        """[3]: the backbone's cross-entropy, the selector's, and the copying loss."""
        drafter = self.drafter
        embedding, head = self._embedding_and_head
        hidden, attention = run_blocks(drafter, embedding, blocks, self._feature_scale)
        head_rows = head.rows(vocabulary).to(hidden)
        bias = None if head.bias is None else head.bias[vocabulary].to(hidden)
        logits = drafter.shaped(
            linear(drafter.head_projection(hidden) if drafter.head_projection else hidden, head_rows, bias)
        )
        if markov := drafter.markov_head:  # like the selector, it is teacher-forced with the previous token
            logits = logits + linear(markov.markov_w1.rows(blocks.tokens[:, :-1]), markov.markov_w2.rows(vocabulary))
        log_probs = logits.log_softmax(-1)
        with torch.no_grad():
            teacher = drafter.shaped(linear(blocks.finals.to(hidden), head_rows, bias))
            labels = teacher.div_(self._recipe.label_temperature).softmax(-1)
            true_indices = torch.searchsorted(vocabulary, blocks.tokens)
            weights = _position_weights(log_probs.gather(-1, true_indices[:, 1:, None])[..., 0].exp(), blocks.valid)
            labels *= weights[..., None]

        selector_score = log_probs.new_zeros(())
        # The selector is teacher-forced with the previous token. Label mass outside its candidates is dropped.
        if selector := drafter.candidate_selector:
            unary, candidates = log_probs.topk(drafter.config.candidates)
            predecessors, successors = (codes.float() for codes in selector.codes(vocabulary))
            codes = F.embedding(true_indices[:, :-1, None], predecessors), F.embedding(candidates, successors)
            log_selected = (unary + selector(hidden, *codes)[:, :, 0]).log_softmax(-1)
            selector_score = self._recipe.selector_weight * (labels.gather(-1, candidates) * log_selected).sum()
        copying = self._recipe.copy_weight * copying_score(blocks, attention, weights)
        return -torch.stack([(labels * log_probs).sum(), selector_score, copying])


def _position_weights(confidence: Tensor, valid: Tensor) -> Tensor:
    """D-PACE (arXiv 2605.18810): each position's share in the expected acceptance length, as [blocks, drafts]."""
    survival = ((1 + confidence) / 2).cumprod(1) * valid
    weights = survival.flip(1).cumsum(1).flip(1)
    return weights / weights.sum()
