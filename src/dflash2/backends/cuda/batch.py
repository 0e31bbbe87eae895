"""How kernels learn what is in a forward pass, without its becoming part of their launch."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dflash2.backends.segments import Segment
from dflash2.backends.transfer import upload_to
from dflash2.errors import DFlash2Error

_CAPACITY = 1 << 20  # integers; block tables take one for each block
_TREE_ROWS = 64  # the bits of a tree mask


class Batch:
    """Integers on the device, at an address that never changes. So one CUDA graph serves any pass with as many rows.

    `data` begins with an entry for each field: its value, or for an array, where in `data` it begins. Kernels take
    the number of rows from here, and treat any further rows of their inputs as padding.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # or else it could be filled in inference mode only
            self.data = torch.zeros(_CAPACITY, dtype=torch.int64, device=device)

    def fill(self, fields: Sequence[int | ArrayLike]) -> None:
        """One copy, for which the host does not wait."""
        header = []
        arrays = []
        size = len(fields)
        for field in fields:
            header.append(field if isinstance(field, int) else size)
            if not isinstance(field, int):
                arrays.append(np.asarray(field, np.int64).ravel())
                size += arrays[-1].size
        if size > _CAPACITY:
            raise DFlash2Error("These requests hold too many tokens for one pass. Run fewer at once.")
        upload_to(self.data[:size], np.concatenate([header, *arrays]))


def is_chain(segment: Segment) -> bool:
    return all(parent == row - 1 for row, parent in enumerate(segment.parents or ()))


def tree_masks(segment: Segment) -> list[int]:
    """For each row, a bit for itself and for each of its ancestors. In a chain, of any length, all bits are set."""
    if not segment.parents or is_chain(segment):
        return [-1] * segment.rows
    if segment.rows > _TREE_ROWS:
        raise ValueError(f"A tree has at most {_TREE_ROWS} rows, not {segment.rows}.")
    masks = [1]
    for row, parent in enumerate(segment.parents[1:], 1):
        masks.append(masks[parent] | 1 << row)
    return np.array(masks, np.uint64).view(np.int64).tolist()


def check_rows(tensor: Tensor, planned: int, shape: Sequence[int]) -> int:
    """The rows of a [..., *shape] tensor, padding included. Kernels would read past the end of a smaller one."""
    rows = tensor.shape[: -len(shape)].numel()
    if list(tensor.shape[-len(shape) :]) != list(shape) or rows < planned:
        raise ValueError(f"A kernel needs at least {planned} rows of {list(shape)}, not {list(tensor.shape)}.")
    return rows
