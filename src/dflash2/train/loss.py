"""The objective: match the target's own distribution at every draft position, with and without the selector."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import LinearMap
from dflash2.config.training import Recipe
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.train.blocks import Anchored, DraftBlocks, run_blocks
from dflash2.train.matmul import linear

_ZIPF_SCALE = 150  # a rare token is sampled with this probability, divided by its rank in frequency
_LABELS = 16  # the target's likeliest tokens at each position. At the labels' temperature they hold nearly all its mass
_CHUNK_LOGITS = 3 << 24  # the loss is computed over this many at a time
_LOSS_BYTES = 6 * 4 * _CHUNK_LOGITS
_SATURATING_ROWS = 2048  # a micro-batch with more rows takes more memory, and is no faster
_HEAD_ROWS_AT_ONCE = 4096


class LossVocabulary(NamedTuple):
    """The tokens of a sampled softmax. For a small model, the whole LM head would cost more than the rest of a step."""

    tokens: Tensor  # sorted
    log_weights: Tensor | None = None  # each token counts as so many in the softmax's denominator

    @classmethod
    def draw(cls, present: Tensor, counts: Tensor, size: int | None, generator: torch.Generator) -> Self | None:
        """The tokens that are `present` in the batch, the `size` most frequent, and a sample of the rest.

        Without the weights, a rare token would be scored mostly when it is right, and its logit would drift upwards.
        None stands for all tokens.
        """
        if size is None or size >= len(counts):
            return None
        ranked = counts.argsort(descending=True, stable=True)  # ties go by id, which is roughly by frequency
        chances = torch.ones(len(counts))
        chances[ranked[size:]] = (_ZIPF_SCALE / torch.arange(size, len(counts))).clamp(max=1)
        chances[present.cpu()] = 1
        tokens = (torch.rand(len(counts), generator=generator) < chances).nonzero()[:, 0]
        return cls(tokens.to(present.device), -chances[tokens].log().to(present.device))

    def log_probs(self, logits: Tensor, entries: Tensor) -> Tensor:
        """From all these tokens' logits, estimates of some `entries`' log probabilities in the whole vocabulary."""
        if self.log_weights is None:
            return logits.log_softmax(-1).gather(-1, entries)
        return (logits + self.log_weights).log_softmax(-1).gather(-1, entries) - self.log_weights[entries]


class _Labels(NamedTuple):
    entries: Tensor  # [blocks, drafts, labels], of the `LossVocabulary`
    probabilities: Tensor


def micro_batch_size(config: DrafterConfig, recipe: Recipe, context: int, free_bytes: float) -> int:
    """How many sequences of `context` tokens run in one forward and backward pass."""
    fitting = (0.8 * free_bytes - _LOSS_BYTES) // (step_bytes(config, recipe, context) - _LOSS_BYTES)
    saturating = _SATURATING_ROWS // (recipe.sequence_anchors * config.block_size)
    return int(max(1, min(fitting, saturating, recipe.step_sequences)))


def step_bytes(config: DrafterConfig, recipe: Recipe, context: int) -> int:
    """The activations of a micro-batch of one sequence."""
    backbone = config.backbone
    rows = recipe.sequence_anchors * config.block_size
    attention = config.attention.num_heads * config.attention.head_dim
    row_bytes = len(backbone.layers) * (56 * backbone.hidden_size + 8 * config.mlp_size + 16 * attention)
    token_bytes = 8 * len(config.taps) * config.target_width
    return _LOSS_BYTES + rows * row_bytes + context * token_bytes


class Objective:
    """`dtype` is that of the matmuls."""

    def __init__(
        self,
        drafter: Drafter,
        embedding_and_head: tuple[LinearMap, LinearMap],
        feature_scale: Tensor,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self._drafter = drafter
        self._embedding, self._head = embedding_and_head
        self._feature_scale = feature_scale
        self._recipe = recipe
        self._dtype = dtype

    def micro_batches(
        self, anchored: Sequence[Anchored], size: int, token_counts: Tensor, generator: torch.Generator
    ) -> Iterator[tuple[DraftBlocks, LossVocabulary | None]]:
        """The inputs of `backward`, with `size` sequences in each."""
        for start in range(0, len(anchored), size):
            blocks = DraftBlocks.of(anchored[start : start + size], self._drafter.config, self._drafter.ops.device)
            yield blocks, LossVocabulary.draw(blocks.tokens, token_counts, self._recipe.loss_tokens, generator)

    def backward(self, micro_batches: Iterable[tuple[DraftBlocks, LossVocabulary | None]]) -> Tensor:
        """Set the drafter's gradients. Returns [3]: the layers' loss, the head's own, and the copying loss."""
        totals = torch.stack([self._accumulate(*each) for each in micro_batches]).sum(0)
        for parameter in self._drafter.parameters():
            if parameter.requires_grad:
                assert parameter.grad is not None
                parameter.grad /= totals[-1]
        return totals[:-1] / totals[-1]

    def _accumulate(self, blocks: DraftBlocks, vocabulary: LossVocabulary | None) -> Tensor:
        """[4]: the three losses as weighted sums over the draft positions, and the sum of the weights.

        Each chunk of logits is differentiated as far as the hidden states and freed, before the next is computed.
        """
        hidden, attention = run_blocks(self._drafter, self._embedding, blocks, self._feature_scale)
        if vocabulary is None:
            vocabulary = LossVocabulary(torch.arange(self._head.out_features, device=hidden.device))
            head_rows = self._whole_head
        else:
            head_rows = self._head.rows(vocabulary.tokens).to(self._dtype)
        labels = self._labels(blocks, vocabulary, head_rows)
        leaf = hidden.detach().requires_grad_()
        size = max(1, _CHUNK_LOGITS // (len(head_rows) * hidden.shape[1]))
        losses = []
        weights = []
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            loss, weight = self._cross_entropies(leaf[chunk], blocks, labels, chunk, vocabulary, head_rows)
            loss.sum().backward()
            losses.append(loss.detach())
            weights.append(weight)
        copying = -self._recipe.copy_weight * copying_score(blocks, attention, torch.cat(weights))
        assert leaf.grad is not None
        (copying + (hidden * leaf.grad).sum()).backward()
        return torch.stack([*torch.stack(losses).sum(0), copying.detach(), torch.cat(weights).sum()])

    @torch.no_grad()
    def _labels(self, blocks: DraftBlocks, sampled: LossVocabulary, head_rows: Tensor) -> _Labels:
        """Blocks overlap, so the target's logits are computed once for each position."""
        parts = [
            self._logits(finals, head_rows, sampled).topk(min(_LABELS, len(head_rows)))
            for finals in blocks.finals.split(max(1, _CHUNK_LOGITS // len(head_rows)))
        ]
        logits, entries = (torch.cat(each)[blocks.final_rows] for each in zip(*parts, strict=True))
        return _Labels(entries, (logits / self._recipe.label_temperature).softmax(-1))

    def _logits(self, states: Tensor, head_rows: Tensor, sampled: LossVocabulary) -> Tensor:
        bias = None if self._head.bias is None else self._head.bias[sampled.tokens].to(head_rows)
        return self._drafter.head.shaped(linear(states.to(head_rows), head_rows, bias))

    def _cross_entropies(
        self,
        hidden: Tensor,
        blocks: DraftBlocks,
        labels: _Labels,
        chunk: slice,
        sampled: LossVocabulary,
        head_rows: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """[2] for the layers and for the head's own loss, and the [blocks, drafts] weights of the positions."""
        head = self._drafter.head
        tokens = blocks.tokens[chunk]
        entries, probabilities = (each[chunk] for each in labels)
        states = hidden
        if projection := self._drafter.head_projection:
            if len(head_rows) < self._head.out_features:  # few rows: narrowing them makes the logits cheaper too
                head_rows = linear(head_rows, projection.weight.T)
            else:
                states = projection(hidden)
        logits = self._logits(states, head_rows, sampled)
        logits = head.corrected(logits, hidden, tokens[:, :-1], sampled.tokens, linear)
        true_entries = torch.searchsorted(sampled.tokens, tokens)
        candidates = logits.detach().topk(head.config.candidates, sorted=False).indices
        wanted = true_entries[:, 1:, None], entries, candidates
        true, of_labels, of_candidates = sampled.log_probs(logits, torch.cat(wanted, -1)).split(
            [each.shape[-1] for each in wanted], -1
        )
        weights = _position_weights(true.detach()[..., 0].exp(), blocks.valid[chunk])
        probabilities = probabilities * weights[..., None]
        own = weights.new_zeros(())
        if (added := head.taught_scores(hidden, true_entries[:, :-1], candidates, sampled.tokens)) is not None:
            # A softmax over each position's candidates. The labels' mass on other tokens is dropped.
            shares = ((candidates[..., None] == entries[..., None, :]) * probabilities[..., None, :]).sum(-1)
            own = self._recipe.selector_weight * (shares * (of_candidates + added).log_softmax(-1)).sum()
        return -torch.stack([(probabilities * of_labels).sum(), own]), weights

    @cached_property
    def _whole_head(self) -> Tensor:
        """The whole LM head. On a GPU it is the target's own tensor. A repacked or quantised one is unpacked, once."""
        head = self._head
        if isinstance(head.weight, Tensor) and not head.weight.is_cpu:
            return head.weight.to(self._dtype)
        rows = self._feature_scale.new_empty(head.out_features, head.in_features, dtype=self._dtype)
        for tokens in torch.arange(len(rows), device=rows.device).split(_HEAD_ROWS_AT_ONCE):
            rows[tokens] = head.rows(tokens).to(rows)
        return rows


def _position_weights(confidence: Tensor, valid: Tensor) -> Tensor:
    """D-PACE (arXiv 2605.18810): each position's share in the expected acceptance length, as [blocks, drafts]."""
    survival = ((1 + confidence) / 2).cumprod(1) * valid
    return survival.flip(1).cumsum(1).flip(1)


def copy_sources(tokens: Tensor, context: Tensor) -> Tensor:
    """[blocks, drafts, context]: true where the block's tokens, from its anchor to that draft, end in the context."""
    same = tokens[:, :, None] == context
    for row in range(1, same.shape[1]):
        same[:, row] &= F.pad(same[:, row - 1, :-1], (1, 0))
    return same[:, 1:]


def copying_score(blocks: DraftBlocks, attention: list[list[Tensor]], weights: Tensor) -> Tensor:
    """The log of the attention that each layer's first KV head puts on the sources. `weights` is [blocks, drafts].

    This auxiliary loss teaches attention to find the place that draft tokens can be copied from. Cross-entropy alone is
    slow to form such induction heads: attending to the right place lowers no loss until the values carry the token on,
    and the values get no gradient until attention finds the place.
    """
    sequences = blocks.tokens.split(list(map(len, blocks.positions)))
    sources = [copy_sources(*pair) for pair in zip(sequences, blocks.context_tokens, strict=True)]
    total = weights.new_zeros(())
    for layer, by_sequence in enumerate(attention):
        if layer:
            rows = slice(-weights.shape[1], None)
            drafts = slice(None)
        else:  # all rows but the anchor's are still bare mask tokens, so the anchor looks for the first draft token
            rows = drafts = slice(1)
        first_head = [each[:, rows] for each in by_sequence]
        mass = torch.cat([(head * source[:, drafts]).sum(-1) for head, source in zip(first_head, sources, strict=True)])
        # A draft token with no visible source has no attention mass on one, and adds nothing to the loss.
        total = total + ((mass + 1e-4).log() * (mass > 0) * weights[:, drafts]).sum()
    return total / len(attention)
