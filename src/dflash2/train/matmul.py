"""Matmuls for training on a CPU."""

from typing import Any

import torch
from torch import Tensor

from dflash2.backends.eager.ops import EagerOps
from dflash2.core import LinearMap


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but float32 on a CPU goes through oneDNN. Torch would use MKL, which is slower on AMD."""
    if not (x.is_cpu and torch.backends.mkldnn.is_available()) or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    result = _OneDnnMatmul.apply(x.flatten(0, -2), weight).view(*x.shape[:-1], -1)
    return result if bias is None else result + bias


class TrainingOps(EagerOps):
    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        outputs = []
        for each in maps:
            assert isinstance(each.weight, Tensor), "a drafter is trained in floats"
            outputs.append(linear(x, each.weight, each.bias))
        return outputs if residual is None else [each + residual for each in outputs]


class _OneDnnMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        x_gradient = _times_transposed(gradient, weight.T) if context.needs_input_grad[0] else None
        weight_gradient = gradient.T @ x if context.needs_input_grad[1] else None
        return x_gradient, weight_gradient


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
