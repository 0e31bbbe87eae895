"""The modules that hold weights, and how a checkpoint fills them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.config.model import ModelConfig


def unloaded(*shape: int) -> nn.Parameter:
    """A parameter with a shape and no values, so that none can be left at a random start."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class Module(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that `load` will ask for."""
        return {name: tuple(parameter.shape) for name, parameter in self.named_parameters()}

    def load(self, read: Callable[[str], Tensor]) -> None:
        """Fill every parameter in turn, so that at most one tensor is ever held twice."""
        for path in self.shapes():
            owner, _, name = path.rpartition(".")
            part = self.get_submodule(owner)
            assert isinstance(part, Module)
            setattr(part, name, nn.Parameter(part.convert(name, read(path)), requires_grad=False))

    def convert(self, name: str, stored: Tensor) -> Tensor:
        """A stored tensor in the form in which this part computes with it."""
        return self.ops.cast(stored)


class Linear(Module):
    """A linear map, or an embedding table, so tied weights are held once. An `exact` one is never quantised."""

    def __init__(
        self, ops: Ops, in_features: int, out_features: int, *, bias: bool = False, exact: bool = False
    ) -> None:
        super().__init__(ops)
        self.in_features, self.out_features, self._exact = in_features, out_features, exact
        self.weight = unloaded(out_features, in_features)
        self.bias = unloaded(out_features) if bias else None

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return self.ops.load_matrix(stored, exact=self._exact) if name == "weight" else self.ops.cast(stored)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self, residual=residual)[0]

    def rows(self, ids: Tensor) -> Tensor:
        return self.ops.take_rows(self, ids)


class RmsNorm(Module):
    def __init__(self, ops: Ops, width: int, eps: float) -> None:
        super().__init__(ops)
        self.weight, self.eps = unloaded(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class CentredRmsNorm(RmsNorm):
    """Its weight is stored less one, and half precision could not hold the sum."""

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return (1 + stored.float()).to(self.ops.device)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).to(x.dtype)


def norm_for(ops: Ops, config: ModelConfig, width: int) -> RmsNorm:
    return (CentredRmsNorm if config.centred_norms else RmsNorm)(ops, width, config.norm_eps)
