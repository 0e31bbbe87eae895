"""Tile sizes. They follow from shapes alone and are never autotuned, so a launch can be captured."""

import torch
import triton.language as tl

TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

_ELEMENTS_PER_PROGRAM = 2048  # of a kernel that does little with each


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """The length of a tile's axis that covers `size`: a power of two, and at least what a tensor core takes."""
    return max(16, 1 << (size - 1).bit_length())


def rows_per_program(width: int) -> int:
    return max(1, _ELEMENTS_PER_PROGRAM // padded(width))


def warps(elements: int) -> int:
    """Enough for each thread to hold few of a tile's elements."""
    return min(16, max(4, padded(elements) // 512))
