"""The paged KV cache as one tensor, and attention over it in plain torch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.kv_cache import AttentionShape, KVCache, Visibility
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, depths, tree_mask
from dflash2.backends.transfer import upload

_MAX_SCORES = 2**27  # heads x rows x keys, in one call of attention


class EagerKVCache(KVCache):
    def __init__(self, layers: Sequence[AttentionShape], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(layers, device, dtype, "torch")
        self._storage = self._new_storage(0)
        self._segments: Sequence[Segment] = ()
        self._tables: Sequence[Tensor] = ()
        self._slot_mapping = torch.empty(0)  # where each row of the batch is stored, counted in tokens
        self._masks: dict[tuple[int, Visibility], Tensor] = {}

    def reserve(self, blocks: int) -> None:
        old = self._storage
        if blocks > old.shape[2]:
            with self._allocating(blocks):
                self._storage = self._new_storage(blocks)
            self._storage[:, :, : old.shape[2]] = old

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        both = torch.stack([keys.flatten(0, -3), values.flatten(0, -3)]).to(self.dtype)
        if self.dtype == torch.float16:  # an infinity would end in NaN
            both.clamp_(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        self._tokens[layer].index_copy_(1, self._slot_mapping, both)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        visibility = self.layers[layer]
        results = []
        for index, rows in enumerate(queries.flatten(0, -3).split([segment.rows for segment in self._segments])):
            segment = self._segments[index]
            first = _first_visible(segment, visibility)
            blocks = self._storage[layer].index_select(1, self._tables[index][first // KV_BLOCK_SIZE :]).flatten(1, 2)
            cached = blocks[:, first % KV_BLOCK_SIZE :][:, : segment.start + segment.rows - first].to(rows.dtype)
            cached_keys, cached_values = cached.transpose(1, 2)
            results += _attend(rows, cached_keys, cached_values, self._mask(index, visibility), sinks)
        return torch.cat(results).reshape(queries.shape)

    @property
    def _tokens(self) -> Tensor:
        """[layers, 2, blocks * KV_BLOCK_SIZE, kv_heads, head_dim]: the storage, as a slot mapping addresses it."""
        return self._storage.flatten(2, 3)

    def _new_storage(self, blocks: int) -> Tensor:
        shape = len(self.layers), 2, blocks, KV_BLOCK_SIZE, self.shape.num_kv_heads, self.shape.head_dim
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def _grow_to(self, block: int) -> None:
        if block >= self._storage.shape[2]:
            self.reserve(max(block + 1, self._storage.shape[2] * 3 // 2))

    def _block(self, block: int) -> Tensor:
        self._grow_to(block)
        return self._storage[:, :, block]

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        self._grow_to(max(max(segment.used_blocks) for segment in segments))
        self._segments = segments
        self._tables = [upload(segment.used_blocks, self.device) for segment in segments]
        self._slot_mapping = torch.cat(
            [self._slots_of(each, each.start + torch.arange(each.rows)) for each in segments]
        )
        self._masks.clear()

    def _move_rows(self, segment: Segment, path: Tensor) -> None:
        kept = self._tokens[:, :, self._slots_of(segment, segment.start + path)]
        self._tokens.index_copy_(2, self._slots_of(segment, segment.start + torch.arange(len(path))), kept)

    def _slots_of(self, segment: Segment, positions: Tensor) -> Tensor:
        blocks = torch.tensor(segment.used_blocks)[positions // KV_BLOCK_SIZE]
        return upload(blocks * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE, self.device)

    def _mask(self, index: int, visibility: Visibility) -> Tensor | None:
        """[rows, visible keys] for a segment, built once in a pass. A lone row sees them all, and needs none."""
        segment = self._segments[index]
        if segment.rows > 1 and (index, visibility) not in self._masks:
            positions = upload(np.add(depths(segment), segment.start), self.device)
            context = torch.arange(_first_visible(segment, visibility), segment.start, device=self.device)
            tree = upload(tree_mask(segment.parents), self.device) if segment.parents else None
            self._masks[index, visibility] = attention_mask(visibility, positions, context, tree)
        return self._masks.get((index, visibility))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None) -> list[Tensor]:
    """Attention of [rows, heads, head_dim] queries to [kv_heads, tokens, head_dim], in pieces along the rows.

    The heads that share a KV head are folded into its rows. Given `enable_gqa` and a mask, torch would copy the KV
    cache for each head and take its slowest kernel. Metal holds all scores of a call, so their number is bounded.
    """
    rows, heads, _ = queries.shape
    group = heads // len(keys)
    step = max(1, _MAX_SCORES // (heads * keys.shape[1]))
    if sinks is not None:  # one more key of zeros, whose score comes from the mask
        keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
    pieces = []
    for first in range(0, rows, step):
        folded = queries[first : first + step].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        visible = None if mask is None else mask[first : first + step, None].expand(-1, group, -1).flatten(0, 1)
        if sinks is not None:
            added = folded.new_zeros(*folded.shape[:2], keys.shape[1])
            added[..., -1] = sinks.view(-1, group).repeat(1, folded.shape[1] // group)
            visible = (added if visible is None else added.masked_fill_(F.pad(~visible, (0, 1)), -torch.inf))[None]
        out = F.scaled_dot_product_attention(folded[None], keys[None], values[None], visible)
        pieces.append(out[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2))
    return pieces


def _first_visible(segment: Segment, visibility: Visibility) -> int:
    """The position at which the sliding window of the segment's first row begins."""
    return max(0, segment.start - visibility.window + 1) if visibility.window else 0


def attention_mask(
    visibility: Visibility, positions: Tensor, context_positions: Tensor, tree: Tensor | None = None
) -> Tensor:
    """[..., rows, context + rows]: true where a new row attends to a key, of the context and then of the new rows.

    Args:
        visibility: The layer's causality and sliding window.
        positions: [..., rows], of the new rows. Leading axes are separate blocks that share one context.
        context_positions: [context], of the cached keys. A block sees only those before its first row, so
            the context may be padded, or run on past the block.
        tree: [rows, rows], from `tree_mask`, if the new rows are a draft tree.
    """
    context = _in_reach(visibility, positions, context_positions) & (context_positions < positions[..., :1, None])
    new = _in_reach(visibility, positions, positions[..., None, :])
    return torch.cat([context, new if tree is None else new & tree], -1)


def _in_reach(visibility: Visibility, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[..., queries, keys]: what causality and the sliding window allow."""
    distance = query_positions[..., None] - key_positions
    mask = distance >= 0 if visibility.causal else torch.ones_like(distance, dtype=torch.bool)
    return mask & (distance.abs() < visibility.window) if visibility.window else mask
