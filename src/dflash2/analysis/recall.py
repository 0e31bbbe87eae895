"""How far a drafter's guesses hold, from every anchor of a reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean
from typing import Self

import torch

from dflash2.bench.teacher_forcing import read
from dflash2.config.options import SamplingParams
from dflash2.core import Target, common_length
from dflash2.speculation.drafters.base import LatticeProposer
from dflash2.speculation.replay import Transcript, replay

# Ways to choose among a position's candidates: the first, the drafter's own walk, and the right one if it is there.
RULES = ("top", "selector", "perfect")


def transcribe(target: Target, prompt: Sequence[int], reply: Sequence[int], taps: tuple[int, ...]) -> Transcript:
    tokens = [*prompt, *reply]
    features = [output.features for output, _ in read(target, tokens[:-1], taps=taps) if output.features is not None]
    return Transcript(torch.tensor(tokens), len(prompt), torch.cat(features))


@dataclass(frozen=True)
class Record:
    """One reply. Each list has an entry for every anchor."""

    start: int  # the first anchor's position
    accepted: dict[str, list[int]]  # by rule, the drafts that were right in a row
    new: list[bool]  # the anchor and its successor had not stood together before, so copying cannot tell

    @classmethod
    def of(cls, proposer: LatticeProposer, transcript: Transcript, params: SamplingParams) -> Self:
        accepted: dict[str, list[int]] = {rule: [] for rule in RULES}
        for _, paths, truth, walked in replay(proposer, [transcript], params, every_anchor=True):
            rows = paths.candidates.tolist() if paths else []
            offered = (token in row for token, row in zip(truth, rows, strict=False))
            accepted["top"].append(common_length([row[0] for row in rows], truth))
            accepted["selector"].append(walked)
            accepted["perfect"].append(sum(takewhile(bool, offered)))
        first_at: dict[tuple[int, int], int] = {}
        new = [first_at.setdefault(loaded, at) == at for at, loaded in enumerate(pairwise(transcript.tokens.tolist()))]
        return cls(transcript.reply_start, accepted, new[transcript.reply_start :])

    def passes(self, rule: str = "selector") -> Iterator[tuple[int, int]]:
        """The context and the yield of each pass that `chain` would take."""
        anchor, anchors = 0, len(self.new)
        while anchor < anchors:
            tokens = min(1 + self.accepted[rule][anchor], anchors - anchor)
            yield self.start + anchor, tokens
            anchor += tokens

    def acceptance(self, rule: str = "selector") -> float:
        return fmean(tokens for _, tokens in self.passes(rule))


def acceptance(records: Sequence[Record], rule: str = "selector") -> float:
    return fmean(record.acceptance(rule) for record in records)


def recall(records: Sequence[Record], rule: str, position: int) -> float | None:
    """How often the draft at `position`, counted from 1, is right when those before it were."""
    runs = [run for each in records for run in each.accepted[rule][: max(0, len(each.new) - position + 1)]]
    tried = [run >= position for run in runs if run >= position - 1]
    return fmean(tried) if tried else None


def new_text_hits(records: Sequence[Record], contexts: range = range(1 << 62)) -> list[bool]:
    """Whether the first draft was right, wherever the text was new. A reply that loops cannot flatter this."""
    return [
        run > 0
        for record in records
        for context, (run, new) in enumerate(zip(record.accepted["selector"], record.new, strict=True), record.start)
        if new and context in contexts
    ]
