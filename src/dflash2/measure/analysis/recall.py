"""How many draft tokens would be accepted from every anchor of a reply, and the recall and acceptance that follow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean
from typing import Self

import torch

from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import Target, common_length
from dflash2.measure.bench.teacher_forcing import hidden_states
from dflash2.speculation.acceptance import Transcript, replay
from dflash2.speculation.proposers.network import LatticeProposer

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
    def of(cls, proposer: LatticeProposer, transcript: Transcript, params: SamplingParams) -> Self:
        accepted: dict[str, list[int]] = {rule: [] for rule in RULES}
        for _, paths, truth, selected in replay(proposer, [transcript], params, every_anchor=True):
            rows = paths.candidates.tolist() if paths else []
            is_candidate = (token in row for token, row in zip(truth, rows, strict=False))
            accepted["top"].append(common_length([row[0] for row in rows], truth))
            accepted["selector"].append(selected)
            accepted["perfect"].append(sum(takewhile(bool, is_candidate)))
        first_seen: dict[tuple[int, int], int] = {}
        bigrams = pairwise(transcript.tokens.tolist())
        new = [first_seen.setdefault(bigram, position) == position for position, bigram in enumerate(bigrams)]
        return cls(transcript.reply_start, accepted, new[transcript.reply_start :])

    def passes(self, rule: str = "selector") -> Iterator[tuple[int, int]]:
        """For each pass that `chain` would run, its context length and the number of tokens that it generates."""
        anchors = len(self.new)
        anchor = 0
        while anchor < anchors:
            tokens = min(1 + self.accepted[rule][anchor], anchors - anchor)
            yield self.start + anchor, tokens
            anchor += tokens

    def acceptance(self, rule: str = "selector") -> float:
        return fmean(tokens for _, tokens in self.passes(rule))


def acceptance(records: Sequence[Record], rule: str = "selector") -> float:
    return fmean(record.acceptance(rule) for record in records)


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
