"""Hold a conversation in the terminal."""

import contextlib
import io
import re
import sys
from argparse import ArgumentParser, Namespace

from dflash2.cli import stdin
from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, sampling_params
from dflash2.cli.printing import add_color_argument, load_llm, print_reply, stream_with_progress
from dflash2.cli.terminal import print_error
from dflash2.errors import ContextLengthError, DFlash2Error

_HELP = "/clear starts a new conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_color_argument(parser)
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    llm = load_llm(options)
    opening = [{"role": "system", "content": options.system}] if options.system else []
    # A model that cannot chat should fail now, before the user has typed anything.
    llm.tokenizer.template_for(None).probe([{"role": "user", "content": "Hi"}])
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that bad bytes cost one message, not the conversation
    print(_HELP, file=sys.stderr)
    history = opening
    while (line := _read_line()) not in ("/exit", "/quit"):
        if line == "/clear":
            history = opening
            print("[a new conversation]", file=sys.stderr)
        elif re.fullmatch(r"/[a-z?]+", line):
            print(_HELP, file=sys.stderr)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                with contextlib.closing(stream_with_progress(llm, asked, params)) as pieces:
                    history = [*asked, print_reply(pieces, color=options.color).message]
            except KeyboardInterrupt:
                print("\n[stopped; this turn is forgotten]", file=sys.stderr)
            except DFlash2Error as error:
                hint = " Or type /clear." if isinstance(error, ContextLengthError) else ""
                print_error(f"{error}{hint}")
    return 0


def _read_line() -> str:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # importing it gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    try:
        return (input("\n> ") if interactive else stdin.read_line()).strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not interactive:
            raise
        print(file=sys.stderr)
        return "/help"
