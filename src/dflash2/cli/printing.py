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
from dflash2.util.terminal import printable, progress, without_controls

if TYPE_CHECKING:
    from dflash2.config.options import Effort, SamplingParams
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


def stream_with_progress(
    llm: "LLM", prompt: "PromptLike", params: "SamplingParams", effort: "Effort | None" = None
) -> Generator["Piece", None, None]:
    """The reply's pieces. Until the first, a terminal shows how far the prefill has come."""
    with ExitStack() as prefill:
        show = partial(prefill.enter_context(progress()), "Prefill, tokens")
        with closing(llm.stream(prompt, params, progress=show, reasoning_effort=effort)) as pieces:
            first = next(pieces)
            prefill.close()
            yield first
            yield from pieces


class ReplyPrinter:
    """The answer goes to standard output, and the reasoning to standard error."""

    def __init__(self) -> None:
        self._reasoning = False

    def add(self, content: str, reasoning: str = "", *, green: bool = False) -> None:
        for text, stream in ((reasoning, sys.stderr), (content, sys.stdout)):
            if text:
                if self._reasoning and stream is sys.stdout:
                    print("\n", file=sys.stderr, flush=True)
                self._reasoning = stream is sys.stderr
                text = without_controls(text) if stream.isatty() else text  # a model must not steer the terminal
                print(f"{_GREEN}{text}{_PLAIN}" if green else text, end="", file=stream, flush=True)


def print_reply(llm: "LLM", pieces: Iterable["Piece"], *, color: bool) -> "Reply":
    """Stream the reply, then put its speed under it on standard error."""
    printer = ReplyPrinter()
    for piece in pieces:
        printer.add(piece.content, piece.reasoning, green=color and piece.drafted)
    print(flush=True)
    assert piece.reply
    reply = piece.reply
    stats = reply.stats
    count = len(reply.token_ids)
    parts = [f"{count} token{'s' * (count != 1)}" + (" (cut at the limit)" if reply.finish_reason == "length" else "")]
    if stats.passes:
        parts += [f"{stats.tokens_per_second:.1f} tokens per second", f"{stats.acceptance_length:.2f} tokens per pass"]
    if drafter := llm._loaded.plan.draft_name:
        parts.append(f"drafter {printable(drafter)}")
    print(f"[{', '.join(parts)}, {stats.kernels} kernels]", file=sys.stderr)
    return reply
