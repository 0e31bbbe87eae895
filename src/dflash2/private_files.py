"""Files from which a user's text can be read or recovered."""

import os
from pathlib import Path
from typing import BinaryIO, Literal


def open_private(path: Path, mode: Literal["wb", "ab"]) -> BinaryIO:
    """A file that this creates is readable by its owner alone, from its first byte and whatever the umask."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
