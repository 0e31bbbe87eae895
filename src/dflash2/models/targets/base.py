"""What every target shares: slots, each of which is a block table and the number of tokens committed to it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dflash2.backends.base import DENSE
from dflash2.backends.kv_cache import BlockAllocator
from dflash2.backends.segments import Segment, State, blocks_for


@dataclass
class Slot:
    blocks: Sequence[int]
    length: int
    owns_blocks: bool = False


class PagedTarget(ABC):
    sparsity = DENSE

    def __init__(self) -> None:
        self.allocator: BlockAllocator = BlockAllocator()
        self.slots: dict[int, Slot] = {}
        self._slot_ids = itertools.count()
        self._tentative: dict[int, Segment] = {}  # by slot, until they are committed

    def open(self, capacity: int) -> int:
        slot = self.attach([self.allocator.allocate() for _ in range(blocks_for(capacity))], 0, None)
        self.slots[slot].owns_blocks = True
        return slot

    def attach(self, blocks: Sequence[int], length: int, state: State | None) -> int:
        slot = next(self._slot_ids)
        self._start(slot, length, state)
        self.slots[slot] = Slot(blocks, length)
        return slot

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        self._keep(self._tentative[slot], rows)
        del self._tentative[slot]
        self.slots[slot].length += len(rows)

    def close(self, slot: int) -> None:
        self._tentative.pop(slot, None)
        if (closed := self.slots.pop(slot)).owns_blocks:
            self.allocator.free(closed.blocks)

    def state_to_bytes(self, state: State) -> list[Tensor]:
        raise NotImplementedError("This target's states are not portable")

    def state_from_bytes(self, length: int, data: Tensor) -> State:
        raise NotImplementedError("This target's states are not portable")

    @abstractmethod
    def _start(self, slot: int, length: int, state: State | None) -> None:
        """Give a new slot a copy of `state`, which follows `length` tokens, or the state before any token."""

    @abstractmethod
    def _keep(self, segment: Segment, rows: Sequence[int]) -> None: ...

    def _place(self, segment: Segment) -> Segment:
        """The segment with its slot's block table and length, which is remembered until its commit."""
        slot = self.slots[segment.slot]
        placed = self._tentative[segment.slot] = Segment(*segment[:4], slot.blocks, slot.length)
        return placed
