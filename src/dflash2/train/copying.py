"""An auxiliary loss that teaches attention to find the place in the context that draft tokens can be copied from.

Cross-entropy alone is slow to form such induction heads: attending to the right place lowers no loss until the values
carry the token on, and the values get no gradient until attention finds the place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.train.blocks import Blocks


def copy_sources(tokens: Tensor, context: Tensor) -> Tensor:
    """[blocks, drafts, context]: true where the block's tokens, from its anchor to that draft, end in the context."""
    same = tokens[:, :, None] == context
    for row in range(1, same.shape[1]):
        same[:, row] &= F.pad(same[:, row - 1, :-1], (1, 0))
    return same[:, 1:]


def copying_score(blocks: Blocks, attention: list[list[Tensor]], weights: Tensor) -> Tensor:
    """The log of the attention that each layer's first KV head puts on the sources. `weights` is [blocks, drafts]."""
    sequences = blocks.tokens.split(list(map(len, blocks.positions)))
    sources = [copy_sources(*pair) for pair in zip(sequences, blocks.context_tokens, strict=True)]
    total = weights.new_zeros(())
    for layer, by_sequence in enumerate(attention):
        if layer:
            rows = slice(-weights.shape[1], None)
            drafts = slice(None)
        else:  # all rows but the anchor's are still bare mask tokens, so the anchor looks for the first draft token
            rows = drafts = slice(1)
        first_head = [each[:, rows] for each in by_sequence]
        mass = torch.cat([(head * source[:, drafts]).sum(-1) for head, source in zip(first_head, sources, strict=True)])
        # A draft token with no visible source has no attention mass on one, and adds nothing to the loss.
        total = total + ((mass + 1e-4).log() * (mass > 0) * weights[:, drafts]).sum()
    return total / len(attention)
