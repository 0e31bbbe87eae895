"""The paged KV cache, and attention over it in plain torch.

The cache knows nothing of requests: each segment brings its block table and its first position. A forward pass is
tentative. Its keys and values are written from that position on, and `keep_path` gathers those of the accepted tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.transfer import upload
from dflash2.engine.contracts import BLOCK_SIZE, Segment
from dflash2.errors import DFlash2Error
from dflash2.models.families.layers import Visibility
from dflash2.models.spec import ModelConfig

_MAX_SCORES = 2**27  # heads x rows x keys, in one call of attention


class KVCache:
    """A pool of blocks of `BLOCK_SIZE` tokens, in `dtype`. It grows to hold any block that it is asked for.

    Attributes:
        block_bytes: The size of one block, over all layers.
        layout: Names the meaning of a block's bytes, for storing them.
    """

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.block_bytes = (
            len(config.attention_layers) * 2 * BLOCK_SIZE * config.num_kv_heads * config.head_dim * dtype.itemsize
        )
        self.layout = f"torch-{str(dtype).removeprefix('torch.')}-v1"
        self._storage = self._new_storage(0)
        self._segments: Sequence[Segment] = ()
        self._tables: Sequence[Tensor] = ()
        self._slot_mapping = torch.empty(0)  # where each row of the batch is stored, counted in tokens
        self._masks: dict[tuple[int, Visibility], Tensor] = {}

    def reserve(self, blocks: int) -> None:
        """Allocate the block ids below `blocks`. On a CPU, a block takes memory only once it is written."""
        old = self._storage
        if blocks > old.shape[2]:
            with self._allocating(blocks):
                self._storage = self._new_storage(blocks)
            self._storage[:, :, : old.shape[2]] = old

    def copy_block(self, source: int, destination: int) -> None:
        self._grow_to(max(source, destination))
        self._block(destination).copy_(self._block(source))

    def read_block(self, block: int) -> Tensor:
        """A copy of its bytes, on the CPU."""
        return self._block(block).view(torch.uint8).to("cpu", copy=True).flatten()

    def write_block(self, block: int, data: Tensor) -> None:
        stored = self._block(block).view(torch.uint8)
        stored.copy_(data.view(stored.shape))

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        """Set the batch of the next forward pass, and return each row's position."""
        positions: list[int] = []
        for segment in segments:
            _check_table(segment)
            positions += [segment.start + depth for depth in depths(segment)]
        self._set_batch(segments)
        return upload(positions, self.device)

    def keep_path(self, segment: Segment, rows: Sequence[int]) -> None:
        """Move `rows`, the accepted path of a segment that has been run, to the positions from its start on."""
        _check_table(segment)
        check_path(rows, segment.rows)
        if rows[-1] != len(rows) - 1:
            self._move_rows(segment, torch.tensor(rows))

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the batch's keys and values, each [..., kv_heads, head_dim], to the cache."""
        both = torch.stack([keys.flatten(0, -3), values.flatten(0, -3)]).to(self.dtype)
        if self.dtype == torch.float16:  # an infinity would end in NaN
            both.clamp_(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        self._tokens[layer].index_copy_(1, self._slot_mapping, both)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the batch's keys and values, and return attention for its [..., heads, head_dim] queries."""
        self.store(layer, keys, values)
        visibility = self.config.attention_layers[layer]
        results = []
        for index, rows in enumerate(queries.flatten(0, -3).split([segment.rows for segment in self._segments])):
            segment = self._segments[index]
            first = _first_visible(segment, visibility)
            blocks = self._storage[layer].index_select(1, self._tables[index][first // BLOCK_SIZE :]).flatten(1, 2)
            cached = blocks[:, first % BLOCK_SIZE :][:, : segment.start + segment.rows - first].to(rows.dtype)
            cached_keys, cached_values = cached.transpose(1, 2)
            results += _attend(rows, cached_keys, cached_values, self._mask(index, visibility))
        return torch.cat(results).reshape(queries.shape)

    @property
    def _tokens(self) -> Tensor:
        """[layers, 2, blocks * BLOCK_SIZE, kv_heads, head_dim]: the storage, as a slot mapping addresses it."""
        return self._storage.flatten(2, 3)

    def _new_storage(self, blocks: int) -> Tensor:
        shape = len(self.config.attention_layers), 2, blocks, BLOCK_SIZE, self.config.num_kv_heads, self.config.head_dim
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    @contextmanager
    def _allocating(self, blocks: int) -> Iterator[None]:
        try:
            with torch.inference_mode(False):  # or else blocks could be written in inference mode only
                yield
        except (RuntimeError, OSError, MemoryError):
            raise DFlash2Error(
                f"There is not enough memory for a KV cache of {blocks * BLOCK_SIZE:,} tokens. "
                "Shorten the prompt or lower max_tokens."
            ) from None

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
        blocks = torch.tensor(segment.used_blocks)[positions // BLOCK_SIZE]
        return upload(blocks * BLOCK_SIZE + positions % BLOCK_SIZE, self.device)

    def _mask(self, index: int, visibility: Visibility) -> Tensor | None:
        """[rows, visible keys] for a segment, built once in a pass. A lone row sees them all, and needs none."""
        segment = self._segments[index]
        if segment.rows > 1 and (index, visibility) not in self._masks:
            positions = upload(np.add(depths(segment), segment.start), self.device)
            context = torch.arange(_first_visible(segment, visibility), segment.start, device=self.device)
            tree = upload(tree_mask(segment.parents), self.device) if segment.parents else None
            self._masks[index, visibility] = attention_mask(visibility, positions, context, tree)
        return self._masks.get((index, visibility))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Attention of [rows, heads, head_dim] queries to [kv_heads, tokens, head_dim], in pieces along the rows.

    The heads that share a KV head are folded into its rows. Given `enable_gqa` and a mask, torch would copy the KV
    cache for each head and take its slowest kernel. Metal holds all scores of a call, so their number is bounded.
    """
    rows, heads, _ = queries.shape
    group = heads // len(keys)
    step = max(1, _MAX_SCORES // (heads * keys.shape[1]))
    pieces = []
    for first in range(0, rows, step):
        folded = queries[first : first + step].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        visible = None if mask is None else mask[first : first + step, None].expand(-1, group, -1).flatten(0, 1)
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


def _check_table(segment: Segment) -> None:
    if segment.rows < 1 or not 0 <= segment.start <= len(segment.blocks) * BLOCK_SIZE - segment.rows:
        raise ValueError(f"{segment.rows} rows after {segment.start} do not fit in {len(segment.blocks)} blocks.")


def depths(segment: Segment) -> Sequence[int]:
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
