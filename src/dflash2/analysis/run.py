"""A whole analysis, gathered in the form in which it is saved (docs/analysis.md)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import torch

from dflash2 import __version__, system
from dflash2.analysis.attention import block_shares
from dflash2.analysis.control import controls
from dflash2.analysis.cycle import cycles
from dflash2.analysis.diagnosis import diagnose
from dflash2.analysis.recall import RULES, Record, acceptance, new_text_hits, recall, transcribe
from dflash2.bench.clients import Strategy
from dflash2.bench.trials import run_trials, seeded
from dflash2.config.options import SamplingParams, Speculation
from dflash2.data.prompts import Conversation
from dflash2.errors import DFlash2Error
from dflash2.runner import Runner, load_model

FORMAT_VERSION = 1

_CONTEXTS = [range(*ends) for ends in pairwise([0, *(256 << i for i in range(14))])]
_TIMED_PROMPTS, _TIMED_TOKENS = 4, 2000  # each strategy reads them again
_OPENING = 60  # characters by which a prompt or a reply is shown


def analyse(
    datasets: Mapping[str, Sequence[Conversation]], params: SamplingParams, tell: Callable[[str], None], **options: Any
) -> dict[str, Any]:
    """`options` go to `load_model`. Only one reply's hidden states are held at a time."""
    loaded = load_model(Speculation("chain"), **options)
    params = seeded(params)
    if not (drafter := loaded.drafter_or_mtp):
        raise DFlash2Error("analyze needs a drafter, and none is known for this model. Pass one as the draft.")
    proposer, lookup = drafter.proposer(published=True), Speculation("lookup")
    records, rows, shares, prompts = [], [], [], []
    for trial in run_trials(Strategy(loaded, lookup), [], datasets, params):
        tell(f"{trial.dataset}: prompt {trial.prompt + 1} of {len(datasets[trial.dataset])}")
        (answer,) = trial.answers.values()
        if answer.tokens < 2:
            continue
        transcript = transcribe(loaded.target, trial.prompt_ids, answer.token_ids, proposer.taps)
        records.append(record := Record.of(proposer, transcript, params))
        if loaded.drafter:
            shares.append(block_shares(loaded.drafter, transcript))
        prompts.append(trial.prompt_ids)
        asked = datasets[trial.dataset][trial.prompt]
        opening = asked.follow_ups[trial.turn - 1] if trial.turn else str(asked.messages[-1].get("content") or "")
        rows.append(
            {"dataset": trial.dataset, "prompt": trial.prompt, "turn": trial.turn, "opening": _opening(opening)}
            | {"reply_opening": _opening(answer.text)}
            | {"prompt_tokens": record.start, "tokens": answer.tokens, "loops": answer.loops}
            | _figures([record])
        )
    if not records:
        raise DFlash2Error("No prompt got a reply of two tokens or more. Check the prompts, and --max-tokens.")

    tell("Trying everyday prompts")
    everyday = controls(Runner.of(loaded, lookup), proposer)
    tell("Timing cycles")
    count = sum(total <= _TIMED_TOKENS for total in accumulate(map(len, prompts[:_TIMED_PROMPTS])))
    timed = cycles(loaded, [prompt[: loaded.target.context_length - 2] for prompt in prompts[: max(1, count)]], params)
    by_set = {
        name: [each for each, row in zip(records, rows, strict=True) if row["dataset"] == name] for name in datasets
    }
    results = {
        "format_version": FORMAT_VERSION,
        "dflash2": __version__,
        "model": loaded.name,
        "draft": loaded.draft_name,
        "matched": loaded.matched,
        "taps": list(proposer.taps),
        "candidates": loaded.drafter.model.config.candidates if loaded.drafter else 16,
        "weights": loaded.weights,
        "kernels": loaded.target.kernels,
        "machine": system.describe(loaded.target.device),
        "sampling": asdict(params),
        "overall": _figures(records),
        "by_set": [{"dataset": name} | _figures(own) for name, own in by_set.items() if own],
        "by_position": [
            {"position": position} | {rule: recall(records, rule, position) for rule in RULES}
            for position in range(1, drafter.drafts + 1)
        ],
        "by_context": _by_context(records),
        "by_prompt": rows,
        "attention_in_block": torch.stack(shares).mean(0).nan_to_num().tolist() if shares else None,
        "controls": [asdict(each) for each in everyday],
        "cycles": [asdict(each) for each in timed],
    }
    return results | {"diagnosis": [finding._asdict() for finding in diagnose(results)]}


def _opening(text: str) -> str:
    return text if len(text) <= _OPENING else f"{text[: _OPENING - 3]}..."


def _figures(records: Sequence[Record]) -> dict[str, Any]:
    lengths = {rule: acceptance(records, rule) for rule in RULES}
    return {"requests": len(records)} | lengths | _new_text(new_text_hits(records))


def _new_text(hits: Sequence[bool]) -> dict[str, Any]:
    return {"new_tokens": len(hits), "new_text_recall": fmean(hits) if hits else None}


def _by_context(records: Sequence[Record]) -> list[dict[str, Any]]:
    passes = [each for record in records for each in record.passes()]
    return [
        {"from": contexts.start, "to": contexts[-1], "passes": len(yields), "acceptance": fmean(yields)}
        | _new_text(new_text_hits(records, contexts))
        for contexts in _CONTEXTS
        if (yields := [tokens for context, tokens in passes if context in contexts])
    ]
