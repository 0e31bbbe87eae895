"""Matmuls for training: float32 weights, in the type and by the library that is fastest on the device."""

from typing import Any

import torch
from torch import Tensor

from dflash2.backends.base import LinearMap
from dflash2.backends.eager.ops import EagerOps


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 for matmuls where the hardware has it. Weights and their updates stay in float32."""
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the type of `x`. Unlike autocast, it keeps no cast copy of the weight for the backward pass."""
    result = _Matmul.apply(x.flatten(0, -2), weight).view(*x.shape[:-1], -1)
    return result if bias is None else result + bias


class TrainingOps(EagerOps):
    """Weights, norms and the residual stream are float32, and matmuls run in `matmul_dtype`."""

    def __init__(self, device: torch.device, matmul_dtype: torch.dtype) -> None:
        super().__init__(device)
        self._matmul_dtype = matmul_dtype

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        x = x.to(self._matmul_dtype)
        outputs = []
        for each in maps:
            assert isinstance(each.weight, Tensor), "a drafter is trained in floats"
            outputs.append(linear(x, each.weight, each.bias))
        return outputs if residual is None else [each + residual for each in outputs]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Its result feeds a matmul, so it is in that type already."""
        assert residual is None, "a drafter has no norm after a sublayer"
        return _RmsNorm.apply(x, weight, eps, self._matmul_dtype)

    @staticmethod
    def rotate(x: Tensor, rotation: Tensor) -> Tensor:
        return EagerOps.rotate(x, rotation.to(x.dtype))

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        """A matmul spreads each group's weight over its channels, which is far faster than a broadcast and its sum."""
        blocks, block_size, hidden = x.shape
        groups = dynamic.shape[-1]
        spread = torch.eye(groups, dtype=x.dtype, device=x.device).repeat_interleave(hidden // groups, 1)
        first, *earlier = (
            torch.addmm(own.to(x.dtype), each.flatten(0, 1), spread).view(x.shape)
            for own, each in zip(base[side], dynamic[:, :, side].unbind(2), strict=True)
        )
        total = first * x
        for back, weights in enumerate(earlier[: block_size - 1], 1):
            total = total.addcmul(weights, torch.cat([x.new_zeros(blocks, back, hidden), x[:, :-back]], 1))
        return total if residual is None else total + residual


class _RmsNorm(torch.autograd.Function):
    """With a third of the passes over memory that autograd takes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square() / len(weight) + eps
        ).rsqrt()
        normed = x.to(dtype) * scale.to(dtype)
        weight = weight.to(dtype)
        context.save_for_backward(normed, weight, scale)
        return normed * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        normed, weight, scale = context.saved_tensors
        products = gradient * normed
        along = (products @ weight)[..., None] / len(weight)
        x_gradient = (gradient * weight).addcmul_(normed, along, value=-1).mul_(scale.to(normed.dtype))
        return x_gradient, products.flatten(0, -2).sum(0), None, None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _times_transposed(x, weight.to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        x_gradient = _times_transposed(gradient, weight.to(x.dtype).T) if context.needs_input_grad[0] else None
        weight_gradient = gradient.T @ x if context.needs_input_grad[1] else None
        return x_gradient, weight_gradient


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """float32 on a CPU goes through oneDNN. Torch would use MKL, which is slower on AMD."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T
