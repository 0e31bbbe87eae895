"""Copies from the host to a device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(data: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """`data` on the device. On CUDA this does not wait for queued kernels, as `torch.tensor(data, device=...)` does."""
    tensor = data if isinstance(data, Tensor) else torch.from_numpy(np.asarray(data))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)
