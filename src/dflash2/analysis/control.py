"""The drafter on everyday prompts, as it is and with its taps moved. That tells a bad drafter from hard text."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch

from dflash2.analysis.recall import Record, acceptance, new_text_hits, transcribe
from dflash2.config.options import SamplingParams
from dflash2.data.prompts import user_turns
from dflash2.runner import Runner
from dflash2.speculation.drafters.base import LatticeProposer

EVERYDAY = [
    user_turns(text)
    for text in (
        "Why do leaves change colour in autumn?",
        "Write a short email to move a meeting to Friday.",
        "A train covers 180 km in 3 hours. How far does it go in 5 hours? Show your steps.",
        "Tom has 14 marbles and gives away half. He then buys 9 more. How many has he now?",
        "Write a Python function that counts the vowels in a string.",
        "What is the difference between a list and a tuple?",
    )
]
_GREEDY = SamplingParams(max_tokens=80)


@dataclass(frozen=True)
class Control:
    shift: int  # added to each of the drafter's taps
    acceptance: float
    new_text_recall: float


def controls(runner: Runner, proposer: LatticeProposer) -> list[Control]:
    """The unshifted one comes first. There are none if the model gives no replies."""
    target, taps = runner.loaded.target, proposer.taps
    shifts = [shift for shift in (0, -1, 1) if all(0 <= tap + shift < target.layer_count for tap in taps)]
    layers = tuple(sorted({tap + shift for tap in taps for shift in shifts}))
    prompts = [runner.prompt(each).tokens for each in EVERYDAY]
    records: dict[int, list[Record]] = {shift: [] for shift in shifts}
    for prompt, reply in zip(prompts, runner.generate(prompts, _GREEDY), strict=True):
        if len(reply.token_ids) > 1:
            transcript = transcribe(target, prompt, reply.token_ids, layers)
            states = dict(zip(layers, transcript.features.chunk(len(layers), 1), strict=True))
            for shift in shifts:
                shifted = replace(transcript, features=torch.cat([states[tap + shift] for tap in taps], 1))
                records[shift].append(Record.of(proposer, shifted, _GREEDY))
    return [Control(shift, acceptance(own), fmean(new_text_hits(own) or [0])) for shift, own in records.items() if own]
