"""The drafter on everyday prompts, with its target layers as configured and shifted by one.

This control tells a broken drafter from text that is hard to draft.
"""

from dataclasses import dataclass, replace
from statistics import fmean

import torch

from dflash2.api.prompt_files.prompts import user_turns
from dflash2.config.options import SamplingParams
from dflash2.measure.analysis.recall import Record, acceptance, new_text_hits, transcribe
from dflash2.runner.runner import Runner
from dflash2.speculation.proposers.network import NetworkProposer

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
    """The fields are stored keys."""

    shift: int  # added to the index of each target layer that the drafter reads
    acceptance: float
    new_text_recall: float


def controls(runner: Runner, proposer: NetworkProposer) -> list[Control]:
    """The control with the configured layers comes first. There are none if the model gives no replies."""
    target = runner.target
    taps = proposer.taps
    shifts = [shift for shift in (0, -1, 1) if all(0 <= tap + shift < target.layer_count for tap in taps)]
    layers = tuple(sorted({tap + shift for tap in taps for shift in shifts}))
    prompts = [runner.prompt(conversation) for conversation in EVERYDAY]
    records: dict[int, list[Record]] = {shift: [] for shift in shifts}
    for prompt, reply in zip(prompts, runner.generate(prompts, _GREEDY), strict=True):
        if len(reply.token_ids) > 1:
            transcript = transcribe(target, prompt.tokens, reply.token_ids, layers)
            states = dict(zip(layers, transcript.features.chunk(len(layers), 1), strict=True))
            for shift in shifts:
                shifted = replace(transcript, features=torch.cat([states[tap + shift] for tap in taps], 1))
                records[shift] += Record.of(proposer, [shifted], _GREEDY)
    return [
        Control(shift, acceptance(records[shift]), fmean(new_text_hits(records[shift]) or [0]))
        for shift in shifts
        if records[shift]
    ]
