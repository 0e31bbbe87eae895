"""What `bench` and `analyze` share: progress, and result files that never overwrite anything."""

import os
import sys
from itertools import chain, count
from pathlib import Path

from dflash2.errors import DFlash2Error


def new_file(path: Path) -> Path:
    """Checked before the run, which may take an hour."""
    if path.exists():
        raise DFlash2Error(f"{path} exists already. Remove it, or give --out another name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise DFlash2Error(f"{path} cannot be written. Give --out a file in an existing folder that you may write to.")
    return path


def save(path: Path, content: str, what: str) -> None:
    """If another run has taken the name meanwhile, this one's gains a number."""
    for free in chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2))):
        try:
            with free.open("x", encoding="utf-8", errors="replace") as file:
                file.write(content)
        except FileExistsError:
            continue
        except OSError as error:
            raise DFlash2Error(f"The results above could not be saved to {free} ({error.strerror}).") from None
        print(f"Saved {what} to {free}", file=sys.stderr)
        return


def progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr)
