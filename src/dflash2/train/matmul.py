"""Matrix products for training on a CPU."""

from typing import Any

import torch
from torch import Tensor

from dflash2.backends.eager.ops import EagerOps
from dflash2.core import LinearMap


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Float32 on a CPU goes through oneDNN, where torch would take MKL, which is slower on AMD."""
    if not (x.is_cpu and torch.backends.mkldnn.is_available()) or torch.is_autocast_enabled("cpu"):
        return torch.nn.functional.linear(x, weight, bias)
    result = _Product.apply(x.flatten(0, -2), weight).view(*x.shape[:-1], -1)
    return result if bias is None else result + bias


class TrainingOps(EagerOps):
    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        products = [product(x, each.weight, each.bias) for each in maps]
        return products if residual is None else [each + residual for each in products]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = context.saved_tensors, context.needs_input_grad
        return _times_transposed(gradient, weight.T) if for_x else None, gradient.T @ x if for_weight else None


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
