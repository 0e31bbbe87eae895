"""Compact weights whose matrices may be stored as int8, which halves a bundled drafter (docs/drafters.md)."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from dflash2.weights.matrix import Weight
from dflash2.weights.safetensors import WeightFiles

_SCALES = (".row_scale", ".column_scale")


class RoundedFiles(WeightFiles):
    """An int8 matrix reads as bfloat16."""

    @property
    def names(self) -> Collection[str]:
        return [name for name in super().names if not name.endswith(_SCALES)]

    def dtype(self, name: str) -> torch.dtype | None:
        return torch.bfloat16 if self._is_rounded(name) else super().dtype(name)

    def read(self, name: str) -> Weight:
        if not self._is_rounded(name):
            return super().read(name)
        codes, rows, columns = (self._files[name].get_tensor(name + ending) for ending in ("", *_SCALES))
        return (codes * rows[:, None] * columns).bfloat16()

    def _is_rounded(self, name: str) -> bool:
        scales = [name + ending for ending in _SCALES if name + ending in self._files]
        return len(scales) == 2 and sum(map(self.shape, scales), ()) == self.shape(name)


def rounded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` with each matrix as int8. Columns have scales too, since those of `fc` differ hundreds of times."""
    result = dict(tensors)
    for name, matrix in tensors.items():
        if matrix.ndim == 2:
            columns = matrix.float().abs().amax(0).clamp_min(1e-20)
            rows = (matrix / columns).abs().amax(1).clamp_min(1e-20) / 127
            result[name] = (matrix / columns / rows[:, None]).round().to(torch.int8)
            result |= {name + ending: scale for ending, scale in zip(_SCALES, (rows, columns), strict=True)}
    return result
