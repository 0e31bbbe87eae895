"""What `bench` and `analyze` share: result files that never overwrite anything."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from dflash2.errors import DFlash2Error
from dflash2.util.terminal import printable


def new_file(path: Path) -> Path:
    """Refuse a path that is taken or cannot be written, before a run that may take an hour."""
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


def _write_new(path: Path, content: str) -> None:
    """Leaves the whole file or none."""
    file = path.open("x", encoding="utf-8", errors="replace")
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
