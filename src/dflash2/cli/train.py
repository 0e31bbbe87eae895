"""Train a drafter for a model, from prompts."""

import gc
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash2.cli.arguments import add_model_arguments, add_reasoning_argument, count
from dflash2.cli.terminal import printable
from dflash2.config.options import SamplingParams
from dflash2.config.training import DrafterSizes, TrainSettings
from dflash2.errors import notices
from dflash2.speculation.drafter.config import ARCHITECTURES
from dflash2.weights.hub import expanded

if TYPE_CHECKING:
    from dflash2.train.offline.budget import Budget
    from dflash2.train.offline.loop import Outcome
    from dflash2.train.offline.store import RunFolder

_DEFAULT_MINUTES = 60
_MAX_BENCHMARK_SECONDS = 40


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", action="extend", required=True, metavar="FILE", help="files, folders or hub data sets")
    add("--out", type=expanded, required=True, metavar="DIR", help="a new folder, or an unfinished run's to resume it")
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("--minutes", type=float, metavar="N", help=f"how long the whole run takes (default: {_DEFAULT_MINUTES})")
    budget("--tokens", type=int, metavar="N", help="or how many tokens of replies it trains on")
    add(
        "--init",
        metavar="DRAFT",
        help="start from a drafter, of any model with this tokenizer: a folder, a hub name, `bundled`, or `auto`",
    )
    add("--init-model", metavar="MODEL", help="the model that it was made for (default: the one that it names)")
    add("--field", metavar="NAME", help="the column, key or dotted path of the prompts, if it is an unusual one")
    add_model_arguments(parser, draft=False, strategies=0)
    add_reasoning_argument(parser)

    add = parser.add_argument_group("recipe").add_argument
    add("--reply-tokens", type=count, metavar="N", help=f"the longest reply (default: {TrainSettings.reply_tokens})")
    add("--max-length", type=count, metavar="N", help="the longest prompt and reply (default: the model's context)")
    add(
        "--existing-replies",
        action="store_true",
        help="learn from the data's own replies, which is faster than new ones",
    )
    add("--temperature", type=float, metavar="X", help="of the replies trained on (default: 0)")
    add("--learning-rate", type=float, metavar="X", help="of the Muon optimiser (default: by the model's width)")
    add("--reuse", type=float, metavar="X", help="draft blocks trained on for each token generated (default: 1)")
    add("--micro-batch", type=count, metavar="N", help="sequences in one backward pass (default: by the free memory)")
    add("--seed", type=int, metavar="N", help="of the initial weights and the order of the data (default: 0)")

    add = parser.add_argument_group("sizes of a new drafter (default: by the model and the device)").add_argument
    add("--architecture", choices=ARCHITECTURES, help="dflash2 (default), or a baseline to compare it with")
    add("--layers", type=count, metavar="N", help="its depth")
    add("--mlp-size", type=count, metavar="N", help="the width of each layer's MLP")
    add("--block-size", type=count, metavar="N", help="the draft tokens of a pass, plus one")
    add("--taps", type=int, nargs="+", metavar="LAYER", help="the target layers that it reads, counted from 0")
    add("--window", type=count, metavar="N", help="the sliding window of the drafter's attention")
    add("--mask-token", type=int, metavar="ID", help="the token that stands in for those to be drafted")


def run(options: Namespace) -> int:
    started = time.monotonic()
    settings = _settings(options)

    from dflash2.train.offline.budget import Budget
    from dflash2.train.offline.loop import Trainer
    from dflash2.train.offline.process_group import ProcessGroup
    from dflash2.train.offline.store import RunFolder

    folder = RunFolder(options.out)
    if settings.init == "auto":
        settings = replace(settings, init=_related_drafter(settings))
    group = ProcessGroup(settings.device)
    budget = Budget(settings, started)

    def show_progress(line: str) -> None:
        if group.is_main:
            print(line, file=sys.stderr)

    try:
        trainer = Trainer(settings, folder, group, budget, show_progress)
        with budget.catching_signals():
            if outcome := trainer.run():
                del trainer
                gc.collect()  # the benchmark loads the target again
                _finish(settings, folder, outcome, budget, group.size)
    finally:
        folder.release()
        group.close()
    return 0


def _settings(options: Namespace) -> TrainSettings:
    def given(kind: type) -> dict[str, Any]:
        values = {field.name: getattr(options, field.name, None) for field in fields(kind)}
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v is not None}

    chosen = given(TrainSettings)
    if options.tokens is None:
        chosen.setdefault("minutes", _DEFAULT_MINUTES)
    return TrainSettings(**chosen, shape=DrafterSizes(**given(DrafterSizes)))


def _related_drafter(settings: TrainSettings) -> str | None:
    from dflash2.loader.model import ModelFiles

    files = ModelFiles(settings.model, None, drafting=False, whole=False, revision=settings.revision)
    if related := files.related_drafter():
        notices.warning("`--init auto` chose this drafter to start from: %s.", related)
    else:
        notices.warning("No drafter is known for a model with this tokenizer, so this one starts from nothing.")
    return related


def _finish(settings: TrainSettings, folder: "RunFolder", outcome: "Outcome", budget: "Budget", processes: int) -> None:
    """Benchmark the drafter, write its card, and only then delete the checkpoints."""
    from dflash2.backends.select import choose_device
    from dflash2.train.offline import card, report
    from dflash2.util.system import describe

    speedups, requests = _measure_speedups(settings, folder.path, outcome, budget)
    if budget.interrupted:
        print("Stopped during the measurements. Repeat the command to finish them.", file=sys.stderr)
        raise KeyboardInterrupt
    results = card.findings(outcome, speedups, requests)
    machine = describe(choose_device(settings.device))
    hardware = f"{processes} x {machine['device']} ({machine['processor']}, threads: {machine['threads']})"
    report.write_curve(folder.path, outcome.state.metrics)
    card.write_card(folder.path, settings, outcome, results, hardware)
    folder.finish()
    print(*results, f"Use it with: {printable(card.usage(settings, folder.path))}", sep="\n")


def _measure_speedups(
    settings: TrainSettings, folder: Path, outcome: "Outcome", budget: "Budget"
) -> tuple[dict[str, float], int]:
    """Speedups on as many held-out prompts as fit in the time, and the number of those prompts."""
    from dflash2.engine.acceptance_monitor import acceptance_notices
    from dflash2.measure.bench.benchmark import Benchmark

    if budget.interrupted:
        return {}, 0
    end = min(budget.elapsed() + _MAX_BENCHMARK_SECONDS, budget.seconds)
    params = SamplingParams(settings.reply_tokens)
    names = ("model", "revision", "backend", "device", "weights", "kv_cache_dtype", "reasoning_effort", "chat_template")
    options = {name: getattr(settings, name) for name in names}
    benchmark = Benchmark(["auto", "lookup"], params, draft=folder, **options)
    acceptance_notices.disabled = True  # its list of likely causes would contradict the findings
    try:
        for _ in benchmark.run({"held-out": outcome.held_out}):
            if budget.interrupted or budget.elapsed() > end:
                break
    finally:
        acceptance_notices.disabled = False
    rows = benchmark.results()["summary"][1:]
    return {row["contender"]: row["speedup"] for row in rows if row["speedup"]}, rows[0]["requests"] if rows else 0
