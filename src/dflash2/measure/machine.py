"""The machine a benchmark ran on, and the memory it took."""

import os
import platform
import re
import sys
from pathlib import Path

import torch


def describe(device: torch.device) -> dict[str, object]:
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
    """The process's memory now, where the system tells."""
    return _status_bytes("VmRSS")


def peak_bytes() -> int | None:
    """The process's memory at its highest so far, loading included."""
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
