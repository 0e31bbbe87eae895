"""Prompts from standard input."""

import os
import stat
import sys
from contextlib import suppress

from dflash2.errors import DFlash2Error
from dflash2.util.files import decode_text

MAX_BYTES = 16 << 20


def read_all() -> str:
    data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    _check_size(len(data))
    if not data:
        raise DFlash2Error("The prompt is empty: nothing came on standard input. Pipe text in, or leave out the -.")
    return decode_text(data, "Standard input")


def read_line() -> str:
    """Like `input`, with a limit."""
    if not (line := sys.stdin.readline(MAX_BYTES + 1)):
        raise EOFError
    _check_size(len(line))
    return line.removeprefix("\ufeff")


def may_hold_text() -> bool:
    """Whether it is a pipe, or a file that is not empty. Reading a pipe to find out could wait for ever."""
    with suppress(AttributeError, OSError, ValueError):  # it is closed, or no real file
        status = os.fstat(sys.stdin.fileno())
        return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or status.st_size > 0
    return False


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise DFlash2Error(f"Standard input has a prompt of over {MAX_BYTES >> 20} MiB. Shorten it, as with `head -c`.")
