"""Choose the device, the dtype and the backend."""

import os
import re
from functools import cache
from importlib import import_module

import torch

from dflash2.backends.base import Ops
from dflash2.backends.eager.ops import EagerOps
from dflash2.errors import DFlash2Error, first_line, notices
from dflash2.util.system import memory_limit
from dflash2.util.threads import use_one_thread_after_fork

KERNELS_VARIABLE = "DFLASH2_KERNELS"


def choose_device(name: str, *, native: bool = True) -> torch.device:
    """The device called `name`. `native` says whether the model can run on the native CPU kernels.

    "auto" takes CUDA if there is one. On a Mac it prefers those kernels to Metal, since they are exact and tested.
    """
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        if present["cuda"] and (problem := _undriven(torch.cuda.current_device())):
            _warn_once(f"{problem} Until then the CPU runs the model.")
            del present["cuda"]
        if present["mps"] and native and _has_native_kernels():
            del present["mps"]
        name = next(kind for kind, available in present.items() if available)
    device = torch.device(name)
    if not present[device.type]:
        cpu_build = device.type == "cuda" and not torch.backends.cuda.is_built()
        other = ", or replace this CPU-only torch with a build for CUDA or ROCm" if cpu_build else ""
        raise DFlash2Error(
            f"torch {torch.__version__} finds no {device.type} device here. Use device cpu or auto{other}."
        )
    if device.type == "cuda":
        if device.index and device.index >= (count := torch.cuda.device_count()):
            raise DFlash2Error(f"There is no {name}: torch finds cuda:0 to cuda:{count - 1}. Name one of those.")
        if problem := _undriven(torch.cuda.current_device() if device.index is None else device.index):
            raise DFlash2Error(f"{problem} Or use device cpu.")
        if device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are
        # Torch prefers cuDNN's attention on Hopper, which builds a new plan for every context length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _undriven(index: int) -> str | None:
    """Why this build of torch has no code for a card, if it has none. It would find the card all the same."""
    card = torch.cuda.get_device_properties(index)
    built = torch.cuda.get_arch_list()
    if torch.version.hip:
        own = card.gcnArchName.partition(":")[0]
        driven = own in built or any("generic" in each for each in built)
    else:
        own = f"sm_{card.major}{card.minor}"
        # Machine code runs on later cards of its own major version, and PTX (compute_) on all later ones.
        found = (re.match(r"(sm|compute)_(\d+)(\d)", each) for each in built)
        older = [each for each in found if each and (int(each[2]), int(each[3])) <= (card.major, card.minor)]
        driven = any(each[1] == "compute" or int(each[2]) == card.major for each in older)
    if driven or not built:
        return None
    return (
        f"torch {torch.__version__} cannot drive the {card.name} ({own}), since it is built for {', '.join(built)}. "
        "Install a build of torch for that card."
    )


@cache
def _warn_once(message: str) -> None:
    notices.warning("%s", message)


def has_bfloat16(device: torch.device) -> bool:
    """NVIDIA's cards have it from Ampere on."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def choose_dtype(device: torch.device, stored: torch.dtype | None, size: int) -> torch.dtype:
    """The dtype in which the eager backend runs a model whose weights take `size` bytes in the `stored` dtype.

    On a CPU that is float32 if it fits. Half precision is often slower there, and its rounding can change the top
    token when two logits are close. A card without bfloat16 takes float16.
    """
    if stored is None or (device.type == "cpu" and size * 4 / stored.itemsize < 0.6 * memory_limit(device)):
        return torch.float32
    return torch.float16 if stored == torch.bfloat16 and device.type == "cuda" and not has_bfloat16(device) else stored


def choose_kv_dtype(name: str, dtype: torch.dtype) -> torch.dtype | None:
    """What `kv_cache_dtype` means for a model that torch would run in `dtype`. None is the type of its activations."""
    if name != "auto":
        return {"float16": torch.float16, "float32": torch.float32}[name]
    return torch.float16 if dtype.itemsize > 2 else None


def choose_ops(
    device: torch.device,
    dtype: torch.dtype,
    *,
    int8: bool = False,
    kv_dtype: torch.dtype | None = None,
    graphs: bool = True,
) -> Ops:
    """The fastest kernels that the device runs, or else the eager backend. That one ignores `int8`.

    Without `graphs`, CUDA gets the eager backend.
    """
    use_one_thread_after_fork()
    wanted = os.environ.get(KERNELS_VARIABLE)
    if graphs and (wanted == "triton" or (device.type == "cuda" and wanted != "torch")):
        try:
            from dflash2.backends.cuda.graph import GraphedOps

            return GraphedOps(device, dtype, kv_dtype, int8=int8)
        except Exception as error:
            fall_back(f"The fast CUDA path needs a working Triton ({first_line(error)})")
    if device.type != "cpu" or wanted in ("torch", "triton"):
        return EagerOps(device, dtype, kv_dtype)
    try:
        from dflash2.backends.cpu.ops import NativeOps, instruction_sets
    except ImportError as error:
        _warn_once(
            f"The native kernels are not installed ({first_line(error).partition(' (')[0]}), so this runs on slower "
            "torch ops. To get them, install a C++ compiler and reinstall dflash2."
        )
        return EagerOps(device, dtype, kv_dtype)
    names = list(instruction_sets())
    if wanted and wanted not in names:
        raise DFlash2Error(f"{KERNELS_VARIABLE} is {wanted!r}. This machine can run: {', '.join(names)}, torch.")
    return NativeOps(wanted or names[0], int8=int8, kv_dtype=kv_dtype)


def torch_ops(
    device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, kv_dtype: torch.dtype | None = None
) -> Ops:
    """The eager backend, for a reference to compare with, or for a module whose shapes alone are needed."""
    return EagerOps(device, dtype, kv_dtype)


def fall_back(reason: str) -> None:
    notices.warning("%s, so it runs on slower torch ops. %s=torch takes those at once.", reason, KERNELS_VARIABLE)


def _has_native_kernels() -> bool:
    """Whether the native CPU kernels are built, and not turned off."""
    try:
        import_module("dflash2.backends.cpu._kernels")
    except ImportError:
        return False
    return os.environ.get(KERNELS_VARIABLE) != "torch"
