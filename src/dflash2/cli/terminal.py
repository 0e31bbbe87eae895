"""How notes and errors reach the terminal: as text, never as a traceback or as escape codes from a file."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Callable

from dflash2.errors import DFlash2Error, notices

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all control characters but tab and newline


def printable(text: object) -> str:
    """With each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


def print_error(error: object) -> None:
    print(f"error: {printable(error)}", file=sys.stderr)


def run_command(command: Callable[[], int]) -> int:
    """Run it with notes on standard error, and return its exit status. A user's mistake gives one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal need not know every character a model does
    handler = logging.StreamHandler()
    handler.setFormatter(_NoteFormatter())
    notices.addHandler(handler)
    level = notices.level
    notices.setLevel(logging.INFO)
    try:
        status = command()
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
        notices.setLevel(level)
        notices.removeHandler(handler)


class _NoteFormatter(logging.Formatter):
    """A warning is a note to the user. What is only information, such as a server's requests, gets the time."""

    def format(self, record: logging.LogRecord) -> str:
        lead = "note:" if record.levelno > logging.INFO else self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return printable(f"{lead} {super().format(record)}")


def _discard_unwritten_output() -> None:
    """Otherwise Python would fail on it again, when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
