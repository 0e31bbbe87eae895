"""The `dflash2` command. A command's module imports torch only once it runs."""

import argparse
import sys
from collections.abc import Sequence
from difflib import get_close_matches

from dflash2 import __version__
from dflash2.cli import agents, analyze, batch, bench, chat, export, generate, models, serve, train
from dflash2.cli.arguments import print_plan
from dflash2.cli.terminal import run_command
from dflash2.util.terminal import printable

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "batch": batch,
    "serve": serve,
    "models": models,
    "agents": agents,
    "bench": bench,
    "train": train,
    "analyze": analyze,
    "export": export,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dflash2", description="DFlash 2 speculative decoding: the same output, sooner."
    )
    parser.add_argument("--version", action="version", version=f"dflash2 {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=command)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    words = sys.argv[1:] if arguments is None else arguments
    if words and words[0] not in _COMMANDS and (meant := get_close_matches(words[0], _COMMANDS, 1)):
        parser.error(f"there is no command {printable(words[0])}; did you mean {meant[0]}?")
    options, extra = parser.parse_known_args(words)
    if getattr(options, "named_model", None):
        if options.model not in (options.named_model, options.command.get_default("model")):
            parser.error("the model is named twice; leave out --model")
        options.model = options.named_model
    if "prompt" in options and len(extra) == 1 and _is_text_and_stdin(*options.prompt, *extra):
        options.prompt.append(extra.pop())  # argparse takes no optional second word after a flag
    if extra:
        hint = "name a model with --model" + ", and put text of several words in quotes" * ("prompt" in options)
        if extra[0].startswith("-"):
            meant = get_close_matches(extra[0].partition("=")[0], options.command._option_string_actions, 1, 0.7)
            hint = f"did you mean {meant[0]}?" if meant else "see the command's --help"
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}; {hint}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    return run_command(lambda: (print_plan if getattr(options, "dry_run", False) else options.run)(options))


def _is_text_and_stdin(*words: str) -> bool:
    return words.count("-") == 1 and not words[-1].startswith("--")
