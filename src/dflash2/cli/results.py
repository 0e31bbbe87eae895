"""What `bench` and `analyze` share: progress, and result files that never overwrite anything."""

import os
import sys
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
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(content)
    except OSError as error:
        raise DFlash2Error(f"The results above could not be saved to {path} ({error.strerror}).") from None
    print(f"Saved {what} to {path}", file=sys.stderr)


def progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr)
