"""A streamed reply on the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

from dflash2.cli.arguments import model_options
from dflash2.cli.terminal import printable, without_controls

if TYPE_CHECKING:
    from dflash2.config.options import SamplingParams
    from dflash2.llm import LLM, Prompt
    from dflash2.replies import Piece, Reply

_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"
_CLEAR_LINE = "\r\x1b[K"


def add_color_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--color", action="store_true", help="show accepted draft tokens in green")


def load_llm(options: Namespace) -> "LLM":
    """A large model takes minutes to load, so a terminal is told why it waits."""
    if sys.stderr.isatty():
        print(f"Loading {printable(options.model)}.", file=sys.stderr)

    from dflash2.llm import LLM

    return LLM(**model_options(options))


def stream_with_progress(llm: "LLM", prompt: "Prompt", params: "SamplingParams") -> Generator["Piece", None, None]:
    """The reply's pieces. Until the first, a terminal shows how far the prefill has come."""

    def show(computed: int, total: int) -> None:
        if sys.stderr.isatty():
            shown.append(computed)
            print(f"{_CLEAR_LINE}Prefill: {computed:,} of {total:,} tokens", end="", file=sys.stderr, flush=True)

    shown: list[int] = []
    with closing(llm.stream(prompt, params, progress=show)) as pieces:
        try:
            first = next(pieces)
        finally:
            if shown:
                print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
        yield first
        yield from pieces


def print_reply(pieces: Iterable["Piece"], *, color: bool) -> "Reply":
    """Stream the text to standard output, then put its speed under it on standard error."""
    terminal = sys.stdout.isatty()
    for piece in pieces:
        text = without_controls(piece.text) if terminal else piece.text  # a model must not steer the terminal
        print(f"{_GREEN}{text}{_PLAIN}" if color and piece.drafted and text else text, end="", flush=True)
    print(flush=True)
    assert piece.reply
    reply = piece.reply
    stats = reply.stats
    count = len(reply.token_ids)
    parts = [f"{count} token{'s' * (count != 1)}" + (" (cut at the limit)" if reply.finish_reason == "length" else "")]
    if stats.passes:
        parts += [f"{stats.tokens_per_second:.1f} tokens per second", f"{stats.acceptance_length:.2f} tokens per pass"]
    print(f"[{', '.join(parts)}, {stats.kernels} kernels]", file=sys.stderr)
    return reply
