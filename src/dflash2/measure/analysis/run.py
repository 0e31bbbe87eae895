"""A whole analysis, gathered in the form that is saved (docs/formats.md)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import torch

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import ModelOptions, SamplingParams, Speculation
from dflash2.errors import DFlash2Error
from dflash2.loader.model import load_model
from dflash2.measure.analysis.control import controls
from dflash2.measure.analysis.cycle import cycles
from dflash2.measure.analysis.diagnosis import diagnose
from dflash2.measure.analysis.recall import RULES, Record, acceptance, block_shares, new_text_hits, recall, transcribe
from dflash2.measure.bench.answers import Answer
from dflash2.measure.bench.benchmark import describe_run
from dflash2.measure.bench.clients import Strategy
from dflash2.measure.bench.trials import Trial, run_trials, seeded

FORMAT_VERSION = 1

_CONTEXT_BUCKETS = [range(*ends) for ends in pairwise([0, *(256 << i for i in range(14))])]
# Limits on the requests whose steps are timed, since each strategy prefills them again.
_TIMED_REQUESTS = 4
_TIMED_PROMPT_TOKENS = 2000
_EXCERPT_CHARACTERS = 60


def analyse(
    options: ModelOptions,
    datasets: Mapping[str, Sequence[Conversation]],
    params: SamplingParams,
    progress: Callable[[str], None],
    *,
    prompt_files: Sequence[str] = (),
    prompts_in_files: int = 0,
    field: str | None = None,
) -> dict[str, Any]:
    """Only one reply's hidden states are held at a time.

    `prompt_files` and their `field` go into the command that the diagnosis advises, if they hold enough prompts.
    """
    loaded = load_model(options, Speculation("chain"))
    params = seeded(params)
    if not (drafter := loaded.drafter_or_mtp):
        raise DFlash2Error("analyze needs a drafter, and none is known for this model. Pass one as the draft.")
    proposer = drafter.proposer(as_published=True)
    lookup = Speculation("lookup")  # writes the replies quickly, however bad the drafter is

    trials: list[Trial] = []
    records: list[Record] = []
    shares = []
    for trial in run_trials(Strategy(loaded, lookup), [], datasets, params):
        progress(f"{trial.dataset}: prompt {trial.prompt + 1} of {len(datasets[trial.dataset])}")
        if _answer(trial).tokens < 2:
            continue
        transcript = transcribe(loaded.target, trial.prompt_ids, _answer(trial).token_ids, proposer.taps)
        trials.append(trial)
        records += Record.of(proposer, [transcript], params)
        if loaded.drafter:
            shares.append(block_shares(loaded.drafter, transcript))
    if not records:
        raise DFlash2Error("No prompt got a reply of two tokens or more. Check the prompts, and --max-tokens.")

    progress("Trying everyday prompts")
    # The control shows the drafter at its best, so it follows the drafter's training and not the options.
    control_effort = "none" if loaded.files.drafter_trained_without_thinking else options.reasoning_effort
    everyday = controls(loaded.runner(lookup, reasoning_effort=control_effort), proposer)
    progress("Timing decode steps")
    step_times = cycles(loaded, _timed_conversations(trials), params)

    by_set: dict[str, list[Record]] = {}
    for trial, record in zip(trials, records, strict=True):
        by_set.setdefault(trial.dataset, []).append(record)
    results = {
        "format_version": FORMAT_VERSION,
        **describe_run(loaded, params),
        "prompt_files": list(prompt_files),
        "prompts_in_files": prompts_in_files,
        "field": field,
        "matched": loaded.files.matched,
        "trained_without_thinking": loaded.files.drafter_trained_without_thinking,
        "replies_with_reasoning": sum("reasoning_content" in _answer(trial).message for trial in trials),
        "taps": list(proposer.taps),
        "candidates": loaded.drafter.model.config.head.candidates if loaded.drafter else 16,
        "overall": _figures(records),
        "by_set": [{"dataset": name} | _figures(group) for name, group in by_set.items()],
        "by_position": [
            {"position": position} | {rule: recall(records, rule, position) for rule in RULES}
            for position in range(1, drafter.drafts + 1)
        ],
        "by_context": _by_context(records),
        "by_prompt": [_prompt_row(trial, record) for trial, record in zip(trials, records, strict=True)],
        "attention_in_block": torch.stack(shares).mean(0).nan_to_num().tolist() if shares else None,
        "controls": [asdict(control) for control in everyday],
        "cycles": [asdict(cycle) for cycle in step_times],
    }
    return results | {"diagnosis": [finding._asdict() for finding in diagnose(results)]}


def _answer(trial: Trial) -> Answer:
    (answer,) = trial.answers.values()
    return answer


def _timed_conversations(trials: Sequence[Trial]) -> list[Conversation]:
    totals = accumulate(len(trial.prompt_ids) for trial in trials[:_TIMED_REQUESTS])
    count = sum(total <= _TIMED_PROMPT_TOKENS for total in totals)
    return [trial.conversation for trial in trials[: max(1, count)]]


def _prompt_row(trial: Trial, record: Record) -> dict[str, Any]:
    answer = _answer(trial)
    return {
        "dataset": trial.dataset,
        "prompt": trial.prompt,
        "turn": trial.turn,
        "opening": _excerpt(str(trial.conversation.messages[-1].get("content") or "")),
        "reply_opening": _excerpt(answer.text),
        "prompt_tokens": record.start,
        "tokens": answer.tokens,
        "loops": answer.loops,
        **_figures([record]),
    }


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else f"{text[: _EXCERPT_CHARACTERS - 3]}..."


def _figures(records: Sequence[Record]) -> dict[str, Any]:
    lengths = {rule: acceptance(records, rule) for rule in RULES}
    return {"requests": len(records)} | lengths | _new_text(new_text_hits(records))


def _new_text(hits: Sequence[bool]) -> dict[str, Any]:
    return {"new_tokens": len(hits), "new_text_recall": fmean(hits) if hits else None}


def _by_context(records: Sequence[Record]) -> list[dict[str, Any]]:
    passes = [each for record in records for each in record.passes()]
    return [
        {"from": bucket.start, "to": bucket[-1], "passes": len(lengths), "acceptance": fmean(lengths)}
        | _new_text(new_text_hits(records, bucket))
        for bucket in _CONTEXT_BUCKETS
        if (lengths := [tokens for context, tokens in passes if context in bucket])
    ]
