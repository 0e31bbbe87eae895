"""The options that commands share."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Collection
from dataclasses import fields
from typing import Any, TypeVar, cast

from dflash2.config.flags import count
from dflash2.config.options import GREEDY, ModelOptions, SamplingParams, Speculation
from dflash2.util.files import expanded
from dflash2.util.terminal import printable

_Settings = TypeVar("_Settings")

_SAMPLING_HELP = {
    "temperature": "0 takes the likeliest token",
    "top_p": "keep the likeliest tokens up to this total probability",
    "top_k": "keep this many of the likeliest tokens; 0 keeps all",
    "min_p": "drop tokens less likely than this fraction of the likeliest",
    "repetition_penalty": "above 1 discourages tokens of the prompt and the reply",
    "presence_penalty": "subtracted from the logits of tokens in the reply",
    "frequency_penalty": "subtracted once for each time a token is in the reply",
}


def add_prompt_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dataset",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME_OR_FILE",
        help="gsm8k, math500, humaneval, mbpp, mt-bench, or a JSONL, JSON, CSV, Parquet or text file of prompts",
    )
    add(
        "--data-dir",
        type=expanded,
        metavar="FOLDER",
        help="read the named sets from here (gsm8k.jsonl, ...), not the hub",
    )
    add("--field", metavar="NAME", help="the column or key of the prompts in your files, if it is an unusual one")
    add("--prompts", type=count, default=24, metavar="N", help="the most prompts to take from each set (default: 24)")


def add_flags(group: _ActionsContainer, kind: type, skip: Collection[str] = ()) -> None:
    """A flag for each field of the dataclass `kind` that was declared with `flag`."""
    for each in fields(kind):
        if each.metadata and each.name not in skip:
            options = dict(each.metadata)
            name = options.pop("name", each.name.replace("_", "-"))
            default = None if each.default == () else each.default
            if default is not None and default is not False and "(default" not in options["help"]:
                options["help"] += " (default: %(default)s)"
            group.add_argument(f"--{name}", dest=each.name, default=default, **options)


def from_flags(kind: type[_Settings], options: Namespace, **others: Any) -> _Settings:
    """The dataclass `kind`, with each field from `others`, or else from its flag, or else at its default."""
    given = {each.name: getattr(options, each.name, None) for each in fields(cast(Any, kind))} | others
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None})


def add_model_arguments(parser: ArgumentParser, *, positional: bool = False) -> None:
    """For the commands that answer prompts."""
    if positional:
        parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model MODEL")
    group = parser.add_argument_group("model")
    add_flags(group, ModelOptions)
    add_flags(group, Speculation)
    group.add_argument("--dry-run", action="store_true", help="print what would be loaded, and how, and load nothing")


def print_plan(options: Namespace) -> int:
    from dflash2.loader.plan import resolve

    print(printable(resolve(from_flags(ModelOptions, options), drafting=from_flags(Speculation, options).drafting)))
    return 0


def add_sampling_arguments(
    parser: ArgumentParser, max_tokens: int | None = None, *, title: str = "sampling", greedy: bool = False
) -> None:
    """With `greedy` the defaults are fixed, as a measurement needs. Without, they are the model's own."""
    group = parser.add_argument_group(title)
    group.add_argument(
        "--max-tokens",
        type=count,
        default=max_tokens,
        metavar="N",
        help=f"the longest reply (default: {max_tokens or 'until the model stops or its context is full'})",
    )
    group.add_argument("--min-tokens", type=int, default=0, metavar="N", help="the shortest reply (default: 0)")
    group.add_argument("--ignore-eos", action="store_true", help="go on after an end token, up to --max-tokens")
    for name, text in _SAMPLING_HELP.items():
        neutral = GREEDY[name]
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(neutral),
            default=neutral if greedy else None,
            metavar="N" if isinstance(neutral, int) else "X",
            help=f"{text} (default: {neutral:g})" if greedy else f"{text} (default: the model's own, or {neutral:g})",
        )
    group.add_argument("--seed", type=int, metavar="N", help="make a sampled reply repeatable; -1 is a random seed")
    group.add_argument(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the reply before this text ($'\\n' in a shell for a new line); may be repeated",
    )


def sampling_params(options: Namespace) -> SamplingParams:
    return from_flags(SamplingParams, options)
