"""The pool of KV blocks, with a reference count for each. A block id names one block in the target and the drafter."""

import math
import weakref
from collections.abc import Sequence

from torch import Tensor

from dflash2.backends.kv_cache import BlockAllocator, BlockStorage


class BlockPool:
    """One engine's blocks. Several engines may take theirs from one target's `allocator`."""

    def __init__(self, allocator: BlockAllocator, storages: Sequence[BlockStorage], capacity: int | None) -> None:
        self.capacity = capacity or math.inf
        self.ref_counts: dict[int, int] = {}  # of the blocks in use
        self._allocator = allocator
        self._storages = storages
        weakref.finalize(self, allocator.free, self.ref_counts).atexit = False
        for storage in storages:
            storage.reserve(capacity or 0)

    @property
    def full(self) -> bool:
        return len(self.ref_counts) >= self.capacity

    @property
    def block_bytes(self) -> int:
        return sum(storage.block_bytes for storage in self._storages)

    def allocate(self) -> int:
        block = self._allocator.allocate()
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self.ref_counts[block] += 1
        return blocks

    def release(self, blocks: list[int], keep: int = 0) -> None:
        """Cut a block table to its first `keep` blocks. A freed block keeps its content until it is written again."""
        while len(blocks) > keep:
            block = blocks.pop()
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                del self.ref_counts[block]
                self._allocator.free([block])

    def copy(self, source: int, destination: int) -> None:
        for storage in self._storages:
            storage.copy_block(source, destination)

    def read(self, block: int) -> list[Tensor]:
        """The block's bytes in each storage."""
        return [storage.read_block(block) for storage in self._storages]

    def write(self, block: int, data: Tensor) -> None:
        """`data` is the bytes that `read` gave, end to end."""
        parts = data.split([storage.block_bytes for storage in self._storages])
        for storage, part in zip(self._storages, parts, strict=True):
            storage.write_block(block, part)
