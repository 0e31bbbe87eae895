"""Find out where a drafter's acceptance is lost, and why."""

import json
import time
from argparse import ArgumentParser, Namespace

from dflash2.cli.arguments import (
    add_model_arguments,
    add_prompt_arguments,
    add_sampling_arguments,
    model_options,
    sampling_params,
)
from dflash2.cli.results import new_file, progress, save
from dflash2.hub import expanded

_SUFFIXES = (".json", ".html")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Without --dataset, six built-in prompts are used."
    add_prompt_arguments(parser)
    add = parser.add_argument
    add("--out", metavar="NAME", help="write NAME.json and NAME.html, both new (default: analysis-DATE-TIME)")
    add("--json", action="store_true", help="print the results as JSON instead of tables")
    add_model_arguments(parser, strategies=0)
    add_sampling_arguments(parser, max_tokens=256)


def run(options: Namespace) -> int:
    params, name = sampling_params(options), options.out or time.strftime("analysis-%Y%m%d-%H%M%S")
    stem = name.removesuffix(".json").removesuffix(".html")
    data, page = (new_file(expanded(stem + suffix)) for suffix in _SUFFIXES)

    from dflash2.data.benchmarks import load_datasets

    datasets = load_datasets(options.dataset, options.prompts, folder=options.data_dir, field=options.field)

    from dflash2.analysis.control import EVERYDAY
    from dflash2.analysis.report import render
    from dflash2.analysis.run import analyse
    from dflash2.cli.tables import print_analysis

    try:
        results = analyse(
            datasets or {"everyday": EVERYDAY[: options.prompts]}, params, progress, **model_options(options)
        )
    finally:
        progress("")
    print(json.dumps(results)) if options.json else print_analysis(results)
    save(data, json.dumps(results), "the results")
    save(page, render(results), "the report")
    return 0
