"""Recurrent states on our kernels (csrc/kernels/recurrent.h)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2 import _kernels
from dflash2.backends.cpu.graph import Launcher, address
from dflash2.backends.eager.gated_delta import DeltaWeights, RecurrentStates
from dflash2.config.model import RecurrentConfig
from dflash2.core import Segment


class NativeStates(RecurrentStates):
    def __init__(self, config: RecurrentConfig, launcher: Launcher) -> None:
        super().__init__(config, torch.device("cpu"))
        self._launch, self._plan = launcher, _kernels.Plan()
        self._sizes = _kernels.DeltaSizes(
            len(config.layers),
            config.key_heads,
            config.value_heads,
            config.key_dim,
            config.value_dim,
            config.kernel_size,
        )
        self._journal_address = torch.zeros((), dtype=torch.int64)  # the journal grows, and recorded calls stay

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        config, rows = self.config, len(x)
        assert (x.shape[1], dt.shape, beta.shape) == (config.channels, *[(rows, config.value_heads)] * 2)
        out = self._launch.empty(rows, config.value_heads, config.value_dim)
        places = self._plan.address, address(self._journal_address, torch.int64)
        self._launch("recur", [rows], *places, *map(address, (x, dt, beta, *weights, out)), layer, self._sizes)
        return out

    def _use(self, segments: Sequence[Segment]) -> None:
        self._journal_address.fill_(address(self._journal))
        self._plan.set([(address(self.slots[each.slot]), 0, 0, each.rows, each.parents) for each in segments])

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        assert path[-1] < len(journal)
        self._launch("advance", path.shape, address(state), address(journal), address(path, torch.int64), self._sizes)
