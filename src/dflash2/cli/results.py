"""What `bench` and `analyze` share: progress, SIGTERM, and result files that never overwrite anything."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import NoReturn

from dflash2.cli.terminal import printable
from dflash2.errors import DFlash2Error


def new_file(path: Path) -> Path:
    """Checked before the run, which may take an hour."""
    if path.exists():
        raise DFlash2Error(f"{path} exists already. Remove it, or give --out another name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise DFlash2Error(f"{path} cannot be written. Give --out a file in an existing folder that you may write to.")
    return path


def print_and_save(print_results: Callable[[], object], save_results: Callable[[], object]) -> None:
    """Each is tried even if the other fails, as on a full disk or a closed pipe. The first error is raised."""
    try:
        print_results()
        sys.stdout.flush()
    except BaseException:
        with suppress(DFlash2Error):
            save_results()
        raise
    save_results()


def save(path: Path, content: str, what: str) -> None:
    """If another run has taken the name meanwhile, this one's gains a number."""
    for candidate in chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2))):
        try:
            _write_new(candidate, content)
        except FileExistsError:
            continue
        except OSError as error:
            raise DFlash2Error(
                f"Could not save {what} to {candidate} ({error.strerror}). The figures are printed above. "
                "Free some disk space, or give --out a place on another disk."
            ) from None
        print(printable(f"Saved {what} to {candidate}"), file=sys.stderr)
        return


def progress(text: str) -> None:
    """On a terminal each line replaces the last, and an empty one clears it."""
    line = printable(text)
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
    elif line:
        print(line, file=sys.stderr)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, so that results are saved on the way out. Further ones are ignored meanwhile."""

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


def _write_new(path: Path, content: str) -> None:
    """Leaves the whole file or none."""
    file = path.open("x", encoding="utf-8", errors="replace")
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
