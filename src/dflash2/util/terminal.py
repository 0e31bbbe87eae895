"""Text on a terminal: without escape codes from a file or a model, and with one way to show progress."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all control characters but tab and newline
_bars: list[Any] = []  # the display of progress bars, while there is one


def printable(text: object) -> str:
    """With each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


@contextmanager
def progress(*, log: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `show(text, done, total)`, of which the counts are optional. Without a `total`, `done` may be a share.

    A terminal gets one line on standard error, which is gone at the end. Elsewhere nothing is written, unless `log`
    asks for a line for each new text and for the last count.
    """
    task = None
    latest = None

    def show(text: str, done: float | None = None, total: int | None = None) -> None:
        nonlocal task, latest
        line = printable(text) + (f": {done:,} of {total:,}" if total else "")
        if _bars or sys.stderr.isatty():
            task = cleanup.enter_context(_task()) if task is None else task
            whole = total or (None if done is None else 1)
            _bars[0].update(task, description=line, completed=done, total=whole, refresh=True)
        elif log and (text != latest or (total and done == total)):
            print(line, file=sys.stderr)
        latest = text

    with ExitStack() as cleanup:
        yield show


@contextmanager
def following(status: Callable[[], tuple[str, float]]) -> Iterator[None]:
    """A progress bar that shows `status()` every second, also while the caller is inside one long call."""
    ended = threading.Event()
    with progress() as show:

        def follow() -> None:
            while not ended.wait(1):
                show(*status())

        show(*status())
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


@contextmanager
def _task() -> Iterator[int]:
    """A line in the one display. While that is shown, whatever is written to `sys.stderr` appears above it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    with ExitStack() as cleanup:
        if not _bars:
            columns = TextColumn("{task.description}", markup=False), BarColumn()
            console = Console(file=sys.stderr, soft_wrap=True)
            # Redrawing many times a second would take time from the kernels.
            bars = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            _bars.append(cleanup.enter_context(bars))
            cleanup.callback(_bars.clear)
        task = _bars[0].add_task("", total=None)
        cleanup.callback(_bars[0].remove_task, task)
        yield task
