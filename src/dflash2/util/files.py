"""Reading the text in a file, and writing files that only their owner can read."""

import json
import os
from pathlib import Path
from typing import BinaryIO, Literal

from dflash2.errors import DFlash2Error


def decode_text(data: bytes, source: object) -> str:
    """UTF-8, or UTF-16 or UTF-32 by their byte order mark. `source` names the file in an error."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: len(data) - len(error.object) + error.start].decode(encoding, "ignore").count("\n") + 1
        raise DFlash2Error(
            f"{source}, line {line}, is not valid {error.encoding.upper()}: it has the byte "
            f"0x{error.object[error.start]:02x}. Repair that line, or save the whole as UTF-8."
        ) from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise DFlash2Error(f"{path} cannot be read ({error.strerror}). Check it and its permissions.") from None


def open_private(path: Path, mode: Literal["wb", "ab"]) -> BinaryIO:
    """For files from which a user's text can be recovered: only their owner can read them, whatever the umask."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
