"""Train a drafter for a model."""

import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from dflash2.cli.arguments import add_flags, from_flags
from dflash2.config.options import ModelOptions
from dflash2.config.training import DEFAULT_MINUTES, DEFAULT_MINUTES_WITH_DATA, DrafterSizes, TrainSettings
from dflash2.train.offline.budget import Budget
from dflash2.util.files import expanded
from dflash2.util.terminal import following, printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=expanded,
        metavar="DIR",
        help="a new folder, or an unfinished run's to resume it (default: one in your cache, where commands find it)",
    )
    add_flags(parser, TrainSettings, skip=[each.name for each in fields(ModelOptions)])
    add_flags(parser.add_argument_group("model"), ModelOptions, skip=["draft"])
    add_flags(parser.add_argument_group("sizes of a new drafter (default: by the model and the device)"), DrafterSizes)


def run(options: Namespace) -> int:
    if options.minutes is None and options.tokens is None:
        options.minutes = DEFAULT_MINUTES_WITH_DATA if options.data else DEFAULT_MINUTES
    settings = from_flags(TrainSettings, options, shape=from_flags(DrafterSizes, options))
    budget = Budget(settings, time.monotonic())
    with following(budget.status):
        from dflash2.measure.bench.benchmark import speedups
        from dflash2.train.offline.run import train

        lines = train(settings, options.out, budget, lambda line: print(printable(line), file=sys.stderr), speedups)
    for line in lines:
        print(printable(line))
    return 0
