"""Gated DeltaNet's recurrent states on our Triton kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dflash2.backends.cuda.batch import Batch, check_rows, tree_masks
from dflash2.backends.cuda.kernels import gated_delta as kernels
from dflash2.backends.cuda.tiling import padded, tiles
from dflash2.backends.recurrent import DeltaWeights, GatedDeltaShape, RecurrentStates
from dflash2.backends.segments import Segment

_CONV_ROWS = 16
_VALUE_CHANNELS = 32  # of a head's state, in one program
_SEGMENTS_AT_ONCE = 4  # the heads of one segment nearly fill a GPU


class DeltaPlan(NamedTuple):
    """The fields of the states' `Batch`. Slots and the journal go by address, so they may come and go."""

    rows: int
    segment_count: int
    journal: int
    states: ArrayLike  # [rows]: the address of each row's slot
    conv_inputs: ArrayLike  # [rows, kernel_size]: rows of the pass, or if negative, from the end of the conv state
    tree_masks: ArrayLike  # [rows]
    segments: ArrayLike  # [segments, 2]: the first row, and the number of rows


@dataclass(frozen=True)
class DeltaSizes:
    """What the kernels are compiled for. Sizes and offsets count floats."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    channels: int
    keys: int  # over all heads
    values: int
    conv_state: int
    state: int  # of one layer
    deltas_at: int  # in an entry of the journal
    log_decays_at: int
    entry: int


class TritonStates(RecurrentStates):
    def __init__(self, layers: Sequence[GatedDeltaShape], device: torch.device) -> None:
        super().__init__(layers, device)
        shape = self.shape
        self.batch = Batch(device)
        self._rows = 0
        channels, keys, values, _ = self._entry_sizes
        self._sizes = DeltaSizes(
            self.depth,
            shape.key_heads,
            shape.value_heads,
            shape.key_dim,
            shape.value_dim,
            shape.kernel_size,
            channels,
            keys,
            values,
            conv_state=self._state_sizes[0],
            state=sum(self._state_sizes),
            deltas_at=channels + keys,
            log_decays_at=channels + keys + values,
            entry=sum(self._entry_sizes),
        )
        self._head_grid = shape.value_heads, tiles(shape.value_dim, _VALUE_CHANNELS)
        self._head_constants = self._sizes, padded(shape.key_dim), _VALUE_CHANNELS

    def new_journal(self, rows: int) -> Tensor:
        """The old journal is freed first. A prefill chunk's takes gigabytes, and a full card cannot hold two."""
        self.journals = {}
        self._journal = torch.empty(0)
        return super().new_journal(rows)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        shape = self.shape
        rows = check_rows(x, self._rows, [shape.channels])
        for each in (dt, beta):
            check_rows(each, rows, [shape.value_heads])
        qkv = x.new_empty(x.shape, dtype=torch.float32)
        out = x.new_empty(rows, shape.value_heads, shape.value_dim)
        kernels.convolve[tiles(rows, _CONV_ROWS), 2 * shape.key_heads + shape.value_heads](
            self.batch.data,
            *(each.contiguous() for each in (x, dt, *weights)),
            qkv,
            out,
            layer,
            rows,
            self._sizes,
            BLOCK_R=_CONV_ROWS,
            BLOCK_D=padded(max(shape.key_dim, shape.value_dim)),
        )
        # One stage: a load that ran ahead would read deltas before they are written.
        kernels.delta_rule[min(rows, _SEGMENTS_AT_ONCE), *self._head_grid](
            self.batch.data, qkv, beta.contiguous(), out, layer, *self._head_constants, num_stages=1
        )
        return out

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        sizes = [segment.rows for segment in segments]
        firsts = np.cumsum([0, *sizes[:-1]])
        self._rows = sum(sizes)
        plan = DeltaPlan(
            rows=self._rows,
            segment_count=len(segments),
            journal=self._journal.data_ptr(),
            states=np.repeat([self.slots[segment.slot].data_ptr() for segment in segments], sizes),
            conv_inputs=np.concatenate([self._conv_inputs(*each) for each in zip(segments, firsts, strict=True)]),
            tree_masks=[mask for segment in segments for mask in tree_masks(segment)],
            segments=np.stack([firsts, sizes], 1),
        )
        self.batch.fill(plan)

    def _conv_inputs(self, segment: Segment, first: int) -> NDArray[np.int64]:
        history = self.shape.kernel_size - 1
        # A negative row indexes the end of this array, where it finds the row before it in the conv state.
        parents = np.array([*(segment.parents or range(-1, segment.rows - 1)), *range(-history - 1, -1)])
        taps = [np.arange(segment.rows)]
        for _ in range(history):
            taps.append(parents[taps[-1]])
        inputs = np.stack(taps[::-1], 1)
        return np.where(inputs < 0, inputs, first + inputs)

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        kernels.advance[len(state), *self._head_grid](
            state, journal, path, len(path), *self._head_constants, num_stages=1
        )
