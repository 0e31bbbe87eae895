"""The full-attention layers of a transformers cache, kept in blocks of the KV pool."""

from typing import Any

import torch
import transformers
from torch import Tensor

from dflash2.backends.segments import KV_BLOCK_SIZE, Segment


class PagedStorage:
    """Block storage that learns the shape of each layer's keys and values from the first pass that stores them."""

    def __init__(self) -> None:
        self.layout = "transformers-v1"
        self.start = 0  # of the current segment
        self._blocks = 0
        self._tensors: dict[tuple[int, int], Tensor] = {}  # by layer and half, [1, heads, tokens, head_dim]
        self._table = torch.empty(0)
        self._slot_mapping = torch.empty(0)  # where each of the segment's rows is stored, counted in tokens

    @property
    def block_bytes(self) -> int:
        return sum(view.nbytes for view in self._views(0))

    def reserve(self, blocks: int) -> None:
        if blocks > self._blocks:
            for key, old in self._tensors.items():
                self._tensors[key] = _empty_like(old, blocks)
                self._tensors[key][:, :, : old.shape[2]] = old
            self._blocks = blocks

    def copy_block(self, source: int, destination: int) -> None:
        self._grow_to(destination)
        for old, new in zip(self._views(source), self._views(destination), strict=True):
            new.copy_(old)

    def read_block(self, block: int) -> Tensor:
        return torch.cat([view.flatten().view(torch.uint8) for view in self._views(block)]).cpu()

    def write_block(self, block: int, data: Tensor) -> None:
        self._grow_to(block)
        views = self._views(block)
        for view, part in zip(views, data.split([view.nbytes for view in views]), strict=True):
            view.copy_(part.view(view.dtype).view(view.shape))

    def plan(self, segment: Segment, device: torch.device) -> None:
        self._grow_to(max(segment.used_blocks))
        self._table = torch.tensor(segment.used_blocks, device=device)
        positions = segment.start + torch.arange(segment.rows, device=device)
        self._slot_mapping = self._table[positions // KV_BLOCK_SIZE] * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE
        self.start = segment.start

    def append(self, layer: int, half: int, rows: Tensor) -> Tensor:
        """Store the segment's keys (half 0) or values, and return them behind those of its context."""
        if (layer, half) not in self._tensors:
            self._tensors[layer, half] = _empty_like(rows, self._blocks)
        blocks = self._tensors[layer, half].index_copy_(2, self._slot_mapping, rows).unflatten(2, (-1, KV_BLOCK_SIZE))
        return blocks.index_select(2, self._table).flatten(2, 3)[:, :, : self.start + rows.shape[2]]

    def _grow_to(self, block: int) -> None:
        if block >= self._blocks:
            self.reserve(max(block + 1, self._blocks * 3 // 2))

    def _views(self, block: int) -> list[Tensor]:
        return [tensor.narrow(2, block * KV_BLOCK_SIZE, KV_BLOCK_SIZE) for tensor in self._tensors.values()]


class PagedLayer(transformers.DynamicLayer):  # type: ignore[misc]
    """Takes a `DynamicLayer`'s place for one pass. Gathering from blocks costs what its concatenation does."""

    def __init__(self, storage: PagedStorage, index: int) -> None:
        super().__init__()
        self._storage = storage
        self._index = index

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.lazy_initialization(keys, values)
        self.keys = self._storage.append(self._index, 0, keys)
        self.values = self._storage.append(self._index, 1, values)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.keys.shape[-2] if self.is_initialized else self._storage.start


def _empty_like(rows: Tensor, blocks: int) -> Tensor:
    with torch.inference_mode(False):  # or else blocks could be written in inference mode only
        return torch.empty(*rows.shape[:2], blocks * KV_BLOCK_SIZE, rows.shape[3], dtype=rows.dtype, device=rows.device)
