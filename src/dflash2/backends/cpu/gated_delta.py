"""Gated DeltaNet's recurrent states on our kernels (csrc/kernels/recurrent.h)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2 import _kernels
from dflash2.backends.cpu.graph import Launcher, address
from dflash2.backends.eager.gated_delta import DeltaWeights, RecurrentStates
from dflash2.engine.contracts import Segment
from dflash2.models.spec import RecurrentConfig


class NativeStates(RecurrentStates):
    def __init__(self, config: RecurrentConfig, launcher: Launcher) -> None:
        super().__init__(config, torch.device("cpu"))
        self._launch = launcher
        self._plan = _kernels.Plan()
        self._sizes = _kernels.DeltaSizes(
            len(config.layers),
            config.key_heads,
            config.value_heads,
            config.key_dim,
            config.value_dim,
            config.kernel_size,
        )
        # The journal moves when it grows, and a captured graph keeps its pointers. So kernels find it through this.
        self._journal_pointer = torch.zeros((), dtype=torch.int64)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        config = self.config
        rows = len(x)
        if x.shape != (rows, config.channels) or not dt.shape == beta.shape == (rows, config.value_heads):
            raise ValueError(f"x {list(x.shape)}, dt {list(dt.shape)} and beta {list(beta.shape)} do not fit {config}.")
        out = self._launch.empty(rows, config.value_heads, config.value_dim)
        journal = address(self._journal_pointer, torch.int64)
        tensors = map(address, (x, dt, beta, *weights, out))
        self._launch("recur", [rows], self._plan.address, journal, *tensors, layer, self._sizes)
        return out

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        self._journal_pointer.fill_(address(self._journal))
        # A state has no capacity and no length.
        self._plan.set([(address(self.slots[each.slot]), 0, 0, each.rows, each.parents) for each in segments])

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        self._launch("advance", path.shape, address(state), address(journal), address(path, torch.int64), self._sizes)
