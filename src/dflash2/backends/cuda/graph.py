"""`Ops.capture` as CUDA graphs. Launching a pass's hundreds of kernels from Python takes longer than running them.

Kernels read the requests, their trees and their block tables from a `Batch` on the device. So a graph depends only on
its number of rows, and one of 16 rows serves a tree of 16, two chains of 8 and 16 plain requests alike.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.base import Capabilities, Function
from dflash2.backends.cuda.ops import TritonOps

# The first axis is padded to one of these. A larger pass takes long enough to hide its launches, and is not captured.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640)
_CAPTURING = threading.Lock()  # all models on a device capture on one stream

Step = Callable[[], Sequence[Tensor]]


class GraphedOps(TritonOps):
    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, kv_dtype: torch.dtype | None = None, *, int8: bool = False
    ) -> None:
        super().__init__(device, dtype, kv_dtype, int8=int8)
        self.capabilities = Capabilities(asynchronous=True, graphs=True)

    def capture(self, function: Function) -> Function:
        return GraphedFunction(function, GraphCapturer(self.device))


class Graph(NamedTuple):
    outputs: Sequence[Tensor]
    replay: Callable[[], object]


class GraphCapturer:
    """Makes CUDA graphs that share their memory, so a replay may overwrite the outputs of any of them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Later graphs join the first one's memory pool. Torch refuses the pool of a capture that failed.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Graph:
        """`step` must be safe to run twice. A first run compiles its kernels and starts cuBLAS."""
        step()
        graph = torch.cuda.CUDAGraph()
        with _ready_to_capture(self.device):
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                outputs = step()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return Graph(outputs, graph.replay)


class GraphedFunction:
    """`function`, captured for each bucket when that is first needed. Padding rows hold zeros or earlier inputs."""

    def __init__(self, function: Function, record: GraphCapturer) -> None:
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


@contextmanager
def _ready_to_capture(device: torch.device) -> Iterator[None]:
    """Run the capture on a stream of its own, since the default stream cannot be captured.

    cuBLAS keeps a workspace for each stream, and torch 2.13 frees it with any graph of that stream, while others still
    use it. With the workspaces cleared, a capture takes one from its own pool, which lives as long as the graph.
    """
    current = torch.cuda.current_stream(device)
    stream = _capture_stream(device)
    with _CAPTURING, torch.cuda.stream(stream):
        collecting = gc.isenabled()
        try:
            gc.disable()  # freeing another graph during a capture is an error
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()  # a capture can neither use the allocator's cache nor release it
            stream.wait_stream(current)
            yield
        finally:
            if collecting:
                gc.enable()
            torch._C._cuda_clearCublasWorkspaces()
            current.wait_stream(stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
