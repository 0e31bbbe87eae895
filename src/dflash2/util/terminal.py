"""Text on a terminal: without escape codes from a file or a model, and with one way to show progress."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all control characters but tab and newline


def printable(text: object) -> str:
    """With each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


@contextmanager
def progress(*, log: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `show(text, done, total)`, of which the counts are optional.

    A terminal gets one line on standard error, which is gone at the end. Elsewhere nothing is written, unless `log`
    asks for a line for each new text and for the last count.
    """
    bar: Any = None
    latest = None

    def show(text: str, done: int = 0, total: int | None = None) -> None:
        nonlocal bar, latest
        line = printable(text) + (f": {done:,} of {total:,}" if total else "")
        if sys.stderr.isatty():
            bar = bar or cleanup.enter_context(_bar())
            bar.update(0, description=line, completed=done, total=total, refresh=True)
        elif log and (text != latest or done == total):
            print(line, file=sys.stderr)
        latest = text

    with ExitStack() as cleanup:
        yield show


def _bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn()
    # Redrawing from a thread of its own would take time from the kernels.
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    return bar
