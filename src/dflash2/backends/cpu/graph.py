"""Record a function's kernel calls once, then replay them natively for any number of rows.

A pass through a small model makes hundreds of calls of a few microseconds each. Replaying them
takes Python out of the pass while the model stays written once, in Python.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from dflash2 import _kernels
from dflash2.backends.base import Function


class Launcher:
    """Runs each kernel call at once, or appends it to the tape being recorded."""

    def __init__(self, kernels: _kernels.Kernels) -> None:
        self.kernels = kernels
        self.tape: Graph | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype) if self.tape is None else self.tape.empty(shape, dtype)

    def __call__(self, kernel: str, rows: Sequence[int], *arguments: object) -> None:
        """Call a kernel on rows laid out as `rows`. On replay, the first axis may be shorter."""
        count, rows_each = rows[0], torch.Size(rows[1:]).numel()
        program = _kernels.Program(self.kernels) if self.tape is None else self.tape.program
        getattr(program, kernel)(rows_each, *arguments)
        if self.tape is None:
            program.run(count, torch.get_num_threads())
        else:
            assert count == self.tape.capacity


class Graph:
    def __init__(self, launcher: Launcher, function: Function, examples: Sequence[Tensor], capacity: int) -> None:
        self.capacity = capacity
        self.program = _kernels.Program(launcher.kernels)
        self._idle: defaultdict[int, list[Tensor]] = defaultdict(list)
        inputs = [example.new_empty(capacity, *example.shape[1:]) for example in examples]
        launcher.tape = self
        try:
            outputs = function(*inputs)
        finally:
            launcher.tape = None
        self.first_rows = cache(lambda count: ([x[:count] for x in inputs], [x[:count] for x in outputs]))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that is lent again once the function drops it, so all layers share a few warm ones."""
        size = torch.Size(shape).numel() * dtype.itemsize
        idle = self._idle[size]
        buffer = idle.pop() if idle else torch.empty(size, dtype=torch.uint8)
        loan = buffer.numpy()  # lives as long as any view of the tensor made from it
        weakref.finalize(loan, idle.append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)


class CapturedFunction:
    """`function`, recorded on its first call and again whenever the rows outgrow the tape."""

    def __init__(self, launcher: Launcher, function: Function) -> None:
        self._launcher, self._function = launcher, function
        self._tape: Graph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        count = inputs[0].shape[0]
        if self._tape is None or count > self._tape.capacity:
            # Rows that no pass reaches are never touched, so spare capacity takes no memory.
            self._tape = Graph(self._launcher, self._function, inputs, max(2 * count, 512))
        buffers, outputs = self._tape.first_rows(count)
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer.copy_(given)
        self._tape.program.run(count, torch.get_num_threads())
        return outputs


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """Where a kernel finds `tensor`, once it is sure to be laid out as kernels expect."""
    if tensor is None:
        return 0
    assert tensor.dtype == dtype
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return tensor.data_ptr()
