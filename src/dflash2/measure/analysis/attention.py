"""The share of a drafter's attention that goes to its own block, and not to the context."""

import torch
from torch import Tensor

from dflash2.engine.contracts import BLOCK_SIZE, Segment
from dflash2.loader.drafter import LoadedDrafter
from dflash2.speculation.acceptance import Transcript
from dflash2.speculation.proposers.dflash import embed_blocks

_ANCHORS_PER_REPLY = 8


@torch.inference_mode()
def block_shares(drafter: LoadedDrafter, transcript: Transcript) -> Tensor:
    """[layers, heads]: a mean over the block's rows that yield draft tokens.

    No attention kernel returns its weights. So attention also runs on a second KV cache, with the same keys, whose
    values are zero for the context and one for the block. Its output is then the block's share of the weights.
    """
    model = drafter.model
    ops = model.ops
    config = model.config
    context_rows = len(transcript.features)
    real_cache = ops.cache(config.backbone)
    indicator_cache = ops.cache(config.backbone)
    blocks = range((context_rows + config.block_size) // BLOCK_SIZE + 1)
    shares = torch.zeros(len(config.backbone.layers), config.backbone.num_heads, device=ops.device)

    def plan(start: int, rows: int) -> Tensor:
        segments = [Segment(0, rows, blocks=blocks, start=start)]
        indicator_cache.plan(segments)
        return real_cache.plan(segments)

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        in_block = indicator_cache(layer, queries, keys, torch.ones_like(values))
        shares[layer] += in_block[0, config.first_row :, :, 0].mean(0)
        return real_cache(layer, queries, keys, values)

    for layer, (keys, values) in enumerate(model.context(ops.cast(transcript.features), plan(0, context_rows))):
        real_cache.store(layer, keys, values)
        indicator_cache.store(layer, keys, torch.zeros_like(values))

    # The last anchor comes first, since a block overwrites the KV cache from its anchor on.
    anchors = range(context_rows - 1, transcript.reply_start - 1, -max(1, transcript.anchors // _ANCHORS_PER_REPLY))
    for anchor in anchors:
        block = embed_blocks(model, drafter.embedding, [int(transcript.tokens[anchor])])
        model(block, plan(anchor, config.block_size)[None], attend)
    return shares.cpu() / len(anchors)
