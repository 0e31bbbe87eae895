"""`Ops.capture` as CUDA graphs. Launching a pass's hundreds of kernels from Python takes longer than running them.

Kernels read the requests, their trees and their block tables from a `Batch` on the device. So a graph depends only on
its number of rows, and one of 16 rows serves a tree of 16, two chains of 8 and 16 plain requests alike.
"""

import gc
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.base import Function
from dflash2.backends.cuda.ops import TritonOps
from dflash2.core import Capabilities

# The first axis is padded to one of these. A larger pass takes long enough to hide its launches, and is not captured.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640)
_CAPTURING = threading.Lock()  # all models on a device capture on one stream

Step = Callable[[], Sequence[Tensor]]


class GraphedOps(TritonOps):
    capabilities = Capabilities(asynchronous=True, graphs=True)

    def capture(self, function: Function) -> Function:
        return GraphedFunction(function, Recorder(self.device))


class Graph(NamedTuple):
    outputs: Sequence[Tensor]
    replay: Callable[[], object]


class Recorder:
    """Makes CUDA graphs that share their memory, so a replay may overwrite the outputs of any of them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, step: Step) -> Graph:
        """`step` must be safe to run twice. A first run compiles its kernels and gives cuBLAS its workspace."""
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(self.device)
        stream = _capture_stream(self.device)
        # `torch.cuda.graph` would empty the allocator's cache each time, in the middle of someone's reply.
        with _CAPTURING, torch.cuda.stream(stream):
            stream.wait_stream(current)
            collecting = gc.isenabled()
            try:
                step()
                gc.disable()  # freeing another graph during a capture is an error
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = step()
                finally:
                    graph.capture_end()
            finally:
                current.wait_stream(stream)
                if collecting:
                    gc.enable()
        return Graph(outputs, graph.replay)

    @cached_property
    def _pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()


class GraphedFunction:
    """`function`, captured for each bucket when that is first needed. Padding rows hold zeros or earlier inputs."""

    def __init__(self, function: Function, record: Recorder) -> None:
        self._function = function
        self._record = record
        self._buckets: dict[int, tuple[list[Tensor], Graph]] = {}

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        count = len(inputs[0])
        size = next((size for size in BUCKETS if size >= count), None)
        with torch.accelerator.device_index(self._record.device.index):
            if size is None:
                return self._function(*inputs)
            buffers, graph = self._buckets.get(size) or ([x.new_zeros(size, *x.shape[1:]) for x in inputs], None)
            for buffer, given in zip(buffers, inputs, strict=True):
                buffer[:count] = given
            if graph is None:
                graph = self._record(partial(self._function, *buffers))
                self._buckets[size] = buffers, graph
            graph.replay()
        return [output[:count] for output in graph.outputs]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. There is one other, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
