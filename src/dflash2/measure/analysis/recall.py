"""A drafter on one reply: how many draft tokens would be accepted from every anchor, and where its attention goes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean
from typing import Self

import torch
from torch import Tensor

from dflash2.backends.segments import KV_BLOCK_SIZE, Segment
from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import Target, common_length
from dflash2.loader.drafter import LoadedDrafter
from dflash2.measure.bench.teacher_forcing import hidden_states
from dflash2.speculation.acceptance import Transcript, acceptance_length, simulate_chain
from dflash2.speculation.proposers.network import NetworkProposer

# Ways to choose among a position's candidates: the likeliest, the selector's, and the target's token if it is there.
RULES = ("top", "selector", "perfect")


def transcribe(target: Target, prompt: Sequence[int], reply: Sequence[int], taps: tuple[int, ...]) -> Transcript:
    tokens = [*prompt, *reply]
    return Transcript(torch.tensor(tokens), len(prompt), hidden_states(target, tokens[:-1], taps))


@dataclass(frozen=True)
class Record:
    """One reply. Each list has an entry for every anchor."""

    start: int  # the first anchor's position
    accepted: dict[str, list[int]]  # by rule, the number of accepted draft tokens
    new: list[bool]  # whether the bigram that starts at the anchor is new in the text, so that it cannot be copied

    @classmethod
    def of(cls, proposer: NetworkProposer, transcripts: Sequence[Transcript], params: SamplingParams) -> list[Self]:
        """The replies run as one batch."""
        records = [cls(each.reply_start, {rule: [] for rule in RULES}, _new_bigrams(each)) for each in transcripts]
        for index, candidates, truth, selected in simulate_chain(proposer, transcripts, params, every_anchor=True):
            rows = candidates.tokens.tolist() if candidates else []
            is_candidate = (token in row for token, row in zip(truth, rows, strict=False))
            accepted = records[index].accepted
            accepted["top"].append(common_length([row[0] for row in rows], truth))
            accepted["selector"].append(selected)
            accepted["perfect"].append(sum(takewhile(bool, is_candidate)))
        return records

    def passes(self, rule: str = "selector") -> Iterator[tuple[int, int]]:
        """For each pass that `chain` would run, its context length and the number of tokens that it generates."""
        anchors = len(self.new)
        anchor = 0
        while anchor < anchors:
            tokens = min(1 + self.accepted[rule][anchor], anchors - anchor)
            yield self.start + anchor, tokens
            anchor += tokens


def _new_bigrams(transcript: Transcript) -> list[bool]:
    first_seen: dict[tuple[int, int], int] = {}
    bigrams = pairwise(transcript.tokens.tolist())
    new = [first_seen.setdefault(bigram, position) == position for position, bigram in enumerate(bigrams)]
    return new[transcript.reply_start :]


def acceptance(records: Sequence[Record], rule: str = "selector") -> float:
    return acceptance_length((len(record.new), len(list(record.passes(rule)))) for record in records)


def recall(records: Sequence[Record], rule: str, position: int) -> float | None:
    """The acceptance rate of the draft token at `position`, counted from 1, when those before it were accepted."""
    # Near a reply's end, there is no token at that position to compare with.
    counts = [count for each in records for count in each.accepted[rule][: max(0, len(each.new) - position + 1)]]
    hits = [count >= position for count in counts if count >= position - 1]
    return fmean(hits) if hits else None


def new_text_hits(records: Sequence[Record], contexts: range = range(1 << 62)) -> list[bool]:
    """Whether the first draft token was accepted, wherever the text was new. A reply that loops cannot inflate this."""
    return [
        count > 0
        for record in records
        for context, (count, new) in enumerate(zip(record.accepted["selector"], record.new, strict=True), record.start)
        if new and context in contexts
    ]


_ANCHORS_PER_REPLY = 8


@torch.inference_mode()
def block_shares(drafter: LoadedDrafter, transcript: Transcript) -> Tensor:
    """[layers, heads]: the share of attention that stays in the draft block, over the rows that yield draft tokens.

    No attention kernel returns its weights. So attention also runs on a second KV cache, with the same keys, whose
    values are zero for the context and one for the block. Its output is then the block's share of the weights.
    """
    model = drafter.model
    ops = model.ops
    config = model.config
    context_rows = len(transcript.features)
    real_cache = ops.cache(config.backbone.attention_layers)
    indicator_cache = ops.cache(config.backbone.attention_layers)
    blocks = range((context_rows + config.block_size) // KV_BLOCK_SIZE + 1)
    shares = torch.zeros(len(config.backbone.layers), config.attention.num_heads, device=ops.device)

    def plan(start: int, rows: int) -> Tensor:
        segments = [Segment(0, rows, blocks=blocks, start=start)]
        indicator_cache.plan(segments)
        return real_cache.plan(segments)

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        in_block = indicator_cache(layer, queries, keys, torch.ones_like(values), sinks)
        shares[layer] += in_block[0, config.head.first_row :, :, 0].mean(0)
        return real_cache(layer, queries, keys, values, sinks)

    for layer, (keys, values) in enumerate(model.context(ops.cast(transcript.features), plan(0, context_rows))):
        real_cache.store(layer, keys, values)
        indicator_cache.store(layer, keys, torch.zeros_like(values))

    # The last anchor comes first, since a block overwrites the KV cache from its anchor on.
    anchors = range(context_rows - 1, transcript.reply_start - 1, -max(1, transcript.anchors // _ANCHORS_PER_REPLY))
    for anchor in anchors:
        block, tokens = model.blocks(drafter.embedding, [int(transcript.tokens[anchor])])
        model(block, plan(anchor, config.block_size)[None], attend, tokens)
    return shares.cpu() / len(anchors)
