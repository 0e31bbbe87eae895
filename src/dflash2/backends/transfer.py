"""Copies from the host to a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def upload(data: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """`data` on the device. On CUDA this does not wait for queued kernels, as `torch.tensor(data, device=...)` does."""
    tensor = data if isinstance(data, Tensor) else torch.from_numpy(np.asarray(data))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def upload_to(destination: Tensor, data: NDArray[Any]) -> None:
    """Like `upload`, into a tensor that exists."""
    tensor = torch.from_numpy(data)
    destination.copy_(tensor.pin_memory() if destination.is_cuda else tensor, non_blocking=True)


def upload_keys(keys: Sequence[int], device: torch.device) -> Tensor:
    """Unsigned 64-bit keys of noise, as the int64 with the same bits."""
    return upload(np.array(keys, np.uint64).view(np.int64), device)


def indexed(device: torch.device | str) -> torch.device:
    """With its CUDA device's number, since the current device differs between threads."""
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
