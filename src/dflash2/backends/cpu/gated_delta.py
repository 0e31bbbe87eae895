"""Gated DeltaNet's recurrent states on our kernels (csrc/kernels/gated_delta.h)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2.backends.cpu import _kernels
from dflash2.backends.cpu.graph import Launcher, address
from dflash2.backends.recurrent import DeltaWeights, GatedDeltaShape, RecurrentStates
from dflash2.backends.segments import Segment


class NativeStates(RecurrentStates):
    def __init__(self, layers: Sequence[GatedDeltaShape], launcher: Launcher) -> None:
        super().__init__(layers, torch.device("cpu"))
        shape = self.shape
        self._launch = launcher
        self._plan = _kernels.Plan()
        self._sizes = _kernels.DeltaSizes(
            self.depth,
            shape.key_heads,
            shape.value_heads,
            shape.key_dim,
            shape.value_dim,
            shape.kernel_size,
            shape.mamba,
        )
        # The journal moves when it grows, and a captured graph keeps its pointers. So kernels find it through this.
        self._journal_pointer = torch.zeros((), dtype=torch.int64)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        shape = self.shape
        rows = len(x)
        if x.shape != (rows, shape.channels) or not dt.shape == beta.shape == (rows, shape.value_heads):
            raise ValueError(f"x {list(x.shape)}, dt {list(dt.shape)} and beta {list(beta.shape)} do not fit {shape}.")
        out = self._launch.empty(rows, shape.value_heads, shape.value_dim)
        journal = address(self._journal_pointer, torch.int64)
        tensors = map(address, (x, dt, beta, *weights[:3], out))
        self._launch(
            "recur", [rows], self._plan.address, journal, *tensors, layer, self._sizes, *map(address, weights[3:])
        )
        return out

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        self._journal_pointer.fill_(address(self._journal))
        # The plan's fields for attention's scores, the context's length and the threads are unused here.
        self._plan.set([(address(self.slots[each.slot]), 0, 0, each.rows, each.parents) for each in segments], 1)

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        self._advance_conv_state(state, journal, path)
        self._launch("advance", path.shape, address(state), address(journal), address(path, torch.int64), self._sizes)
