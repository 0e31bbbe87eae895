"""The machine and this process: hardware, memory limits and memory use."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import torch

from dflash2.errors import DFlash2Error

_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit(device: torch.device) -> float:
    """In bytes: a GPU's free memory, or for the CPU the physical memory, capped by the container's limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")
    container_limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([physical, *(int(limit) for limit in container_limits if limit.isdecimal())])


def check_fit(device: torch.device, model: float, drafter: float = 0) -> None:
    """Refuse a model and drafter whose weights, in bytes, exceed the device's memory."""
    limit = memory_limit(device)
    if model + drafter <= limit:
        return
    needs = f"its weights need {_gigabytes(model)}" + (f" and its drafter's {_gigabytes(drafter)}" if drafter else "")
    if model <= limit:
        fix = "Use strategy lookup, which needs no drafter"
    elif device.type == "cpu":
        fix = "Use a smaller model, or weights int8 if about half of the stored size would fit"
    else:
        fix = "Use a smaller model or device cpu, or export the drafter to an engine that spans several GPUs"
    raise DFlash2Error(f"The model does not fit: {needs}, and the {device.type} device has {_gigabytes(limit)}. {fix}.")


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"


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
    model = re.search(r"model name\s*: (.*)", _proc("cpuinfo"))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": torch.__version__,
    }


def resident_bytes() -> int | None:
    """The process's resident set size, or None where the system does not report it."""
    return _status_bytes("VmRSS")


def peak_bytes() -> int | None:
    """The process's peak resident set size, loading included."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _status_bytes("VmHWM")


def peak_device_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def _status_bytes(key: str) -> int | None:
    found = re.search(rf"{key}:\s*(\d+) kB", _proc("self/status"))
    return int(found[1]) * 1024 if found else None


def _proc(name: str) -> str:
    path = Path("/proc", name)
    return path.read_text() if path.exists() else ""
