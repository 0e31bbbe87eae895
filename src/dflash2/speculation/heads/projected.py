"""The target's LM head, as a drafter that was carried over from another model sees it."""

from functools import cached_property

import torch
from torch import Tensor

from dflash2.engine.contracts import LinearMap
from dflash2.models.modules import Linear


class ProjectedHead:
    """`projection` and then `head`, as one linear map. Its rows are as narrow as the drafter, and so cheap to score."""

    def __init__(self, head: LinearMap, projection: Linear) -> None:
        self._head = head
        self._projection = projection
        self.weight = head.weight
        self.bias = head.bias
        self.in_features = projection.in_features
        self.out_features = head.out_features

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._head(self._projection(hidden))

    def rows(self, ids: Tensor) -> Tensor:
        return self._head.rows(ids).to(self._matrix) @ self._matrix

    @cached_property
    def _matrix(self) -> Tensor:
        projection = self._projection
        return projection.rows(torch.arange(projection.out_features, device=projection.ops.device))
