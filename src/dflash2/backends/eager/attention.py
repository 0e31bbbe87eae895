"""Keys and values by slot, and attention over them in plain torch.

A pass is tentative: its rows land after a slot's committed ones, and `commit` names those that stay.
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
    storage: Tensor
    capacity: int
    length: int = 0


class KVCache:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.slots: dict[int, Slot] = {}
        self._segments: Sequence[Segment] = ()
        self._masks: dict[tuple[int, Visibility], Tensor] = {}

    def open(self, slot: int, capacity: int) -> None:
        """Start an empty slot with room for `capacity` positions, tentative ones included."""
        try:
            self.slots[slot] = self._allocate(capacity)
        except (RuntimeError, OSError, MemoryError):
            raise DFlash2Error(
                f"There is not enough memory to cache {capacity:,} tokens. Shorten the prompt or lower max_tokens."
            ) from None

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        """Keep the first `length` positions. They move only if the slot lacks room for `capacity`."""
        held = self.slots[slot]
        assert length <= held.length
        if capacity > held.capacity:
            self.open(slot, capacity)
            self._copy(held, self.slots[slot], length)
        self.slots[slot].length = length
        return length

    def close(self, slot: int) -> None:
        self.slots.pop(slot, None)

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        """Say whose rows the next pass holds, and get each row's position."""
        positions: list[int] = []
        for segment in segments:
            slot = self.slots[segment.slot]
            assert slot.length + segment.rows <= slot.capacity
            positions += [slot.length + depth for depth in _depths(segment)]
        self._use(segments)
        return torch.tensor(positions, device=self.device)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Keep a path from the root of the last pass, and close the gaps between its rows."""
        held = self.slots[slot]
        if rows[-1] != len(rows) - 1:
            self._close_gaps(held, torch.tensor(rows))
        held.length += len(rows)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the planned rows' [..., key_heads, head_dim] keys and values."""
        both = torch.stack([keys.flatten(0, -3), values.flatten(0, -3)]).transpose(1, 2)
        for segment, new in zip(self._segments, self._split(both, 2), strict=True):
            slot = self.slots[segment.slot]
            slot.storage[layer, :, :, slot.length : slot.length + segment.rows] = new

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the planned rows and attend from their [..., heads, head_dim] queries."""
        self.store(layer, keys, values)
        results = []
        for segment, own in zip(self._segments, self._split(queries.flatten(0, -3), 0), strict=True):
            slot = self.slots[segment.slot]
            cached_keys, cached_values = slot.storage[layer, :, None, :, : slot.length + segment.rows]
            mask = self._mask(segment, self.config.layers[layer])
            result = F.scaled_dot_product_attention(
                own.transpose(0, 1)[None], cached_keys, cached_values, mask, enable_gqa=True
            )
            results.append(result[0].transpose(0, 1))
        return torch.cat(results).reshape(queries.shape)

    def _allocate(self, capacity: int) -> Slot:
        shape = len(self.config.layers), 2, self.config.num_kv_heads, capacity, self.config.head_dim
        return Slot(torch.empty(shape, device=self.device, dtype=self.dtype), capacity)

    def _use(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._masks.clear()

    def _close_gaps(self, slot: Slot, path: Tensor) -> None:
        slot.storage[:, :, :, slot.length : slot.length + len(path)] = slot.storage[:, :, :, slot.length + path]

    def _copy(self, source: Slot, destination: Slot, length: int) -> None:
        destination.storage[:, :, :, :length] = source.storage[:, :, :, :length]

    def _split(self, rows: Tensor, axis: int) -> Sequence[Tensor]:
        return rows.split([segment.rows for segment in self._segments], axis)

    def _mask(self, segment: Segment, visibility: Visibility) -> Tensor:
        """[rows, committed + rows]: which keys each row sees. Layers that see alike share one."""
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
    context = visible(visibility, positions, context_positions) & (context_positions < positions[..., :1, None])
    new = visible(visibility, positions, positions[..., None, :])
    return torch.cat([context, new if tree is None else new & tree], -1)


def visible(visibility: Visibility, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[..., keys] for each query: what the positions alone allow."""
    distance = query_positions[..., None] - key_positions
    mask = distance >= 0 if visibility.causal else torch.ones_like(distance, dtype=torch.bool)
    return mask & (distance.abs() < visibility.window) if visibility.window else mask


def tree_mask(parents: Sequence[int]) -> Tensor:
    """[rows, rows]: each row's ancestors and itself."""
    related = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            related[row] |= related[parent]
    return torch.from_numpy(related)


def _depths(segment: Segment) -> Sequence[int]:
    if segment.parents is None:
        return range(segment.rows)
    assert len(segment.parents) == segment.rows
    assert segment.parents[0] == -1
    depths = [0]
    for row, parent in enumerate(segment.parents[1:], 1):
        assert 0 <= parent < row
        depths.append(depths[parent] + 1)
    return depths
