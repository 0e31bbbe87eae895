"""Float32 arithmetic for a transformers model whose matrices stay in 16 bits, on the native CPU kernels."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dflash2.backends.base import Ops
from dflash2.models.modules import Linear

_MAX_WIDENED_SHARE = 0.1  # of a model's weights


class NativeMatrix(Tensor):
    """A 16-bit matrix that poses as a float32 tensor. Ops other than linear layers and embeddings get a copy."""

    matrix: Linear

    def __new__(cls, matrix: Linear) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, (matrix.out_features, matrix.in_features), dtype=torch.float32)
        tensor.matrix = matrix
        return tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, F.embedding) and len(args) > 1 and isinstance(args[1], cls):
            x, weight, *rest = args
            if func is F.embedding:
                return weight.matrix.rows(x.long().contiguous())
            bias = rest[0] if rest else (kwargs or {}).get("bias")
            product = weight.matrix(x.float().contiguous())
            return product if bias is None else product + bias
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].matrix)
        args, kwargs = tree_map_only(cls, lambda each: each.matrix.rows(torch.arange(len(each))), (args, kwargs or {}))
        return func(*args, **kwargs)


def compute_in_float32(model: nn.Module, ops: Ops) -> None:
    """Hand the linear layers and embeddings to `ops`, and widen the rest. If the rest is large, nothing changes."""
    owners: dict[int, list[nn.Module]] = {}  # by the id of their weight, which may be tied
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            owners.setdefault(id(module.weight), []).append(module)
    widened = sum(each.numel() for each in model.parameters() if id(each) not in owners)
    if widened > _MAX_WIDENED_SHARE * sum(each.numel() for each in model.parameters()):
        return
    for modules in owners.values():
        weight = nn.Parameter(_native(modules[0].get_parameter("weight"), ops), requires_grad=False)
        for module in modules:
            module.weight = weight
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = tensor.data.float()


def _native(stored: Tensor, ops: Ops) -> NativeMatrix:
    matrix = Linear(ops, stored.shape[1], stored.shape[0], exact=True)
    matrix.load(lambda _: stored.detach())
    return NativeMatrix(matrix)
