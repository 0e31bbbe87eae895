"""Memory straight from the operating system: it costs nothing until touched, and is returned when dropped."""

import contextlib
import mmap

import torch
from torch import Tensor

_REGION = 1 << 28
_ALIGNMENT = 64


def _fresh_pages(size: int) -> Tensor:
    """`size` zero bytes. Huge pages save most TLB misses when they are streamed."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a Linux built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


class Arena:
    """Lays tensors end to end in huge pages, so that prefetching runs on from one matrix into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            self._free = _fresh_pages(max(size, _REGION))
        taken = self._free[:size]
        self._free = self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
