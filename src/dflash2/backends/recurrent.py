"""The recurrent states of Gated DeltaNet or Mamba-2 layers, by slot: the bookkeeping that all backends share.

A state cannot be rolled back, so a forward pass leaves it alone. The pass writes each row's update to a journal,
and `commit` applies the updates of the accepted rows.

Both kinds decay a head's state and add key x delta to it. Mamba-2's C, B and x are the queries, keys and values here,
and its groups the key heads. Its delta is the value times the step size, and it normalises neither queries nor keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.segments import Segment, check_path
from dflash2.backends.transfer import upload


@dataclass(frozen=True)
class GatedDeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    mamba: bool = False

    @property
    def channels(self) -> int:
        """The width of the short convolution, which covers queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_sizes(self) -> list[int]:
        """The floats in the parts of one layer's state, which `RecurrentStates` describes."""
        return [(self.kernel_size - 1) * self.channels, self.value_heads * self.value_dim * self.key_dim]

    @property
    def entry_sizes(self) -> list[int]:
        """Likewise, of an entry in the journal."""
        return [self.channels, self.key_heads * self.key_dim, self.value_heads * self.value_dim, self.value_heads]


class DeltaWeights(NamedTuple):
    """One layer's small parameters, in float32."""

    conv: Tensor  # [kernel_size, channels], for the oldest input first
    A: Tensor  # [value_heads]: -exp(A_log). A step multiplies a head's state by exp(A * softplus(dt + dt_bias))
    dt_bias: Tensor  # [value_heads]
    conv_bias: Tensor | None = None  # [channels]
    D: Tensor | None = None  # [value_heads]: in Mamba-2, the output gains the value times this


class RecurrentStates(ABC):
    """Everything here is float32, and flattened along its last axis.

    A slot is [layers, state]. A state is the conv state, [kernel_size - 1, channels], and then the recurrent
    state, [value_heads, key_dim, value_dim].

    The journal is [rows, layers, entry]. An entry is the row's input to the convolution, its keys, each value
    head's delta, and each value head's log decay.
    """

    def __init__(self, layers: Sequence[GatedDeltaShape], device: torch.device) -> None:
        self.shape = shape = layers[0]
        self.depth = len(layers)
        self.device = device
        self.slots: dict[int, Tensor] = {}
        self.journals: dict[int, Tensor] = {}  # by slot, its rows of the current pass
        self._state_sizes = shape.state_sizes
        self._entry_sizes = shape.entry_sizes
        self.state_bytes = 4 * self.depth * sum(self._state_sizes)
        self._journal = self.new_journal(0)

    def open(self, slot: int, state: Tensor | None = None) -> None:
        """Start from a copy of `state`, or from zeros."""
        self.slots[slot] = torch.zeros(self.depth, sum(self._state_sizes), device=self.device)
        if state is not None:
            self.slots[slot].copy_(state.view_as(self.slots[slot]))

    def new_journal(self, rows: int) -> Tensor:
        return torch.empty(rows, self.depth, sum(self._entry_sizes), device=self.device)

    def plan(self, segments: Sequence[Segment]) -> None:
        """Set the batch of the next forward pass."""
        sizes = [segment.rows for segment in segments]
        if sum(sizes) > len(self._journal):
            self._journal = self.new_journal(sum(sizes))
        parts = self._journal[: sum(sizes)].split(sizes)
        self.journals = {segment.slot: part for segment, part in zip(segments, parts, strict=True)}
        self._set_batch(segments)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Apply the updates of `rows`, the accepted path of the last pass."""
        journal = self.journals[slot]
        check_path(rows, len(journal))
        self._advance(self.slots[slot], journal, upload(rows, self.device))

    def _advance_conv_state(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        conv_state, _ = self._unpack_state(state)
        newest = journal[path[max(0, len(path) - self.shape.kernel_size + 1) :], :, : self.shape.channels]
        conv_state.copy_(torch.cat([conv_state[:, len(path) :], newest.transpose(0, 1)], 1))

    def _unpack_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the conv state and of the recurrent state."""
        shape = self.shape
        conv_state, recurrent_state = state.split(self._state_sizes, -1)
        return (
            conv_state.unflatten(-1, (shape.kernel_size - 1, shape.channels)),
            recurrent_state.unflatten(-1, (shape.value_heads, shape.key_dim, shape.value_dim)),
        )

    @abstractmethod
    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        """[rows, value_heads, value_dim], from `x` [rows, channels] and the raw `dt` and `beta` [rows, value_heads].

        Mamba-2 ignores `beta`.
        """

    @abstractmethod
    def _set_batch(self, segments: Sequence[Segment]) -> None: ...

    @abstractmethod
    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        """Apply the journal's rows on `path` to every layer's conv state and recurrent state."""
