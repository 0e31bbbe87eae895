"""The paged KV cache in the layout of our attention kernel (csrc/kernels/kv_cache.h)."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2.backends.cpu import _kernels
from dflash2.backends.cpu.arena import Arena
from dflash2.backends.cpu.graph import Launcher, address
from dflash2.backends.kv_cache import AttentionShape, KVCache
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment

_STAGES = range(3)  # of the attention kernel: scores, softmax and values
_SPLIT_CONTEXT = 512  # threads share a context only from this length on, since they must wait between the stages
_GROUP_QUERIES = 48  # so many queries share one reading of a KV head


class NativeKVCache(KVCache):
    """Kernels get tables of addresses. So a block is allocated when it is first used, and never moves."""

    def __init__(self, layers: Sequence[AttentionShape], launcher: Launcher, dtype: torch.dtype) -> None:
        super().__init__(layers, torch.device("cpu"), dtype, launcher.kernels.name)
        shape = self.shape
        channels = 2 * shape.head_dim + -shape.head_dim % KV_BLOCK_SIZE  # values are padded to whole matrices
        self._heads = len(self.layers) * shape.num_kv_heads
        self.block_bytes = self._heads * channels * KV_BLOCK_SIZE * dtype.itemsize
        self._launch = launcher
        self._kernel_shape = _kernels.KVShape(shape.num_kv_heads, shape.head_dim, dtype == torch.float16)
        self._arena = Arena()
        self._blocks: dict[int, Tensor] = {}
        self._addresses: dict[int, int] = {}
        self._plan = _kernels.Plan()
        self._planned: object = None  # keeps alive what the plan points to

    def reserve(self, blocks: int) -> None:
        """Nothing is reserved, since a block is allocated when it is first used."""

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._check_heads(self.shape.num_kv_heads, keys, values)
        self._launch(
            "store", keys.shape[:-2], self._plan.address, address(keys), address(values), layer, self._kernel_shape
        )

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        self._check_heads(self.shape.num_heads, queries)
        out = self._launch.empty(*queries.shape)
        visibility = self.layers[layer]
        arguments = (
            self._plan.address,
            address(queries),
            address(out),
            layer,
            self._kernel_shape,
            self.shape.num_heads,
        )
        for stage in _STAGES:
            self._launch(
                "attend",
                queries.shape[:-2],
                *arguments,
                visibility.window or 0,
                visibility.causal,
                stage,
                address(sinks),
            )
        return out

    def _block(self, block: int) -> Tensor:
        if block not in self._blocks:
            with self._allocating(len(self._blocks) + 1):
                self._blocks[block] = self._arena.zeros((self.block_bytes,), torch.uint8)
            self._addresses[block] = self._blocks[block].data_ptr()
        return self._blocks[block]

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        tables = [self._table(segment) for segment in segments]
        scores = [self._shared_scores(segment) for segment in segments]
        self._planned = tables, scores
        self._plan.set(
            [
                (table.buffer_info()[0], address(shared), segment.start, segment.rows, segment.parents)
                for segment, table, shared in zip(segments, tables, scores, strict=True)
            ],
            torch.get_num_threads(),
        )

    def _move_rows(self, segment: Segment, path: Tensor) -> None:
        table = self._table(segment)
        moves = (address(path, torch.int64), len(path), segment.start)
        self._launch("keep", [self._heads], table.buffer_info()[0], *moves, self._kernel_shape)

    def _table(self, segment: Segment) -> "array[int]":
        return array("Q", [self._addresses.get(each) or self._block(each).data_ptr() for each in segment.used_blocks])

    def _shared_scores(self, segment: Segment) -> Tensor | None:
        """A buffer through which threads share a long context whose KV heads and rows cannot occupy them all."""
        threads = torch.get_num_threads()
        queries = segment.rows * self.shape.num_heads
        groups = max(self.shape.num_kv_heads, queries // _GROUP_QUERIES)
        if segment.start < _SPLIT_CONTEXT or groups % threads == 0 or groups >= 4 * threads:
            return None
        return torch.empty(queries, 1 + len(segment.used_blocks), KV_BLOCK_SIZE)

    def _check_heads(self, heads: int, *tensors: Tensor) -> None:
        expected = (*tensors[0].shape[:-2], heads, self.shape.head_dim)
        if any(tensor.shape != expected for tensor in tensors):
            raise ValueError(f"Tensors of {[list(tensor.shape) for tensor in tensors]} must be {list(expected)}.")
