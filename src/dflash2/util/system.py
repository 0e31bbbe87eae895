"""The machine and this process: hardware, memory limits and memory use."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from dflash2.errors import FitError

_CPU_INFO = Path("/proc/cpuinfo")
# Only CUDA's allocator has an error type of its own.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED")
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit(device: torch.device) -> float:
    """In bytes: a GPU's free memory, or for the CPU the physical memory, capped by the container's limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    physical = psutil.virtual_memory().total
    container_limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([physical, *(int(limit) for limit in container_limits if limit.isdecimal())])


def explained(error: Exception) -> Exception:
    """A `FitError` in place of any library's way to say that memory ran out. Other errors come back as they are."""
    by_message = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    if not (by_message or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return error
    return FitError(
        "The device ran out of memory. Close other programs that use it, shorten the context, run fewer requests at "
        "once, or take a smaller copy of the model."
    )


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if (clearer := explained(error)) is error:
            raise
        raise clearer from None


def trim_heap() -> None:
    """Release the tens of megabytes of freed heap that glibc keeps after loading. Other C libraries lack the call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory. By default it returns large blocks, and faulting them in anew slows training."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at its maximum


def describe(device: torch.device) -> dict[str, object]:
    """The hardware, as benchmark results and reports record it."""
    model = re.search(r"model name\s*: (.*)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else None
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": torch.__version__,
    }


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """The process's peak resident set size, loading included."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # psutil has the peak on Windows only

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_device_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
