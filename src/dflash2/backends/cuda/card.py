"""What the kernels' launches depend on in the card that Triton compiles for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from triton.language.target_info import current_target

_REGISTERS = 1 << 16  # of a processor, on every NVIDIA card
_AMD_SHARED_BYTES = 1 << 16
_RESERVED_SHARED_BYTES = 1024  # for each program


@dataclass(frozen=True)
class Card:
    """The defaults are for Triton's interpreter."""

    processors: int = 4  # streaming multiprocessors
    shared_bytes: int = 1 << 17  # of one processor
    capability: int = 0  # CUDA's compute capability, such as 86. It is 0 on AMD

    def step(self, dtype: torch.dtype) -> int:
        """The inputs that one product may take, unless tensor cores of Ampere or later do it in half precision.

        Triton does not use Turing's tensor cores, and a longer product without them would not fit in registers.
        """
        return 64 if dtype.itemsize == 2 and not self.capability else 32

    def resident_programs(self, kernel: Any) -> int:
        """How many programs of a compiled kernel the card runs at once."""
        if kernel is None:  # the interpreter compiles nothing
            return self.processors
        if not self.capability:
            return self.processors * max(1, min(4, self.shared_bytes // max(1, kernel.metadata.shared)))
        kernel._init_handles()  # which counts its registers
        by_registers = _REGISTERS // (32 * kernel.metadata.num_warps * -(-kernel.n_regs // 8) * 8)
        by_memory = self.shared_bytes // (kernel.metadata.shared + _RESERVED_SHARED_BYTES)
        return self.processors * max(1, min(by_registers, by_memory, 8))


@cache
def card() -> Card:
    if (target := current_target()) is None:
        return Card()
    properties = torch.cuda.get_device_properties()
    if target.backend != "cuda":
        return Card(properties.multi_processor_count, _AMD_SHARED_BYTES)
    return Card(properties.multi_processor_count, properties.shared_memory_per_multiprocessor, target.arch)


def launch_options() -> dict[str, bool]:
    """With these, a kernel may start early, as kernels/card.py describes."""
    return {"launch_pdl": True} if card().capability >= 90 else {}


def launch(kernel: Any, *grid: int) -> Callable[..., object]:
    return partial(kernel[grid], **launch_options())
