"""The `dflash2` command. A command's module imports torch only once it runs."""

import argparse
import errno
import io
import logging
import os
import sys
from collections.abc import Sequence

from dflash2 import __version__
from dflash2.cli import analyze, bench, chat, export, generate, serve, train
from dflash2.cli.terminal import print_error, printable
from dflash2.errors import DFlash2Error, notices

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "bench": bench,
    "train": train,
    "analyze": analyze,
    "export": export,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dflash2", description="DFlash 2 speculative decoding: the same output, sooner."
    )
    parser.add_argument("--version", action="version", version=f"dflash2 {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options, extra = parser.parse_known_args(arguments)
    if extra:
        hint = "see the command's --help" if extra[0].startswith("-") else "put text of several words in quotes"
        parser.error(f"unrecognized arguments: {printable(' '.join(extra))}; {hint}")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal need not know every character a model does
    handler = logging.StreamHandler()
    handler.setFormatter(_NoteFormatter("note: %(message)s"))
    notices.addHandler(handler)
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except DFlash2Error as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has left
        _discard_unwritten_output()
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print_error(f"{error.filename or 'The output'} cannot be written ({error.strerror}). Free some disk space.")
        _discard_unwritten_output()
        return 1
    finally:
        notices.removeHandler(handler)


class _NoteFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _discard_unwritten_output() -> None:
    """Otherwise Python would fail on it again, when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
