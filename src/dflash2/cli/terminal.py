"""How notes and errors reach the terminal: as text, never as a traceback or as escape codes from a file."""

import errno
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from dflash2.errors import DFlash2Error, notices
from dflash2.util.terminal import printable


def print_error(error: object) -> None:
    print(f"error: {printable(error)}", file=sys.stderr)


def run_command(command: Callable[[], int]) -> int:
    """Run the command with notes on standard error, and return its exit status. A user's mistake gives one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal need not know every character a model does
    handler = _NoteHandler()
    handler.setFormatter(_NoteFormatter())
    notices.addHandler(handler)
    level = notices.level
    notices.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)  # a terminal is told what is loading
    try:
        status = command()
        sys.stdout.flush()
        return status
    except DFlash2Error as error:
        print_error(error)
        return 1
    except (MemoryError, RuntimeError) as error:
        from dflash2.util.system import explained  # it imports torch, which --help must not wait for

        if explained(error) is error:
            raise
        print_error(explained(error))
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
        notices.setLevel(level)
        notices.removeHandler(handler)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """`sys.stderr` is looked up each time, since a progress bar replaces it."""
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


class _NoteFormatter(logging.Formatter):
    """A warning is a note to the user, and the line of a server's request gets the time."""

    def format(self, record: logging.LogRecord) -> str:
        lead = "note: " if record.levelno > logging.INFO else ""
        if record.name.endswith(".requests"):
            lead = self.formatTime(record, "%Y-%m-%d %H:%M:%S ")
        return printable(lead + super().format(record))


def _discard_unwritten_output() -> None:
    """Python would fail on that output again when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, so that cleanup runs on the way out. Further ones are ignored meanwhile."""

    def stop(number: int, _: object) -> NoReturn:
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    if threading.current_thread() is not threading.main_thread():  # where Python allows no handlers
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
