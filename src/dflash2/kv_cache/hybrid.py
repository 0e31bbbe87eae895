"""A hybrid model's cache: a KV cache for its attention layers, and recurrent states for its Gated DeltaNet layers."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.backends.eager.attention import KVCache
from dflash2.backends.eager.gated_delta import DeltaWeights, RecurrentStates
from dflash2.core import Segment

MAX_SNAPSHOTS = 4  # for each slot


class HybridCache:
    """A recurrent state cannot be truncated, so prefix caching needs snapshots, taken between prefill chunks."""

    def __init__(self, attention: KVCache, states: RecurrentStates) -> None:
        self.attention = attention
        self.states = states
        self._snapshots: dict[int, dict[int, Tensor]] = {}  # by slot and then by length

    def open(self, slot: int, capacity: int) -> None:
        self.attention.open(slot, capacity)
        self.states.slots[slot] = self.states.initial_state()
        self._snapshots[slot] = {}

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        """Go back to the latest snapshot at or before `length`, and return the number of tokens kept."""
        snapshots = {at: state for at, state in self._snapshots[slot].items() if at <= length}
        self._snapshots[slot] = snapshots
        if length < self.attention.slots[slot].length:
            length = max(snapshots, default=0)
            self.states.slots[slot] = snapshots.pop(length) if length else self.states.initial_state()
        return self.attention.rewind(slot, length, capacity)

    def close(self, slot: int) -> None:
        self.attention.close(slot)
        self.states.slots.pop(slot, None)
        self._snapshots.pop(slot, None)

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        for segment in segments:
            if segment.parents is None:  # a prefill chunk
                self._snapshot(segment.slot)
        self.states.plan(segments)
        return self.attention.plan(segments)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        self.attention.commit(slot, rows)
        self.states.commit(slot, rows)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.attention(layer, queries, keys, values)

    def recur(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        return self.states(layer, x, dt, beta, weights)

    def _snapshot(self, slot: int) -> None:
        snapshots = self._snapshots[slot]
        length = self.attention.slots[slot].length
        if length and length not in snapshots:
            if len(snapshots) == MAX_SNAPSHOTS:
                del snapshots[_snapshot_to_evict([*snapshots, length])]
            snapshots[length] = self.states.slots[slot].clone()


def _snapshot_to_evict(lengths: list[int]) -> int:
    """Of these ascending lengths, the one whose loss leaves the smallest gap for its distance from the end.

    The next prompt mostly departs from this one near its end, so snapshots should be densest there. The last two
    always stay, because the last prefill chunk may be shorter than the text that the next turn rewrites.
    """

    def relative_gap(index: int) -> float:
        before = lengths[index - 1] if index else 0
        after = lengths[index + 1]
        return (after - before) / (lengths[-1] - after)

    return lengths[min(range(len(lengths) - 2), key=relative_gap)]
