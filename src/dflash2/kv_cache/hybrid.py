"""A hybrid model's cache: keys and values for its attention layers, and states for its recurrent ones."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.backends.eager.attention import KVCache
from dflash2.backends.eager.gated_delta import DeltaWeights, RecurrentStates
from dflash2.core import Segment

SAVED_STATES = 4


class HybridCache:
    """A state cannot go back, so each slot keeps copies from before some chunks of its prompts, for `rewind`."""

    def __init__(self, attention: KVCache, states: RecurrentStates) -> None:
        self.attention, self.states = attention, states
        self._saved: dict[int, dict[int, Tensor]] = {}  # by slot, then by length

    def open(self, slot: int, capacity: int) -> None:
        self.attention.open(slot, capacity)
        self.states.slots[slot], self._saved[slot] = self.states.blank(), {}

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        """Go back to the latest state at or before `length`, and say where that is."""
        saved = self._saved[slot] = {at: state for at, state in self._saved[slot].items() if at <= length}
        if length < self.attention.slots[slot].length:
            length = max(saved, default=0)
            self.states.slots[slot] = saved.pop(length) if length else self.states.blank()
        return self.attention.rewind(slot, length, capacity)

    def close(self, slot: int) -> None:
        self.attention.close(slot)
        self.states.slots.pop(slot, None)
        self._saved.pop(slot, None)

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        for segment in segments:
            if segment.parents is None:
                self._save(segment.slot)
        self.states.plan(segments)
        return self.attention.plan(segments)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        self.attention.commit(slot, rows)
        self.states.commit(slot, rows)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.attention(layer, queries, keys, values)

    def recur(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        return self.states(layer, x, dt, beta, weights)

    def _save(self, slot: int) -> None:
        saved, length = self._saved[slot], self.attention.slots[slot].length
        if length and length not in saved:
            if len(saved) == SAVED_STATES:
                del saved[_least_useful([*saved, length])]
            saved[length] = self.states.slots[slot].clone()


def _least_useful(lengths: list[int]) -> int:
    """Changes come mostly near the end, so the gaps between states may grow with the distance from it.

    The last two always stay: a prompt's last chunk may be too short to hold what the next turn changes.
    """
    gaps = zip([0, *lengths], lengths[:-2], lengths[1:], strict=False)
    return min(gaps, key=lambda gap: (gap[2] - gap[0]) / (lengths[-1] - gap[2]))[1]
