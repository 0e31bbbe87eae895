"""Triton, made to compile for a card that is not there. Launches on meta tensors stop after compiling."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dflash2.backends.cuda import card

# For each card: Triton's target, its processors, and the shared memory that one program may take.
CARDS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 40, 64 << 10),
    "sm_86": (GPUTarget("cuda", 86, 32), 82, 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 << 10),
    "sm_120": (GPUTarget("cuda", 120, 32), 170, 99 << 10),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 48, 64 << 10),
    "gfx1151": (GPUTarget("hip", "gfx1151", 32), 20, 64 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 << 10),
}


def pretend(monkeypatch, name):
    """Returns the set of the kernels that have been launched."""
    assert not triton.knobs.runtime.interpret, "set TRITON_INTERPRET=0"
    target, processors, shared_memory = CARDS[name]
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda device: 0
    )
    properties = SimpleNamespace(multi_processor_count=processors, shared_memory_per_multiprocessor=shared_memory)
    kernels = set()

    def compile_only(kernel, grid):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        return lambda *args, **kwargs: kernels.add(kernel.warmup(*args, grid=grid, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    monkeypatch.setattr(card.Card, "resident_programs", lambda own, kernel: 2 * own.processors)
    card.card.cache_clear()
    return kernels
