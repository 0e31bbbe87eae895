"""Find out where a drafter's acceptance is lost, and why."""

import json
import time
from argparse import ArgumentParser, Namespace

from dflash2.cli.arguments import (
    add_flags,
    add_prompt_arguments,
    add_sampling_arguments,
    from_flags,
    sampling_params,
)
from dflash2.cli.results import new_file, print_and_save, save
from dflash2.cli.terminal import exit_on_sigterm
from dflash2.config.options import ModelOptions
from dflash2.util.files import expanded
from dflash2.util.terminal import progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Without --dataset, six built-in prompts are used."
    add_prompt_arguments(parser)
    add = parser.add_argument
    add("--out", metavar="NAME", help="write NAME.json and NAME.html, both new (default: analysis-DATE-TIME)")
    add("--json", action="store_true", help="print the results as JSON instead of tables")
    add_flags(parser.add_argument_group("model"), ModelOptions)
    add_sampling_arguments(parser, max_tokens=256, greedy=True)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    name = options.out or time.strftime("analysis-%Y%m%d-%H%M%S")
    stem = name.removesuffix(".json").removesuffix(".html")
    results_path = new_file(expanded(f"{stem}.json"))
    report_path = new_file(expanded(f"{stem}.html"))

    from dflash2.measure.datasets import KNOWN, load_datasets

    datasets = load_datasets(options.dataset, None, folder=options.data_dir, field=options.field)
    files = [expanded(name) for name in options.dataset if name not in KNOWN and expanded(name).exists()]

    from dflash2.cli.tables import print_analysis
    from dflash2.measure.analysis.control import EVERYDAY
    from dflash2.measure.analysis.report import render
    from dflash2.measure.analysis.run import analyse

    def save_both() -> None:
        save(results_path, json.dumps(results), "the results")
        save(report_path, render(results), "the report")

    with exit_on_sigterm():
        with progress(log=True) as show:
            results = analyse(
                from_flags(ModelOptions, options),
                {name: prompts[: options.prompts] for name, prompts in (datasets or {"everyday": EVERYDAY}).items()},
                params,
                show,
                prompt_files=list(map(str, files)),
                prompts_in_files=sum(len(prompts) for name, prompts in datasets.items() if name not in KNOWN),
                field=options.field,
            )
        print_and_save(lambda: print(json.dumps(results)) if options.json else print_analysis(results), save_both)
    return 0
