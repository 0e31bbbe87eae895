"""The KV cache, with one contiguous slot for each sequence, and attention over it in plain torch.

A forward pass is tentative: its keys and values are written after a slot's committed ones, and `commit` keeps
those of the accepted tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.config.model import ModelConfig, Visibility
from dflash2.core import Segment
from dflash2.errors import DFlash2Error


@dataclass
class Slot:
    """One sequence's KV cache."""

    storage: Tensor  # [layers, 2, kv_heads, capacity, head_dim] here; a backend may have its own layout
    capacity: int
    length: int = 0  # committed tokens


class KVCache:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.slots: dict[int, Slot] = {}
        self._segments: Sequence[Segment] = ()
        self._masks: dict[tuple[int, Visibility], Tensor] = {}

    def open(self, slot: int, capacity: int) -> None:
        """Allocate an empty slot for `capacity` tokens, draft tokens included."""
        try:
            self.slots[slot] = self._allocate(capacity)
        except (RuntimeError, OSError, MemoryError):
            raise DFlash2Error(
                f"There is not enough memory for a KV cache of {capacity:,} tokens. "
                "Shorten the prompt or lower max_tokens."
            ) from None

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        """Truncate a slot to `length` tokens, and reallocate it if it is smaller than `capacity`."""
        old = self.slots[slot]
        if not 0 <= length <= old.length:
            raise ValueError(f"A slot of {old.length} tokens cannot be rewound to {length}.")
        if capacity > old.capacity:
            self.open(slot, capacity)
            self._copy(old, self.slots[slot], length)
        self.slots[slot].length = length
        return length

    def close(self, slot: int) -> None:
        self.slots.pop(slot, None)

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        """Set the batch of the next forward pass, and return each row's position."""
        positions: list[int] = []
        for segment in segments:
            slot = self.slots[segment.slot]
            if slot.length + segment.rows > slot.capacity:
                raise ValueError(f"{segment.rows} rows after {slot.length} overflow a slot of {slot.capacity} tokens.")
            positions += [slot.length + depth for depth in _depths(segment)]
        self._set_batch(segments)
        return torch.tensor(positions, device=self.device)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Keep `rows`, the accepted path of the last pass, and drop its other rows."""
        cached = self.slots[slot]
        check_path(rows, cached.capacity - cached.length)
        if rows[-1] != len(rows) - 1:
            self._compact(cached, torch.tensor(rows))
        cached.length += len(rows)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the batch's keys and values, each [..., kv_heads, head_dim], to the cache."""
        both = torch.stack([keys.flatten(0, -3), values.flatten(0, -3)]).transpose(1, 2)
        for segment, new in zip(self._segments, self._split(both, 2), strict=True):
            slot = self.slots[segment.slot]
            slot.storage[layer, :, :, slot.length : slot.length + segment.rows] = new

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the batch's keys and values, and return attention for its [..., heads, head_dim] queries."""
        self.store(layer, keys, values)
        results = []
        for segment, segment_queries in zip(self._segments, self._split(queries.flatten(0, -3), 0), strict=True):
            slot = self.slots[segment.slot]
            cached_keys, cached_values = slot.storage[layer, :, None, :, : slot.length + segment.rows]
            mask = self._mask(segment, self.config.layers[layer])
            result = F.scaled_dot_product_attention(
                segment_queries.transpose(0, 1)[None], cached_keys, cached_values, mask, enable_gqa=True
            )
            results.append(result[0].transpose(0, 1))
        return torch.cat(results).reshape(queries.shape)

    def _allocate(self, capacity: int) -> Slot:
        shape = len(self.config.layers), 2, self.config.num_kv_heads, capacity, self.config.head_dim
        return Slot(torch.empty(shape, device=self.device, dtype=self.dtype), capacity)

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._masks.clear()

    def _compact(self, slot: Slot, path: Tensor) -> None:
        """Move the accepted rows together, to just after the committed ones."""
        slot.storage[:, :, :, slot.length : slot.length + len(path)] = slot.storage[:, :, :, slot.length + path]

    def _copy(self, source: Slot, destination: Slot, length: int) -> None:
        destination.storage[:, :, :, :length] = source.storage[:, :, :, :length]

    def _split(self, rows: Tensor, axis: int) -> Sequence[Tensor]:
        return rows.split([segment.rows for segment in self._segments], axis)

    def _mask(self, segment: Segment, visibility: Visibility) -> Tensor:
        """[rows, committed + rows]: built once in a pass for all layers with the same visibility."""
        if (segment.slot, visibility) not in self._masks:
            length = self.slots[segment.slot].length
            positions = length + torch.tensor(_depths(segment))
            tree = tree_mask(segment.parents) if segment.parents else None
            mask = attention_mask(visibility, positions, torch.arange(length), tree)
            self._masks[segment.slot, visibility] = mask.to(self.device)
        return self._masks[segment.slot, visibility]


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


def tree_mask(parents: Sequence[int]) -> Tensor:
    """[rows, rows]: true for each row's ancestors in a draft tree, and for the row itself."""
    mask = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            mask[row] |= mask[parent]
    return torch.from_numpy(mask)


def check_path(rows: Sequence[int], limit: int) -> None:
    """Kernels index memory with a committed path, so its rows must all lie below `limit`."""
    if min(rows) < 0 or max(rows) >= limit or len(rows) > limit:
        raise ValueError(f"{list(rows)} is no path through at most {limit} rows.")


def _depths(segment: Segment) -> Sequence[int]:
    """Each row's distance from the segment's first. Kernels follow `parents` unchecked, so they are checked here."""
    if segment.parents is None:
        return range(segment.rows)
    if len(segment.parents) != segment.rows or segment.parents[0] != -1:
        raise ValueError(f"{list(segment.parents)} are not the parents of a tree of {segment.rows} rows.")
    depths = [0]
    for row, parent in enumerate(segment.parents[1:], 1):
        if not 0 <= parent < row:
            raise ValueError(f"Row {row} of a tree has parent {parent}, which is not a row before it.")
        depths.append(depths[parent] + 1)
    return depths
