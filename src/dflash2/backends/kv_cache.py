"""The paged KV cache: the bookkeeping that all backends share. Each backend adds its memory layout and its attention.

The cache knows nothing of requests: each segment brings its block table and its first position. A forward pass is
tentative. Its keys and values are written from that position on, and `keep_path` gathers those of the accepted tokens.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, check_path, depths
from dflash2.backends.transfer import upload
from dflash2.errors import DFlash2Error, UnsupportedError


@dataclass(frozen=True)
class Visibility:
    """A layer's attention mask: whether it is causal, and its sliding window, in positions."""

    causal: bool = True
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionShape(Visibility):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class BlockStorage(Protocol):
    """The memory behind block ids, in one model. It grows to hold any block that it is asked for."""

    layout: str  # names the meaning of a block's bytes

    @property
    def block_bytes(self) -> int: ...
    def reserve(self, blocks: int) -> None: ...
    def copy_block(self, source: int, destination: int) -> None: ...
    def read_block(self, block: int) -> Tensor: ...
    def write_block(self, block: int, data: Tensor) -> None: ...


class BlockAllocator:
    """Hands out the lowest free id, since on a CPU a block takes memory from the time when it is first written."""

    def __init__(self) -> None:
        self._freed: list[int] = []  # a heap
        self._next = 0

    @property
    def used(self) -> int:
        return self._next - len(self._freed)

    def allocate(self) -> int:
        if self._freed:
            return heapq.heappop(self._freed)
        self._next += 1
        return self._next - 1

    def free(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            heapq.heappush(self._freed, block)


class KVCache(ABC):
    """The `BlockStorage` of a model's attention `layers`, which all have the same heads.

    Attributes:
        block_bytes: The size of one block, over all layers.
        layout: Names the meaning of a block's bytes, so that `--cache-dir` never reads those of another backend.
    """

    def __init__(self, layers: Sequence[AttentionShape], device: torch.device, dtype: torch.dtype, layout: str) -> None:
        if len({(each.num_heads, each.num_kv_heads, each.head_dim) for each in layers}) != 1:
            raise UnsupportedError("The KV cache needs attention layers, all with the same number and size of heads.")
        self.layers = layers
        self.shape = shape = layers[0]
        self.device = device
        self.dtype = dtype
        self.block_bytes = len(layers) * 2 * KV_BLOCK_SIZE * shape.num_kv_heads * shape.head_dim * dtype.itemsize
        self.layout = f"{layout}-{str(dtype).removeprefix('torch.')}-v1"

    @abstractmethod
    def reserve(self, blocks: int) -> None:
        """Allocate the block ids below `blocks`. On a CPU, a block takes memory only once it is written."""

    @abstractmethod
    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the batch's keys and values, each [..., kv_heads, head_dim], to the cache."""

    @abstractmethod
    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Attention of the batch's [..., heads, head_dim] queries to what is stored.

        `sinks` is [heads] in float32: a score that joins each softmax, and has no value.
        """

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        self.store(layer, keys, values)
        return self.attend(layer, queries, sinks)

    def copy_block(self, source: int, destination: int) -> None:
        self._block(max(source, destination))  # growing the pool may move it, so that comes before any view is taken
        self._block(destination).copy_(self._block(source))

    def read_block(self, block: int) -> Tensor:
        """A copy of the block's bytes, on the CPU."""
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

    @contextmanager
    def _allocating(self, blocks: int) -> Iterator[None]:
        try:
            with torch.inference_mode(False):  # or else blocks could be written in inference mode only
                yield
        except (RuntimeError, OSError, MemoryError):
            raise DFlash2Error(
                f"There is not enough memory for a KV cache of {blocks * KV_BLOCK_SIZE:,} tokens. "
                "Shorten the prompt or lower max_tokens."
            ) from None

    @abstractmethod
    def _block(self, block: int) -> Tensor:
        """A view of the block's memory. The pool grows to hold it."""

    @abstractmethod
    def _set_batch(self, segments: Sequence[Segment]) -> None: ...

    @abstractmethod
    def _move_rows(self, segment: Segment, path: Tensor) -> None: ...


def _check_table(segment: Segment) -> None:
    if segment.rows < 1 or not 0 <= segment.start <= len(segment.blocks) * KV_BLOCK_SIZE - segment.rows:
        raise ValueError(f"{segment.rows} rows after {segment.start} do not fit in {len(segment.blocks)} blocks.")
