"""Held-out acceptance length: the saved drafter runs as in decoding, against replies that were generated before."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import Target
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.speculation.acceptance import Transcript, replay


def acceptance_length(folder: Path, target: Target, replies: Sequence[Transcript], *, selector: bool = True) -> float:
    """What strategy `chain` would reach on these greedy replies, as a mean over them."""
    drafter = LoadedDrafter(DrafterFiles(folder), target)
    if not selector:
        drafter.model.candidate_selector = None
    passes = Counter(step.transcript for step in replay(drafter.proposer(published=True), replies, SamplingParams()))
    return fmean(reply.anchors / passes[index] for index, reply in enumerate(replies))
