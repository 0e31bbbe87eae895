"""A stand-in for CUDA graphs on the CPU, and a count of the times that the host would wait for a GPU."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from dflash2.backends.cuda.graph import Graph

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Reads of values, as `tolist` and `item` dispatch them, and tensors made from the host's data.
HOST_OPS = {aten.resolve_conj.default, aten._local_scalar_dense.default, aten.lift_fresh.default}
ALLOCATIONS = {aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default}
READS = {"cpu", "tolist", "numpy", "item", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
interpret = InterpretedFunction.run


class NotCapturableError(RuntimeError):
    pass


class Launch(NamedTuple):
    name: str
    arguments: list  # as a graph fixes them: numbers, shapes, and the addresses of tensors from outside
    run: Callable[[], object]


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


@contextmanager
def unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def mark_on_device(values):
    for tensor in tensors_in(values):
        tensor.untyped_storage().on_device = True


class Trace(TorchDispatchMode):
    """The launches of one call of `step`. As in a capture, no Triton kernel runs."""

    current = None

    def __init__(self, step):
        super().__init__()
        self.launches = []
        self._own = {}  # the tensors that the step made, by address
        Trace.current = self
        try:
            with torch._C.DisableTorchFunction(), self:
                self.outputs = step()
        finally:
            Trace.current = None

    def add(self, name, arguments, run):
        self.launches.append(Launch(name, [self._fixed(each) for each in tree_leaves(arguments)], run))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        if func in HOST_OPS or torch.Tag.data_dependent_output in func.tags:
            raise NotCapturableError(f"{func} goes through the host")
        by_integers = func is aten.index.Tensor and all(each.dtype != torch.bool for each in given)
        if torch.Tag.dynamic_output_shape in func.tags and not by_integers:
            raise NotCapturableError(f"the shape of {func} depends on data")
        if func.has_kernel_for_dispatch_key(COMPOSITE) and not func.is_view:
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        made = [each for each in tensors_in(result) if address(each) not in map(address, given)]
        for tensor in made:
            self._own[address(tensor)] = len(self._own), tensor
        if func._schema.is_mutable:
            self.add(str(func), (args, kwargs), partial(func, *args, **kwargs))
        elif made and func not in ALLOCATIONS:
            self.add(str(func), (args, kwargs), partial(_run_into, made, func, args, kwargs))
        return result

    def _fixed(self, value):
        if not isinstance(value, Tensor):
            return value
        place = self._own.get(address(value), [address(value)])[0]
        return place, value.storage_offset(), value.shape, value.stride(), value.dtype


def _run_into(outputs, func, args, kwargs):
    for output, result in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
        output.copy_(result)


class FakeCapturer:
    """A replay repeats the recorded launches on the recorded tensors, and runs none of the step's Python.

    If `strict`, it first traces the step again, and refuses if any launch would now differ.
    """

    def __init__(self, device, graphs, *, strict=True):
        self.device = device
        self._graphs = graphs
        self._strict = strict

    def __call__(self, step):
        Trace(step)  # the first run, which fills lazy attributes
        trace = Trace(step)
        self._graphs.append(trace)
        trace.replays = 0
        mark_on_device(trace.outputs)
        return Graph(trace.outputs, partial(self._replay, step, trace))

    def _replay(self, step, trace):
        with unobserved():
            if self._strict and trace.replays:
                for then, now in zip(trace.launches, Trace(step).launches, strict=True):
                    if then[:2] != now[:2]:
                        raise NotCapturableError(f"the arguments of {then.name} changed between replays")
            for launch in trace.launches:
                launch.run()
        trace.replays += 1


def launch(kernel, *args, **kwargs):
    """In place of `InterpretedFunction.run`."""
    with unobserved():
        mark_on_device(args)
        if Trace.current:
            Trace.current.add(kernel.__name__, (args, kwargs), partial(interpret, kernel, *args, **kwargs))
        else:
            interpret(kernel, *args, **kwargs)


class HostWaits(TorchFunctionMode):
    """Lists the calls that would wait for a GPU. A tensor counts as being there if it derives from a kernel's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        on_device = any(hasattr(each.untyped_storage(), "on_device") for each in tensors_in((args, kwargs)))
        result = func(*args, **kwargs)
        blocking_upload = name == "new_tensor" or (name in ("tensor", "as_tensor") and "device" in kwargs)
        if blocking_upload or (on_device and name in READS):
            self.calls.append(name)
            return result.clone() if name == "cpu" else result
        if on_device:
            mark_on_device(result)
        return result
