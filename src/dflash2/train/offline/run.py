"""A training run from start to end: claim the folder, train, measure the drafter's speed, and write its card."""

import gc
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.backends.select import choose_device
from dflash2.config.options import ModelOptions, SamplingParams
from dflash2.config.training import DrafterSizes, TrainSettings
from dflash2.errors import notices
from dflash2.loader.plan import resolve
from dflash2.loader.trained import drafters_folder, use_by_default
from dflash2.train.carry.start import best_start
from dflash2.train.offline import card
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.loop import Trainer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.store import RunFolder, is_finished
from dflash2.util.system import describe, keep_freed_memory

_MAX_BENCHMARK_SECONDS = 40
_BENCHMARK_TOKENS = 96  # of a reply. The benchmark stops only between prompts

# Given the options, the prompts, the sampling, and a function that says when to stop: each strategy's speedup, and
# the number of prompts that were run.
Speedups = Callable[
    [ModelOptions, Sequence[Conversation], SamplingParams, Callable[[], bool]], tuple[dict[str, float], int]
]


def train(
    settings: TrainSettings, given_out: Path | None, budget: Budget, log: Callable[[str], None], speedups: Speedups
) -> list[str]:
    """Returns the lines of its findings, on rank 0. Without an `out`, the drafter goes to the user's cache."""
    out = given_out or _folder_in_cache(settings)
    folder = RunFolder(out)
    settings = replace(settings, init=_initial_drafter(settings, folder))
    keep_freed_memory()
    group = ProcessGroup(settings.device)
    try:
        trainer = Trainer(settings, folder, group, budget, log if group.is_main else lambda _: None)
        with budget.catching_signals():
            if not (outcome := trainer.run()):
                return []
            del trainer
            gc.collect()  # the benchmark loads the target again
            end = min(budget.elapsed() + _MAX_BENCHMARK_SECONDS, budget.seconds)
            if not budget.interrupted:
                options = replace(settings, draft=outcome.drafter)
                params = SamplingParams(min(settings.reply_tokens, _BENCHMARK_TOKENS))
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
            if by_default := not given_out and outcome.improved:
                use_by_default(out)
                results.append(f"Every command now finds the drafter for this model, until you delete {out}.")
            elif not given_out:
                results.append("That is no clear gain, so commands use this drafter only if --draft names it.")
            folder.finish()  # only now, since it deletes the checkpoints
            if settings.portable:
                results.append(f"For other engines: {card.export_command(settings, out)}")
            return [*results, f"Use it with: {card.usage(settings, outcome, by_default=by_default)}"]
    finally:
        folder.release()
        group.close()


def _folder_in_cache(settings: TrainSettings) -> Path:
    """The same command gets the same folder, and so resumes, until that run has finished."""
    name = re.sub(r"[^\w.-]+", "-", Path(settings.model).name.removesuffix(".gguf")).strip(".-")[:80] or "model"
    digest = hashlib.sha256(
        repr(replace(settings, micro_batch=None, threads=None)).encode(errors="replace")
    ).hexdigest()[:8]
    number = 1
    while is_finished(folder := drafters_folder() / f"{name}-{digest}-{number}"):
        number += 1
    for other in sorted(drafters_folder().glob("*/run/replies")):
        if other.parents[1] != folder:
            notices.warning(
                "%s holds an unfinished run, with %s MB of replies. Delete it, or repeat its command to resume it.",
                other.parents[1],
                f"{sum(path.stat().st_size for path in other.glob('*.safetensors')) / 1e6:,.0f}",
            )
    return folder


def _initial_drafter(settings: TrainSettings, folder: RunFolder) -> str | None:
    """Sizes, unless `--init` is given too, ask for a new drafter. A resumed run keeps what was chosen for it."""
    if settings.init not in (None, "auto"):
        return None if settings.init == "none" else settings.init
    if folder.stored("model"):
        return folder.stored("init")
    if settings.init is None and settings.shape != DrafterSizes():
        return None
    return best_start(settings, resolve(settings, drafting=False).files)
