"""How many threads the CPU runs. Torch's ops and our kernels share one OpenMP team, so they have one count."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

# A thread's share of each kernel must take longer than it takes the threads to meet after it.
_BYTES_PER_THREAD = 32e6
_ENOUGH_FOR_ANY_MODEL = 4
_CGROUP = Path("/sys/fs/cgroup")

_replaced: dict[int, int] = {}  # for the count that `use_threads` last set, the one that torch had


def use_threads(count: int | None, model_bytes: float = math.inf) -> None:
    """By default: torch's own count, which is of physical cores, unless the container or the model cannot use them."""
    current = torch.get_num_threads()
    most = _replaced.get(current, current)
    if count is None:
        worthwhile = max(_ENOUGH_FOR_ANY_MODEL, model_bytes / _BYTES_PER_THREAD)
        count = most if "OMP_NUM_THREADS" in os.environ else max(1, int(min(most, cpu_quota(), worthwhile)))
    if count != current:
        torch.set_num_threads(count)
        _replaced.clear()
        _replaced[count] = most


def cpu_quota(cgroup: Path = _CGROUP) -> float:
    """The cores that the container's CPU time amounts to, under cgroups version 2 or 1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


@cache  # register once
def use_one_thread_after_fork() -> None:
    """Keep a loaded model working in a forked child.

    OpenMP's worker threads do not survive a fork, and the child's first parallel region would wait for them for ever.
    On one thread, neither torch nor our kernels need a worker.
    """

    def in_child() -> None:
        _replaced.clear()
        torch.set_num_threads(1)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)
