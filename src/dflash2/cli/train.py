"""Train a drafter for a model, from prompts."""

import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from dflash2.cli.arguments import add_flags, from_flags
from dflash2.config.options import ModelOptions
from dflash2.config.training import DEFAULT_MINUTES, DrafterSizes, TrainSettings
from dflash2.util.files import expanded
from dflash2.util.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=expanded, required=True, metavar="DIR", help="a new folder, or an unfinished run's to resume it")
    add_flags(parser, TrainSettings, skip=[each.name for each in fields(ModelOptions)])
    add_flags(parser.add_argument_group("model"), ModelOptions, skip=["draft"])
    add_flags(parser.add_argument_group("sizes of a new drafter (default: by the model and the device)"), DrafterSizes)


def run(options: Namespace) -> int:
    started = time.monotonic()
    if options.minutes is None and options.tokens is None:
        options.minutes = DEFAULT_MINUTES
    settings = from_flags(TrainSettings, options, shape=from_flags(DrafterSizes, options))

    from dflash2.measure.bench.benchmark import speedups
    from dflash2.train.offline.run import train

    for line in train(settings, options.out, started, lambda line: print(line, file=sys.stderr), speedups):
        print(printable(line))
    return 0
