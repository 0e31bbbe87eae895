"""A training batch: many draft blocks from each of several sequences, run through the drafter in one pass."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dflash2.backends.base import LinearMap
from dflash2.backends.eager.attention import attention_mask
from dflash2.backends.kv_cache import Visibility
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.train.recorder import Sample

Anchored = tuple[Sample, list[int]]  # a sample, and the positions of its anchors
_EXPLICIT_SCORES = 1 << 23  # of one sequence in one layer. Up to so many, a CPU is faster without the fused kernel
_FUSED_ROWS = 512  # in one call of the attention kernel, which scores every pair of them


def draw_anchors(samples: Sequence[Sample], sequences: int, anchors: int, rng: random.Random) -> list[Anchored]:
    """Samples are weighted by length, so that every reply token is as likely to be an anchor."""
    chosen = rng.choices(samples, [max(sample.anchors, anchors) for sample in samples], k=sequences)
    return [
        (sample, sorted(rng.sample(range(sample.reply_start, len(sample.tokens) - 1), min(anchors, sample.anchors))))
        for sample in chosen
    ]


@dataclass(frozen=True)
class DraftBlocks:
    features: Tensor  # [context, taps * hidden]: the target's hidden states, with all sequences concatenated
    context_positions: list[Tensor]  # [context] for each sequence
    context_tokens: list[Tensor]  # [context] for each sequence
    positions: list[Tensor]  # [blocks, block_size] for each sequence
    tokens: Tensor  # [blocks, 1 + drafts]: the anchor and the tokens that followed it
    finals: Tensor  # [positions, hidden]: the target's final states that predicted those tokens, each once
    final_rows: Tensor  # [blocks, drafts]: each draft's row of `finals`
    valid: Tensor  # [blocks, drafts]: false past the end of the reply

    @classmethod
    def of(cls, anchored: Sequence[Anchored], config: DrafterConfig, device: torch.device) -> Self:
        features = []
        context_positions = []
        context_tokens = []
        positions = []
        tokens = []
        finals: list[Tensor] = []
        final_rows = []
        valid = []
        for sample, anchors in anchored:
            first = max(0, anchors[0] - config.window) if config.window else 0
            features.append(sample.features[first : anchors[-1]])
            context_positions.append(torch.arange(first, anchors[-1], device=device))
            context_tokens.append(sample.tokens[first : anchors[-1]].to(device))
            block_positions = torch.tensor(anchors)[:, None] + torch.arange(1 + config.drafts)
            positions.append(block_positions[:, : config.block_size].to(device))
            within = block_positions.clamp(max=len(sample.tokens) - 1)
            tokens.append(sample.tokens[within])
            distinct, rows = (within[:, 1:] - 1 - sample.reply_start).unique(return_inverse=True)
            final_rows.append(rows + sum(map(len, finals)))
            finals.append(sample.finals[distinct])
            valid.append((block_positions == within)[:, 1:])
        joined = (torch.cat(parts).to(device) for parts in (tokens, finals, final_rows, valid))
        return cls(torch.cat(features).to(device), context_positions, context_tokens, positions, *joined)


class DraftBlockStates(NamedTuple):
    hidden: Tensor  # [blocks, drafts, hidden]
    # For each layer and sequence, the first KV head's weights on the context: [blocks, block_size, context]
    attention: list[list[Tensor]]


def run_blocks(drafter: Drafter, embedding: LinearMap, blocks: DraftBlocks, feature_scale: Tensor) -> DraftBlockStates:
    """As in decoding, a block attends to itself and to the target's states before its anchor."""
    attention = []
    context = drafter.context(
        blocks.features / feature_scale.to(blocks.features.dtype), torch.cat(blocks.context_positions)
    )
    context_sizes = list(map(len, blocks.context_positions))
    block_counts = list(map(len, blocks.positions))

    @cache
    def masks(visibility: Visibility) -> list[Tensor]:
        return [_mask(visibility, *pair) for pair in zip(blocks.context_positions, blocks.positions, strict=True)]

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        context_kv = (each.to(values.dtype).split(context_sizes) for each in context[layer])
        block_qkv = (each.to(values.dtype).split(block_counts) for each in (queries, keys, values))
        sequences = zip(*block_qkv, *context_kv, masks(drafter.config.backbone.attention_layers[layer]), strict=True)
        results, weights = zip(*(_attend(*sequence) for sequence in sequences), strict=True)
        attention.append(list(weights))
        return torch.cat(results)

    inputs = torch.full_like(blocks.tokens[:, : drafter.config.block_size], drafter.config.mask_token)
    inputs[:, 0] = blocks.tokens[:, 0]
    x = embedding.rows(inputs).float() * drafter.config.embedding_scale
    return DraftBlockStates(
        drafter(x, torch.cat(blocks.positions), attend)[:, drafter.config.head.first_row :], attention
    )


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, context_keys: Tensor, context_values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention for one sequence. The copying loss needs the weights of the first KV head; the others may run fused."""
    few_scores = queries.is_cpu and queries.shape[:3].numel() * mask.shape[-1] <= _EXPLICIT_SCORES
    if few_scores or keys.shape[2] == 1:
        return _explicit(queries, mask, keys, values, context_keys, context_values)
    group = queries.shape[2] // keys.shape[2]
    first_kv = (each[..., :1, :] for each in (keys, values, context_keys, context_values))
    first, weights = _explicit(queries[:, :, :group], mask, *first_kv)
    context = [context_keys[:, 1:], context_values[:, 1:]]
    others = queries[:, :, group:], mask, keys[:, :, 1:], values[:, :, 1:]
    # Recomputing is cheap on a GPU, and frees the masks, and the scores too where the device has no fused kernel.
    run: Callable[..., Tensor] = _fused if queries.is_cpu else partial(checkpoint, _fused, use_reentrant=False)
    parts = zip(*(each.split(_FUSED_ROWS // queries.shape[1]) for each in others), strict=True)
    return torch.cat([first, torch.cat([run(*part, *context) for part in parts])], 2), weights


def _explicit(
    queries: Tensor, mask: Tensor, keys: Tensor, values: Tensor, context_keys: Tensor, context_values: Tensor
) -> tuple[Tensor, Tensor]:
    """The output, and the first KV head's mean weights on the context."""
    # Axes: k KV head, a block, r query row, g query head in its group, d head_dim, c context, j key row in the block.
    queries = queries.unflatten(2, (keys.shape[2], -1)).permute(2, 0, 1, 3, 4).contiguous() * queries.shape[-1] ** -0.5
    context_scores = torch.einsum("kargd,ckd->kargc", queries, context_keys)
    block_scores = torch.einsum("kargd,ajkd->kargj", queries, keys)
    weights = (torch.cat([context_scores, block_scores], -1) + mask[:, :, None]).softmax(-1)
    on_context, on_block = weights.split([len(context_keys), keys.shape[1]], -1)
    from_context = torch.einsum("kargc,ckd->kargd", on_context, context_values)
    from_block = torch.einsum("kargj,ajkd->kargd", on_block, values)
    output = (from_context + from_block).permute(1, 2, 0, 3, 4).flatten(2, 3)
    return output, on_context[0].mean(2).float()


def _fused(
    queries: Tensor, mask: Tensor, keys: Tensor, values: Tensor, context_keys: Tensor, context_values: Tensor
) -> Tensor:
    """All blocks follow the context as one sequence, and the mask keeps each from seeing the others."""
    count, size, heads, _ = queries.shape
    on_context, on_block = mask.split([len(context_keys), size], -1)
    own = torch.eye(count, dtype=torch.bool, device=mask.device)[:, None, :, None]
    mask = torch.cat([on_context, torch.where(own, on_block[:, :, None], -torch.inf).flatten(2)], -1).flatten(0, 1)
    # With `enable_gqa`, a mask would select the unfused kernel.
    keys, values = (
        torch.cat([context, block.flatten(0, 1)]).repeat_interleave(heads // block.shape[2], 1)
        for context, block in ((context_keys, keys), (context_values, values))
    )
    q, k, v = (each.transpose(0, 1)[None] for each in (queries.flatten(0, 1), keys, values))
    output = F.scaled_dot_product_attention(q, k, v, attn_mask=mask.to(queries.dtype))
    return output[0].transpose(0, 1).unflatten(0, (count, size))


def _mask(visibility: Visibility, context_positions: Tensor, positions: Tensor) -> Tensor:
    """The additive attention mask of one sequence, [blocks, block_size, context + block_size]."""
    return torch.where(attention_mask(visibility, positions, context_positions), 0, -torch.inf).bfloat16()
