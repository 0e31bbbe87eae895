"""The share of a drafter's attention that stays inside its block, and so is not spent on the context."""

import torch
from torch import Tensor

from dflash2.core import Segment
from dflash2.loader.drafter import LoadedDrafter
from dflash2.speculation.drafters.dflash import embed_blocks
from dflash2.speculation.replay import Transcript

_ANCHORS = 8  # of each reply


@torch.inference_mode()
def block_shares(drafter: LoadedDrafter, transcript: Transcript) -> Tensor:
    """[layers, heads], a mean over the rows that draft.

    No kernel gives attention weights. But where the context's values are zero and the block's are one,
    attention's result is the share itself.
    """
    model, ops, config, rows = drafter.model, drafter.model.ops, drafter.model.config, len(transcript.features)
    real, marked = caches = [ops.cache(config.backbone) for _ in range(2)]

    def plan(count: int) -> Tensor:
        marked.plan([Segment(0, count)])
        return real.plan([Segment(0, count)])

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shares[layer] += marked(layer, queries, keys, torch.ones_like(values))[0, config.first_row :, :, 0].mean(0)
        return real(layer, queries, keys, values)

    for cache in caches:
        cache.open(0, rows + config.block_size)
    for layer, (keys, values) in enumerate(model.context(ops.cast(transcript.features), plan(rows))):
        real.store(layer, keys, values)
        marked.store(layer, keys, torch.zeros_like(values))
    for cache in caches:
        cache.commit(0, range(rows))

    shares = torch.zeros(len(config.backbone.layers), config.backbone.num_heads, device=ops.device)
    # The latest first, since a block overwrites the context from its anchor on.
    anchors = range(rows - 1, transcript.reply_start - 1, -max(1, transcript.anchors // _ANCHORS))
    for anchor in anchors:
        for cache in caches:
            cache.rewind(0, anchor, 0)
        block = embed_blocks(model, drafter.embedding, [int(transcript.tokens[anchor])])
        model(block, plan(config.block_size)[None], attend)
    return shares.cpu() / len(anchors)
