"""Gated DeltaNet's recurrent states on our Triton kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dflash2.backends.cuda.batch import Batch, check_rows
from dflash2.backends.cuda.card import launch
from dflash2.backends.cuda.kernels import gated_delta as kernels
from dflash2.backends.cuda.tiling import padded, tiles
from dflash2.backends.recurrent import DeltaWeights, GatedDeltaShape, RecurrentStates
from dflash2.backends.segments import Segment

_CONV_ROWS = 4
# Of a head's state, in one program. The delta rule's is one warp, so that its sums need no barrier.
_RULE_CHANNELS = 8
_COMMIT_CHANNELS = 32
_PATHS_AT_ONCE = 4  # the heads of a few paths fill a GPU


class DeltaPlan(NamedTuple):
    """The fields of the states' `Batch`. Slots and the journal go by address, so they may come and go."""

    rows: int
    path_count: int
    journal: int
    states: ArrayLike  # [rows]: the address of each row's slot
    conv_inputs: ArrayLike  # [rows, kernel_size]: rows of the pass, or if negative, from the end of the conv state
    paths: ArrayLike  # [paths + 1]: where each begins in `steps`
    steps: ArrayLike  # the rows of every path from a root to a leaf, and two more, since the kernel reads ahead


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
    mamba: bool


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
            mamba=shape.mamba,
        )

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
        launch(kernels.convolve, tiles(rows, _CONV_ROWS), 2 * shape.key_heads + shape.value_heads)(
            self.batch.data,
            *(each.contiguous() for each in (x, dt, *weights[:3])),
            weights.conv_bias,
            qkv,
            out,
            layer,
            rows,
            self._sizes,
            BLOCK_R=_CONV_ROWS,
            BLOCK_D=padded(max(shape.key_dim, shape.value_dim)),
        )
        grid = tiles(shape.value_dim, _RULE_CHANNELS), shape.value_heads, min(rows, _PATHS_AT_ONCE)
        launch(kernels.delta_rule, *grid)(
            self.batch.data,
            qkv,
            beta.contiguous(),
            weights.A,
            weights.D,
            out,
            layer,
            self._sizes,
            padded(shape.key_dim),
            _RULE_CHANNELS,
            num_warps=1,
        )
        return out

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        sizes = [segment.rows for segment in segments]
        firsts = list(accumulate(sizes[:-1], initial=0))
        paths = [path for each in zip(segments, firsts, strict=True) for path in _paths(*each)]
        self._rows = sum(sizes)
        plan = DeltaPlan(
            rows=self._rows,
            path_count=len(paths),
            journal=self._journal.data_ptr(),
            states=np.repeat([self.slots[segment.slot].data_ptr() for segment in segments], sizes),
            conv_inputs=np.concatenate([self._conv_inputs(*each) for each in zip(segments, firsts, strict=True)]),
            paths=list(accumulate(map(len, paths), initial=0)),
            steps=[*chain.from_iterable(paths), 0, 0],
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
        shape = self.shape
        blocks = tiles(shape.value_dim, _COMMIT_CHANNELS)
        conv_channels = padded(tiles(shape.channels, blocks * shape.value_heads))
        launch(kernels.advance, blocks, shape.value_heads, self.depth)(
            state, journal, path, len(path), self._sizes, padded(shape.key_dim), _COMMIT_CHANNELS, conv_channels
        )


def _paths(segment: Segment, first: int) -> list[Sequence[int]]:
    """The pass's rows from the segment's root to each of its leaves."""
    if not segment.parents:
        return [range(first, first + segment.rows)]
    paths: list[list[int]] = []
    for row, parent in enumerate(segment.parents):
        paths.append([*(paths[parent] if row else ()), first + row])
    inner = set(segment.parents)
    return [path for row, path in enumerate(paths) if row not in inner]
