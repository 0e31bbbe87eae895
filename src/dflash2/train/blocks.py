"""Many anchored blocks over each of several sequences, run through the drafter in one pass."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dflash2.backends.eager.attention import visible
from dflash2.config.drafter import DrafterConfig
from dflash2.config.model import Visibility
from dflash2.core import LinearMap
from dflash2.models.drafter import Drafter
from dflash2.train.rollouts import Sample

Anchored = tuple[Sample, list[int]]  # a sample, and the positions of its anchors


def draw_anchors(samples: Sequence[Sample], sequences: int, anchors: int, rng: random.Random) -> list[Anchored]:
    """Samples are drawn by their length, so that every token of a long reply is as likely as any other."""
    chosen = rng.choices(samples, [max(sample.anchors, anchors) for sample in samples], k=sequences)
    return [
        (sample, sorted(rng.sample(range(sample.reply_start, len(sample.tokens) - 1), min(anchors, sample.anchors))))
        for sample in chosen
    ]


@dataclass(frozen=True)
class Blocks:
    features: Tensor  # [context rows, taps * hidden], sequence after sequence
    context_positions: list[Tensor]
    context_tokens: list[Tensor]
    positions: list[Tensor]  # [blocks, block_size] for each sequence
    tokens: Tensor  # [blocks, 1 + drafts]: the anchor and what truly followed
    finals: Tensor  # [blocks, drafts, hidden]: the target's states that predicted those
    real: Tensor  # [blocks, drafts]: false past the end of the reply

    @classmethod
    def of(cls, anchored: Sequence[Anchored], config: DrafterConfig, device: torch.device) -> Self:
        windows = [layer.window for layer in config.backbone.layers]
        reach = None if None in windows else max(filter(None, windows))
        features, context_positions, context_tokens, positions, tokens, finals, real = [], [], [], [], [], [], []
        for sample, anchors in anchored:
            first = max(0, anchors[0] - reach) if reach else 0
            features.append(sample.features[first : anchors[-1]])
            context_positions.append(torch.arange(first, anchors[-1], device=device))
            context_tokens.append(sample.tokens[first : anchors[-1]].to(device))
            own = torch.tensor(anchors)[:, None] + torch.arange(1 + config.drafts)
            positions.append(own[:, : config.block_size].to(device))
            within = own.clamp(max=len(sample.tokens) - 1)
            tokens.append(sample.tokens[within])
            finals.append(sample.finals[within[:, 1:] - 1 - sample.reply_start])
            real.append((own == within)[:, 1:])
        joined = (torch.cat(parts).to(device) for parts in (tokens, finals, real))
        return cls(torch.cat(features).to(device), context_positions, context_tokens, positions, *joined)


class BlockStates(NamedTuple):
    hidden: Tensor  # [blocks, drafts, hidden]
    # For each layer and sequence, [key heads, group, blocks, block_size, context rows]
    attention: list[list[Tensor]]


def run_blocks(drafter: Drafter, embedding: LinearMap, blocks: Blocks, feature_scale: Tensor) -> BlockStates:
    """A block sees itself, and its sequence before its anchor."""
    attention = []
    context = drafter.context(blocks.features / feature_scale, torch.cat(blocks.context_positions))
    context_sizes, block_counts = list(map(len, blocks.context_positions)), list(map(len, blocks.positions))

    @cache
    def masks(visibility: Visibility) -> list[Tensor]:
        return [_mask(visibility, *pair) for pair in zip(blocks.context_positions, blocks.positions, strict=True)]

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        earlier = (each.split(context_sizes) for each in context[layer])
        own = (each.split(block_counts) for each in (queries, keys, values))
        sequences = zip(*own, *earlier, masks(drafter.config.backbone.layers[layer]), strict=True)
        results, weights = zip(*(_attend(*sequence) for sequence in sequences), strict=True)
        attention.append(list(weights))
        return torch.cat(results)

    inputs = torch.full_like(blocks.tokens[:, : drafter.config.block_size], drafter.config.mask_token)
    inputs[:, 0] = blocks.tokens[:, 0]
    tokens, places = inputs.unique(return_inverse=True)
    x = embedding.rows(tokens).float()[places] * drafter.config.embedding_scale
    return BlockStates(drafter(x, torch.cat(blocks.positions), attend)[:, drafter.config.first_row :], attention)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, old_keys: Tensor, old_values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence's blocks share its context, and each has its own keys, so no score crosses two blocks."""
    # Axes: a block, r row, k key head, g query head within it, d channel, c context row, j row of the same block.
    queries = queries.unflatten(2, (keys.shape[2], -1)) * queries.shape[-1] ** -0.5
    scores = torch.einsum("arkgd,ckd->kgarc", queries, old_keys), torch.einsum("arkgd,ajkd->kgarj", queries, keys)
    old, own = (torch.cat(scores, -1) + mask).softmax(-1).split([len(old_keys), keys.shape[1]], -1)
    result = torch.einsum("kgarc,ckd->arkgd", old, old_values) + torch.einsum("kgarj,ajkd->arkgd", own, values)
    return result.flatten(2, 3), old


def _mask(visibility: Visibility, context_positions: Tensor, positions: Tensor) -> Tensor:
    """[blocks, block_size, context rows + block_size] for one sequence: zero where a key is seen."""
    old = visible(visibility, positions, context_positions) & (context_positions < positions[:, :1, None])
    own = visible(visibility, positions, positions[:, None])
    return torch.where(torch.cat([old, own], -1), 0, -torch.inf).bfloat16()
