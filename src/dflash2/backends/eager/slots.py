"""Block tables for callers that address the KV cache by slot."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from dflash2.core import BLOCK_SIZE, Segment


@dataclass
class Slot:
    capacity: int
    length: int = 0  # committed tokens
    blocks: list[int] = field(default_factory=list)


class Slots(ABC):
    def __init__(self) -> None:
        self.slots: dict[int, Slot] = {}
        self._free: list[int] = []

    @abstractmethod
    def keep_path(self, segment: Segment, rows: Sequence[int]) -> None: ...

    def open(self, slot: int, capacity: int) -> None:
        self.close(slot)
        self.slots[slot] = Slot(capacity)

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        held = self.slots[slot]
        if not 0 <= length <= held.length:
            raise ValueError(f"A slot of {held.length} tokens cannot be rewound to {length}.")
        held.capacity = max(held.capacity, capacity)
        held.length = length
        return length

    def close(self, slot: int) -> None:
        if slot in self.slots:
            self._free += reversed(self.slots.pop(slot).blocks)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        held = self.slots[slot]
        room = min(held.capacity, len(held.blocks) * BLOCK_SIZE) - held.length
        self.keep_path(Segment(slot, room, blocks=held.blocks, start=held.length), rows)
        held.length += len(rows)

    def with_table(self, segment: Segment) -> Segment:
        if segment.blocks:
            return segment
        slot = self.slots[segment.slot]
        if slot.length + segment.rows > slot.capacity:
            raise ValueError(f"{segment.rows} rows after {slot.length} overflow a slot of {slot.capacity} tokens.")
        while len(slot.blocks) * BLOCK_SIZE < slot.length + segment.rows:
            slot.blocks.append(self._free.pop() if self._free else sum(len(s.blocks) for s in self.slots.values()))
        return segment._replace(blocks=slot.blocks, start=slot.length)
