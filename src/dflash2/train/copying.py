"""A second lesson for the drafter: where in the context its tokens could be copied from.

Left alone it is slow to learn this. Finding the place is of no use until its value is passed on, and the reverse.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.train.blocks import Blocks


def sources(tokens: Tensor, context: Tensor) -> Tensor:
    """[blocks, drafts, context rows]: where the context ran from a block's anchor to a draft, as the block does."""
    same = tokens[:, :, None] == context
    for row in range(1, same.shape[1]):
        same[:, row] &= F.pad(same[:, row - 1, :-1], (1, 0))
    return same[:, 1:]


def copying_score(blocks: Blocks, attention: list[list[Tensor]], weights: Tensor) -> Tensor:
    """The log of the attention that each layer's first key head gives to the sources, by [blocks, drafts] `weights`."""
    sequences = blocks.tokens.split(list(map(len, blocks.positions)))
    found = [sources(*pair) for pair in zip(sequences, blocks.context_tokens, strict=True)]
    total = weights.new_zeros(())
    for layer, heads in enumerate(attention):
        # In the first layer only the anchor knows what to look for, so it looks for the first draft.
        rows, drafts = (slice(-weights.shape[1], None), slice(None)) if layer else (slice(1), slice(1))
        given = [each[0, :, :, rows].mean(0) for each in heads]
        shares = torch.cat([(seen * source[:, drafts]).sum(-1) for seen, source in zip(given, found, strict=True)])
        # A draft with no source in sight has no share, and nothing to learn.
        total = total + ((shares + 1e-4).log() * (shares > 0) * weights[:, drafts]).sum()
    return total / len(attention)
