"""A forward pass, as backends see it: the rows of each request, and where their KV cache is."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

KV_BLOCK_SIZE = 32  # the tokens in a block of the KV cache

State = Any  # what a target keeps for a request beside its KV blocks, such as a recurrent state


def blocks_for(tokens: int) -> int:
    return -(-tokens // KV_BLOCK_SIZE)


class Segment(NamedTuple):
    """One request's rows in a forward pass: a prefill chunk, or a draft tree to verify."""

    slot: int
    rows: int
    parents: Sequence[int] | None = None  # in a tree, each row's parent row, which comes before it; the root's is -1
    tokens: Sequence[int] = ()  # empty where the rows are hidden states, as in a drafter
    blocks: Sequence[int] = ()  # the request's block table, which must cover these rows
    start: int = 0  # the tokens that are in the KV cache already

    @classmethod
    def of(cls, slot: int, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Self:
        return cls(slot, len(tokens), parents, tokens)

    @property
    def used_blocks(self) -> Sequence[int]:
        """The blocks that hold its context and its rows."""
        return self.blocks[: blocks_for(self.start + self.rows)]


class TargetOutput(NamedTuple):
    """What a forward pass yields for one segment."""

    logits: Tensor  # [rows, vocab]; for prefill, the last row only. Valid until the next pass
    features: Tensor | None  # [rows, taps * hidden]: the hidden states of the tapped layers, if any


def depths(segment: Segment) -> Sequence[int]:
    """Each row's distance from the segment's first. Kernels follow `parents` unchecked, so they are checked here."""
    if segment.parents is None:
        return range(segment.rows)
    if len(segment.parents) != segment.rows or segment.parents[0] != -1:
        raise ValueError(f"{list(segment.parents)} are not the parents of a tree of {segment.rows} rows.")
    depths = [0]
    for row, parent in enumerate(segment.parents[1:], 1):
        if not 0 <= parent < row:
            raise ValueError(f"Row {row} of a tree has parent {parent}, which is not a row before it.")
        depths.append(depths[parent] + 1)
    return depths


def tree_mask(parents: Sequence[int]) -> Tensor:
    """[rows, rows]: true for each row's ancestors in a draft tree, and for the row itself."""
    mask = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            mask[row] |= mask[parent]
    return torch.from_numpy(mask)


def check_path(rows: Sequence[int], limit: int) -> None:
    """Kernels index memory with a committed path, so its rows must all lie below `limit`."""
    if min(rows) < 0 or max(rows) >= limit or len(rows) > limit:
        raise ValueError(f"{list(rows)} is no path through at most {limit} rows.")
