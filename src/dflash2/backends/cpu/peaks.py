"""Measure the memory bandwidth and the int8 throughput of the kernels' threads (csrc/kernels/probe.h)."""

import time

import torch

from dflash2.backends.base import Peaks
from dflash2.backends.cpu import _kernels
from dflash2.backends.cpu.arena import Arena
from dflash2.backends.cpu.graph import Launcher, address

_MOST_BYTES = 1 << 30  # more than any processor caches
_ROWS_PER_THREAD = 4096  # of arithmetic, which take about 20 ms


class PeakMeter:
    """It reads as many bytes as a pass does, so that the caches help both alike."""

    def __init__(self, launch: Launcher, size: int) -> None:
        self._launch = launch
        self._rows = max(1, min(size, _MOST_BYTES) // _kernels.PROBE_SIZE)
        self._memory = Arena().zeros((self._rows, _kernels.PROBE_SIZE), torch.uint8).fill_(1)

    def __call__(self) -> Peaks:
        reading = self._rate(self._rows, self._memory.data_ptr())
        return Peaks(reading, self._rate(_ROWS_PER_THREAD * torch.get_num_threads(), 0))

    def _rate(self, rows: int, memory: int) -> float:
        out = torch.empty(rows)
        started = time.perf_counter()
        self._launch("probe", [rows], memory, address(out))
        return rows * _kernels.PROBE_SIZE / (time.perf_counter() - started)
