"""The paged KV cache on our Triton kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dflash2.backends.cuda.batch import Batch, check_rows, tree_masks
from dflash2.backends.cuda.card import card, launch
from dflash2.backends.cuda.kernels import attention as kernels
from dflash2.backends.cuda.tiling import TRITON_TYPES, padded, rows_per_program, tiles, warps
from dflash2.backends.kv_cache import AttentionShape, KVCache
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, depths
from dflash2.backends.transfer import upload

_SLAB_BLOCKS = 32  # the pool grows by at least so many blocks
_TILE_BYTES = 1 << 14  # of the keys in one step of attention
_QUERY_BYTES = 128  # in one channel of the queries that share a reading of a KV head
_MAX_SPLITS = 64
_KEYS_PER_SPLIT = 64  # a context is not split into shorter pieces


class AttentionPlan(NamedTuple):
    """The fields of a KV cache's `Batch`."""

    rows: int
    tile_count: int
    splits: int  # of each tile's context
    positions: ArrayLike  # [rows]
    slot_mapping: ArrayLike  # [rows]: the address of each row's key in the first layer
    tree_masks: ArrayLike  # [rows]
    # [tiles, 6]: the segment's place in `block_tables`, start, first row and rows; the tile's range of those rows
    tiles: ArrayLike
    block_tables: ArrayLike  # addresses


class TritonKVCache(KVCache):
    """The pool grows by slabs that never move. So growing copies nothing, and captured graphs stay valid."""

    def __init__(
        self, layers: Sequence[AttentionShape], device: torch.device, dtype: torch.dtype, query_dtype: torch.dtype
    ) -> None:
        super().__init__(layers, device, dtype, "triton")
        shape = self.shape
        self.batch = Batch(device)
        self._rows = 0
        self._blocks: list[Tensor] = []
        self._addresses = np.empty(0, np.int64)
        self._width = shape.num_kv_heads * shape.head_dim
        self._group = shape.num_heads // shape.num_kv_heads
        self._shrink = (
            2 if card().shared_bytes <= 1 << 16 or shape.head_dim > 256 else 1
        )  # of tiles, to fit shared memory
        self._tile_rows = max(1, _QUERY_BYTES // self._shrink**2 // query_dtype.itemsize // self._group)
        # A short batch splits its contexts until each processor has two programs.
        self._programs = min(_MAX_SPLITS, tiles(2 * card().processors, shape.num_kv_heads))

    def reserve(self, blocks: int) -> None:
        if (missing := blocks - len(self._blocks)) > 0:
            with self._allocating(blocks):
                slab = torch.empty(
                    missing, self.block_bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device
                )
                self._blocks += slab.unbind()
            self._addresses = np.append(self._addresses, slab.data_ptr() + np.arange(missing) * self.block_bytes)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        rows = min(
            check_rows(each, self._rows, (self.shape.num_kv_heads, self.shape.head_dim)) for each in (keys, values)
        )
        step = rows_per_program(self._width)
        launch(kernels.store, tiles(rows, step), 2)(
            self.batch.data,
            keys.contiguous(),
            values.contiguous(),
            layer,
            KV=TRITON_TYPES[self.dtype],
            WIDTH=self._width,
            BLOCK_R=step,
            BLOCK_D=padded(self._width),
            num_warps=warps(self._width),
        )

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        shape = self.shape
        rows = check_rows(queries, self._rows, (shape.num_heads, shape.head_dim))
        out = queries.new_empty(queries.shape)
        tile_rows = min(rows, self._tile_rows)
        log_sums = queries.new_empty(self._programs * tile_rows * shape.num_heads, dtype=torch.float32)
        partials = log_sums.new_empty(len(log_sums), shape.head_dim)
        visibility = self.layers[layer]
        channels = padded(shape.head_dim)
        head_bytes = channels * max(queries.itemsize, self.dtype.itemsize)
        # A tile has at least one row, so there are enough programs however the rows divide into segments.
        launch(kernels.attend, max(rows, self._programs), shape.num_kv_heads)(
            self.batch.data,
            queries.contiguous(),
            sinks,
            out,
            partials,
            log_sums,
            layer,
            KV=TRITON_TYPES[self.dtype],
            KV_HEADS=shape.num_kv_heads,
            GROUP=self._group,
            DIM=shape.head_dim,
            CAUSAL=visibility.causal,
            WINDOW=visibility.window or 0,
            BLOCK_M=16 if tile_rows * self._group <= 16 else padded(self._tile_rows * self._group),
            BLOCK_N=min(64, padded(_TILE_BYTES // self._shrink // head_bytes)),
            BLOCK_D=channels,
            num_warps=4 if head_bytes <= 512 else 8,
            num_stages=3 if queries.itemsize == 2 and self._shrink == 1 else 1,
        )
        splits = 1 << (self._programs - 1).bit_length()
        step = rows_per_program(splits * channels)
        launch(kernels.merge, tiles(rows * shape.num_heads, step))(
            self.batch.data, out, partials, log_sums, rows, shape.num_heads, shape.head_dim, splits, step, channels
        )
        return out

    def _grow_to(self, block: int) -> None:
        if block >= len(self._blocks):
            self.reserve(max(block + 1, len(self._blocks) + _SLAB_BLOCKS))

    def _block(self, block: int) -> Tensor:
        self._grow_to(block)
        return self._blocks[block]

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        tables = [self._table(segment) for segment in segments]
        query_tiles = []
        table_start = 0
        rows = 0
        for segment, table in zip(segments, tables, strict=True):
            for start in range(0, segment.rows, self._tile_rows):
                stop = min(start + self._tile_rows, segment.rows)
                query_tiles.append((table_start, segment.start, rows, segment.rows, start, stop))
            table_start += len(table)
            rows += segment.rows
        longest = max(segment.start + segment.rows for segment in segments)
        plan = AttentionPlan(
            rows=rows,
            tile_count=len(query_tiles),
            splits=max(1, min(self._programs // len(query_tiles), longest // _KEYS_PER_SPLIT)),
            positions=[segment.start + depth for segment in segments for depth in depths(segment)],
            slot_mapping=np.concatenate(
                [
                    self._slots(table, each.start + np.arange(each.rows))
                    for each, table in zip(segments, tables, strict=True)
                ]
            ),
            tree_masks=[mask for segment in segments for mask in tree_masks(segment)],
            tiles=query_tiles,
            block_tables=np.concatenate(tables),
        )
        self.batch.fill(plan)
        self._rows = rows

    def _move_rows(self, segment: Segment, path: Tensor) -> None:
        moves = np.array([(row, place) for place, row in enumerate(path.tolist()) if row != place])
        addresses = upload(self._slots(self._table(segment), segment.start + moves), self.device)
        launch(kernels.move_rows, 2 * len(self.layers))(
            addresses,
            len(moves),
            TRITON_TYPES[self.dtype],
            self._width,
            padded(self._width),
            num_warps=warps(self._width),
        )

    def _table(self, segment: Segment) -> NDArray[np.int64]:
        blocks = np.asarray(segment.used_blocks)
        self._grow_to(int(blocks.max()))
        return self._addresses[blocks]

    def _slots(self, table: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return table[positions // KV_BLOCK_SIZE] + positions % KV_BLOCK_SIZE * (self._width * self.dtype.itemsize)
