"""A streamed reply on the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from dflash2.cli.arguments import from_flags
from dflash2.config.options import ModelOptions, Speculation
from dflash2.util.terminal import progress, without_controls

if TYPE_CHECKING:
    from dflash2.config.options import SamplingParams
    from dflash2.llm import LLM, PromptLike
    from dflash2.replies import Piece, Reply

_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"


def add_color_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--color", action="store_true", help="show accepted draft tokens in green")


def load_llm(options: Namespace) -> "LLM":
    settings = asdict(from_flags(ModelOptions, options)) | asdict(from_flags(Speculation, options))

    from dflash2.llm import LLM

    return LLM(**settings)


def stream_with_progress(llm: "LLM", prompt: "PromptLike", params: "SamplingParams") -> Generator["Piece", None, None]:
    """The reply's pieces. Until the first, a terminal shows how far the prefill has come."""
    with ExitStack() as prefill:
        show = partial(prefill.enter_context(progress()), "Prefill, tokens")
        with closing(llm.stream(prompt, params, progress=show)) as pieces:
            first = next(pieces)
            prefill.close()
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
