"""The modules that hold weights, and how a checkpoint fills them."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Self

import torch
from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.models.spec import NormSpec
from dflash2.weights.matrix import Weight
from dflash2.weights.packed import PackedMatrix


def unloaded(*shape: int) -> nn.Parameter:
    """A parameter with a shape and no values, so that none can be left at a random start."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class Module(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def on(self, ops: Ops) -> Self:
        """A copy that computes with `ops`, which must be able to read these weights. It shares them."""
        held = (value for each in self.modules() for value in (*vars(each).values(), *each.parameters(recurse=False)))
        shared = {id(value): value for value in held if isinstance(value, Tensor | PackedMatrix | MethodType)}
        return copy.deepcopy(self, {**shared, id(self.ops): ops})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that `load` asks for."""
        return {
            f"{path}.{name}".lstrip("."): shape
            for path, module in self.named_modules()
            if isinstance(module, Module)
            for name, shape in module.own_shapes().items()
        }

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.named_parameters(recurse=False)}

    def load(self, read: Callable[[str], Weight]) -> None:
        """Fill every parameter in turn, so that at most one tensor is ever held twice."""
        for path in self.shapes():
            owner, _, name = path.rpartition(".")
            module = self.get_submodule(owner)
            assert isinstance(module, Module)
            value = module.load_weight(name, read(path))
            delattr(module, name)  # or torch would let only another parameter take its place
            setattr(module, name, nn.Parameter(value, requires_grad=False) if isinstance(value, Tensor) else value)

    @torch.inference_mode()
    def overwrite(self, path: str, stored: Tensor) -> None:
        """Change a loaded parameter in place, so that graph captures stay valid."""
        owner, _, name = path.rpartition(".")
        module = self.get_submodule(owner)
        assert isinstance(module, Module)
        if isinstance(module, Linear) and name == "weight":
            self.ops.put_rows(module, 0, stored)
        else:
            getattr(module, name).copy_(module.convert(name, stored))

    def load_weight(self, name: str, stored: Weight) -> Tensor | PackedMatrix:
        """Only the matrix of a `Linear` stays quantised. Other tensors are small, and are used as floats."""
        return self.convert(name, stored if isinstance(stored, Tensor) else stored.dequantise())

    def convert(self, name: str, stored: Tensor) -> Tensor:
        """A stored tensor in the form in which this module computes with it."""
        return self.ops.cast(stored)


class Linear(Module):
    """A linear map, or an embedding table, so tied weights are held once. `Ops.load_matrix` explains `exact`."""

    def __init__(
        self, ops: Ops, in_features: int, out_features: int, *, bias: bool = False, exact: bool = False
    ) -> None:
        super().__init__(ops)
        self.in_features = in_features
        self.out_features = out_features
        self._exact = exact
        self.weight = unloaded(out_features, in_features)
        self.bias = unloaded(out_features) if bias else None

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.out_features, self.in_features)} | super().own_shapes()

    def load_weight(self, name: str, stored: Weight) -> Tensor | PackedMatrix:
        if name == "weight":
            return self.ops.load_matrix(stored, exact=self._exact)
        return super().load_weight(name, stored)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self, residual=residual)[0]

    def rows(self, ids: Tensor) -> Tensor:
        return self.ops.take_rows(self, ids)


class RmsNorm(Module):
    def __init__(self, ops: Ops, width: int | tuple[int, ...], eps: float) -> None:
        super().__init__(ops)
        self.weight: Tensor = unloaded(*width) if isinstance(width, tuple) else unloaded(width)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, residual)


class Float32RmsNorm(RmsNorm):
    """Keeps its weight in float32, for one that is computed at load and that half precision would round."""

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored.float().to(self.ops.device)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().forward(x, residual).to(x.dtype)


class CentredRmsNorm(Float32RmsNorm):
    """The checkpoint stores its weight minus one."""

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return 1 + super().convert(name, stored)


class ConstantRmsNorm(Float32RmsNorm):
    """The checkpoint has no weight for it, and every channel is multiplied by `factor`."""

    def __init__(self, ops: Ops, width: int, eps: float, factor: float) -> None:
        super().__init__(ops, width, eps)
        del self.weight  # so that it is no parameter, which `load` would ask for
        self.weight = torch.full([width], factor, dtype=torch.float32, device=ops.device)


def norm_for(ops: Ops, spec: NormSpec, *shape: int) -> RmsNorm:
    """`shape` is the width, after the number of groups if each has weights of its own."""
    if not isinstance(spec.weight, str):
        return ConstantRmsNorm(ops, shape[-1], spec.eps, spec.weight)
    return {"stored": RmsNorm, "float32": Float32RmsNorm, "centred": CentredRmsNorm}[spec.weight](ops, shape, spec.eps)
