"""Graph capture on the CPU: record a function's kernel calls once, then replay them natively for any number of rows.

A forward pass of a small model makes hundreds of calls of a few microseconds each. As with CUDA graphs, replaying
them takes Python out of the pass, while the model stays written once, in Python.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from dflash2.backends.base import Function
from dflash2.backends.cpu import _kernels

_MIN_CAPACITY = 512  # rows

# Ops that torch counts as views, and that occur only as the first step of something that a replay would skip.
_FALSE_VIEWS = {
    torch.ops.aten.lift_fresh.default: "makes a new tensor from Python or NumPy data",
    torch.ops.aten.resolve_conj.default: "reads values for tolist() or numpy()",
}


class CaptureError(RuntimeError):
    """A function does something that its replay would not repeat. The fault is in the code, not in a user's input."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"This function cannot be captured: {fault}. A replay repeats only the backend's kernel calls, on rows "
            "that lie along the first axis. Use an op of the backend, or move this step out of the function."
        )


class Launcher:
    """Runs each kernel call at once, or appends it to the graph that is being captured."""

    def __init__(self, kernels: _kernels.Kernels) -> None:
        self.kernels = kernels
        self.capturing: Graph | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer for a kernel's output."""
        return torch.empty(shape, dtype=dtype) if self.capturing is None else self.capturing.empty(shape, dtype)

    def __call__(self, kernel: str, rows: Sequence[int], *arguments: object) -> None:
        """Call a kernel on rows laid out in the shape `rows`. On replay, the first axis may be shorter."""
        count = rows[0]
        rows_each = torch.Size(rows[1:]).numel()
        if self.capturing is None:
            program = _kernels.Program(self.kernels)
            getattr(program, kernel)(rows_each, *arguments)
            program.run(count, torch.get_num_threads())
        elif count == self.capturing.capacity:
            getattr(self.capturing.program, kernel)(rows_each, *arguments)
        else:
            raise CaptureError(f"it calls {kernel} on a tensor whose first axis is not that of its inputs")


class Graph:
    """One capture of `function`: its kernel calls, and the fixed buffers for up to `capacity` rows that they use."""

    def __init__(self, launcher: Launcher, function: Function, examples: Sequence[Tensor], capacity: int) -> None:
        self.capacity = capacity
        self.program = _kernels.Program(launcher.kernels)
        self._free_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size in bytes
        inputs = [example.new_empty(capacity, *example.shape[1:]) for example in examples]
        self._buffer_addresses = set(map(_storage_address, inputs))
        launcher.capturing = self
        try:
            # Only in inference mode do tolist() and numpy() dispatch an op that the guard can see.
            with torch.inference_mode(), _ViewsOnly(self._buffer_addresses):
                outputs = function(*inputs)
        finally:
            launcher.capturing = None
        if not self._buffer_addresses.issuperset(map(_storage_address, outputs)):
            raise CaptureError("it returns a tensor that it did not compute")
        self.first_rows = cache(lambda count: ([x[:count] for x in inputs], [x[:count] for x in outputs]))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that is reused once the function drops it, so all layers share a few that stay in the CPU cache."""
        size = torch.Size(shape).numel() * dtype.itemsize
        free = self._free_buffers[size]
        with no_dispatch():
            buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
            self._buffer_addresses.add(buffer.data_ptr())
            handle = buffer.numpy()  # lives as long as any view of the tensor made from it
            weakref.finalize(handle, free.append, buffer)
            return torch.from_numpy(handle).view(dtype).view(shape)


class CapturedFunction:
    """`function`, captured on its first call and again whenever the rows outgrow the graph's buffers."""

    def __init__(self, launcher: Launcher, function: Function) -> None:
        self._launcher = launcher
        self._function = function
        self._graph: Graph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        count = inputs[0].shape[0]
        if self._graph is None or count > self._graph.capacity:
            # Rows that no pass reaches are never touched, so spare capacity takes no memory.
            self._graph = Graph(self._launcher, self._function, inputs, max(2 * count, _MIN_CAPACITY))
        buffers, outputs = self._graph.first_rows(count)
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer.copy_(given)
        self._graph.program.run(count, torch.get_num_threads())
        return outputs


class _ViewsOnly(TorchDispatchMode):
    """Refuses every torch op but a view. Any other would run once, on uninitialised buffers, and never on replay."""

    def __init__(self, buffer_addresses: set[int]) -> None:
        super().__init__()
        self._buffer_addresses = buffer_addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip torch._dynamo, torch would first import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FALSE_VIEWS:
            raise CaptureError(f"{func} {_FALSE_VIEWS[func]}")
        if not func.is_view:
            raise CaptureError(f"{func} is a torch op, and not a view")
        source = args[0]
        result = func(*args, **(kwargs or {}))
        for view in [result] if isinstance(result, Tensor) else result:
            # `contiguous`, `to` and `reshape` return a view if they can, and otherwise a copy.
            if _storage_address(view) != _storage_address(source):
                raise CaptureError(f"{func} makes a copy")
            # Such as x[-1], which would name the buffer's last row and not the last row of the pass.
            if _storage_address(source) in self._buffer_addresses and _first_axis(view) != _first_axis(source):
                raise CaptureError(f"{func} changes the first axis")
        return result


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """The pointer to pass to a kernel for `tensor`, which must be laid out as kernels expect. None is null."""
    if tensor is None:
        return 0
    if not (tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"A kernel needs a contiguous {dtype} tensor on the CPU, and got {tensor.dtype} on {tensor.device} "
            f"with shape {list(tensor.shape)} and strides {list(tensor.stride())}."
        )
    return tensor.data_ptr()


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _first_axis(tensor: Tensor) -> tuple[int, int] | None:
    """The length of the tensor's first axis, and that axis's stride in bytes."""
    return (tensor.shape[0], tensor.stride(0) * tensor.itemsize) if tensor.ndim else None
