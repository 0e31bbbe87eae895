"""Print a row of the acceptance table in docs/speed.md: tokens a pass under `chain`, without the replies that loop.

The replies are generated in batches, and the drafter then runs against them. That is several times faster than `bench`.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch

from dflash2 import DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import Conversation
from dflash2.cli.arguments import add_flags, add_prompt_arguments, from_flags
from dflash2.cli.terminal import run_command
from dflash2.config.flags import count
from dflash2.config.options import GREEDY, ModelOptions, Speculation
from dflash2.loader.model import LoadedModel, load_model
from dflash2.measure.analysis.recall import transcribe
from dflash2.measure.bench.answers import is_looping
from dflash2.measure.datasets import KNOWN, load_datasets
from dflash2.speculation.acceptance import chain_acceptance
from dflash2.util.terminal import printable

BATCH = 24


@torch.inference_mode()
def measure(loaded: LoadedModel, conversations: Sequence[Conversation], max_tokens: int) -> float:
    if loaded.drafter is None:
        raise DFlash2Error("This measures a DFlash drafter, and the model has none. Name one with --draft.")
    proposer = loaded.drafter.proposer(as_published=True)
    runner = loaded.runner(Speculation("plain"), max_requests=BATCH)
    replies = runner.generate(conversations, SamplingParams(max_tokens).with_defaults(GREEDY))
    transcripts = [
        transcribe(loaded.target, runner.prompt(conversation).tokens, reply.token_ids, proposer.taps)
        for conversation, reply in zip(conversations, replies, strict=True)
        if len(reply.token_ids) > 1 and not is_looping(reply.token_ids)
    ]
    if not transcripts:
        raise DFlash2Error("Every reply of a set loops or has one token. Use more --prompts, or other ones.")
    *_, length = chain_acceptance(proposer, transcripts, BATCH)
    return length


def run(options: Namespace) -> int:
    names = options.dataset or list(KNOWN)
    datasets = load_datasets(names, options.prompts, folder=options.data_dir, field=options.field)
    loaded = load_model(from_flags(ModelOptions, options), Speculation("chain"))
    lengths = []
    for name, conversations in datasets.items():
        lengths.append(measure(loaded, conversations, options.max_tokens))
        print(f"{printable(name)}: {lengths[-1]:.2f}", flush=True)
    print(f"mean: {fmean(lengths):.2f}")
    return 0


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add_flags(parser, ModelOptions)
    add_prompt_arguments(parser)
    parser.add_argument("--max-tokens", type=count, default=256, metavar="N", help="of a reply (default: %(default)s)")
    if status := run_command(partial(run, parser.parse_args(arguments))):
        sys.exit(status)


if __name__ == "__main__":
    main()
