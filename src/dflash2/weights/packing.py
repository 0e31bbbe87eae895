"""Where the blocks of a file keep their codes, so that a backend can unpack them itself, on all its threads."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]


class BitField(NamedTuple):
    """`size` bytes from `offset` in a block, which hold `width` bits of each code. `unpack_runs` explains `span`."""

    offset: int = 0
    size: int = 0
    width: int = 1
    span: int = 1

    def unpack(self, blocks: Tensor) -> Tensor:
        runs = blocks[..., self.offset : self.offset + self.size].unflatten(-1, (-1, 1, self.span))
        shifts = torch.arange(0, 8, self.width, dtype=torch.uint8, device=blocks.device)
        return (runs >> shifts[:, None]).flatten(1).bitwise_and_(2**self.width - 1)


class Packing(NamedTuple):
    block_bytes: int
    low: BitField
    high: BitField = BitField()  # the bits above those, if the codes have more

    def unpack(self, rows: Tensor) -> Tensor:
        """[rows, inputs] codes, from the [rows, row bytes] of a file, on their device."""
        blocks = rows.reshape(len(rows), -1, self.block_bytes)
        codes = self.low.unpack(blocks)
        if self.high.size:
            codes |= self.high.unpack(blocks) * 2**self.low.width
        return codes


def unpack_runs(packed: Bytes, width: int, span: int) -> Bytes:
    """The `width`-bit numbers in [rows, blocks, bytes].

    Each run of `span` bytes holds `span` consecutive numbers in its lowest bits, the next `span` in the bits above
    those, and so on.
    """
    rows, blocks, size = packed.shape
    # NumPy is slow on short axes and on fresh memory, so a field is copied as one item,
    # each run is repeated for every number in a byte, and whole rows are shifted in place.
    runs = np.ascontiguousarray(packed.view(f"V{size}")).view(np.uint8).reshape(-1, span)
    if width == span == 1:
        return np.unpackbits(runs, bitorder="little").reshape(rows, blocks, -1)
    numbers = runs.repeat(8 // width, axis=0).reshape(rows, -1)
    words = numbers.view(f"<u{min(span, 8)}")
    shifts = np.arange(0, 8, width, dtype=words.dtype).repeat(span // words.itemsize)
    words >>= np.tile(shifts, words.shape[1] // len(shifts))
    numbers &= 2**width - 1
    return numbers.reshape(rows, blocks, -1)
