"""A training run from start to end: claim the folder, train, measure the drafter's speed, and write its card."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.backends.select import choose_device
from dflash2.config.options import ModelOptions, SamplingParams
from dflash2.config.training import TrainSettings
from dflash2.errors import notices
from dflash2.loader.model_files import ModelFiles
from dflash2.train.offline import card
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.loop import Trainer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.store import RunFolder
from dflash2.util.system import describe

_MAX_BENCHMARK_SECONDS = 40

# Given the options, the prompts, the sampling, and a function that says when to stop: each strategy's speedup, and
# the number of prompts that were run.
Speedups = Callable[
    [ModelOptions, Sequence[Conversation], SamplingParams, Callable[[], bool]], tuple[dict[str, float], int]
]


def train(
    settings: TrainSettings, out: Path, started: float, log: Callable[[str], None], speedups: Speedups
) -> list[str]:
    """Returns the lines of its findings, on rank 0. The time budget counts from `started`, a `time.monotonic`."""
    folder = RunFolder(out)
    if settings.init == "auto":
        settings = replace(settings, init=_related_drafter(settings))
    group = ProcessGroup(settings.device)
    budget = Budget(settings, started)
    try:
        trainer = Trainer(settings, folder, group, budget, log if group.is_main else lambda _: None)
        with budget.catching_signals():
            if not (outcome := trainer.run()):
                return []
            del trainer
            gc.collect()  # the benchmark loads the target again
            end = min(budget.elapsed() + _MAX_BENCHMARK_SECONDS, budget.seconds)
            if not budget.interrupted:
                options, params = replace(settings, draft=out), SamplingParams(settings.reply_tokens)
                speeds = speedups(
                    options, outcome.held_out, params, lambda: budget.interrupted or budget.elapsed() > end
                )
            if budget.interrupted:
                log("Stopped during the measurements. Repeat the command to finish them.")
                raise KeyboardInterrupt
            results = card.findings(outcome, *speeds)
            machine = describe(choose_device(settings.device))
            hardware = f"{group.size} x {machine['device']} ({machine['processor']}, threads: {machine['threads']})"
            card.write_curve(out, outcome.state.metrics)
            card.write_card(out, settings, outcome, results, hardware)
            folder.finish()  # only now, since it deletes the checkpoints
            return [*results, f"Use it with: {card.usage(settings, out)}"]
    finally:
        folder.release()
        group.close()


def _related_drafter(settings: TrainSettings) -> str | None:
    files = ModelFiles(settings.model, None, drafting=False, with_weights=False, revision=settings.revision)
    if related := files.related_drafter():
        notices.warning("`--init auto` chose this drafter to start from: %s.", related)
    else:
        notices.warning("No drafter is known for a model with this tokenizer, so this one starts from nothing.")
    return related
