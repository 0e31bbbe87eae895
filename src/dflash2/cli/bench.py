"""Measure speed and acceptance beside plain decoding, and check that the outputs are equal."""

import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dflash2.cli.arguments import (
    add_flags,
    add_prompt_arguments,
    add_sampling_arguments,
    from_flags,
    sampling_params,
)
from dflash2.cli.results import new_file, print_and_save, save
from dflash2.cli.terminal import exit_on_sigterm
from dflash2.config.flags import count
from dflash2.config.options import STRATEGIES, ModelOptions, Speculation
from dflash2.errors import DFlash2Error
from dflash2.util.files import expanded
from dflash2.util.terminal import progress

if TYPE_CHECKING:
    from dflash2.api.prompt_files.prompts import Conversation
    from dflash2.measure.bench.benchmark import Benchmark


def add_arguments(parser: ArgumentParser) -> None:
    add_prompt_arguments(parser)
    add = parser.add_argument
    add("--url", action="append", default=[], help="also time this OpenAI-compatible server; may be repeated")
    add("--url-model", metavar="NAME", help="the model to ask the server for (default: --model)")
    add(
        "--concurrency",
        nargs="+",
        type=count,
        metavar="N",
        help="measure throughput with this many requests at once, in place of one request after another",
    )
    add("--repeats", type=count, default=1, metavar="N", help="with --concurrency, measure each level this many times")
    add(
        "--replay",
        nargs="?",
        type=count,
        const=4000,
        metavar="TOKENS",
        help="also replay an agent's turns over a context of this length (default: 4000), with a prefix cache",
    )
    add("--costs", action="store_true", help="also time a pass by its width, and prefill by the prompt's length")
    add(
        "--distance",
        action="store_true",
        help="also measure the KL divergence from the stored weights in float32",
    )
    add("--out", type=expanded, metavar="FILE", help="a new file for the results (default: bench-DATE-TIME.json)")
    add("--json", action="store_true", help="print the results as JSON instead of tables")
    group = parser.add_argument_group("model")
    add_flags(group, ModelOptions)
    add = group.add_argument
    add("--strategy", nargs="+", choices=STRATEGIES, default=["auto"], help="those to run beside plain (default: auto)")
    add("--width", type=count, nargs="+", default=[], metavar="N", help="also run auto at these fixed widths")
    add_flags(group, Speculation, skip=("strategy", "width"))
    add_sampling_arguments(parser, max_tokens=256, greedy=True)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    out = new_file(options.out or Path(time.strftime("bench-%Y%m%d-%H%M%S.json")))
    _check_combination(options)

    from dflash2.measure.datasets import load_datasets

    datasets = load_datasets(options.dataset, options.prompts, folder=options.data_dir, field=options.field)

    from dflash2.cli.tables import count_faults, print_results
    from dflash2.measure.bench.benchmark import Benchmark, speculations

    chosen = speculations(options.strategy, options.verification, options.width)
    benchmark = Benchmark(from_flags(ModelOptions, options), chosen, params, options.url, options.url_model)
    if options.distance:
        benchmark.check_kl_divergence()
    complete = False
    with exit_on_sigterm():
        try:
            with progress(log=True) as show:
                _measure(benchmark, datasets, options, show)
            complete = True
        finally:  # whatever ended the run, what it measured is kept
            results = benchmark.results() | {"complete": complete}
            if measured := results["requests"] or results["concurrency"] or results["pass_costs"]:
                print_and_save(
                    lambda: print(json.dumps(results)) if options.json else print_results(results),
                    lambda: save(out, json.dumps(results), "the results" if complete else "partial results"),
                )
    if not measured:
        raise DFlash2Error("Every prompt was too long for the model's context. Use shorter ones.")
    if faults := count_faults(results):
        raise DFlash2Error(f"Replies that differ from plain decoding by more than rounding: {faults}. That is a bug.")
    return 0


def _check_combination(options: Namespace) -> None:
    if not options.dataset and (options.concurrency or not (options.costs or options.replay)):
        raise DFlash2Error("There is nothing to measure. Pass --dataset gsm8k, or a file of your own prompts.")
    if options.repeats > 1 and not options.concurrency:
        raise DFlash2Error("--repeats is for --concurrency. For a longer ordinary run, raise --prompts.")
    if options.distance and (options.concurrency or not options.dataset):
        raise DFlash2Error("--distance uses the replies of an ordinary run. Give a --dataset, and no --concurrency.")


def _measure(
    benchmark: "Benchmark",
    datasets: Mapping[str, Sequence["Conversation"]],
    options: Namespace,
    show: Callable[..., None],
) -> None:
    if options.concurrency:
        for level in benchmark.run_concurrently(datasets, options.concurrency, options.repeats):
            show(f"Measured concurrency {level}")
    elif datasets:
        for trial in benchmark.run(datasets):
            show(f"{trial.dataset}: prompt {trial.prompt + 1} of {len(datasets[trial.dataset])}")
    if options.replay:
        for trial in benchmark.run_agent_session(options.replay):
            show(f"The agent's turn {trial.turn + 1}")
    if options.distance:
        show("Measuring the KL divergence")
        benchmark.measure_kl_divergence()
    if options.costs:
        show("Timing passes and prefill")
        benchmark.measure_costs()
