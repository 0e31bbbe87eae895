"""Reading the text in a file, and writing files: whole or not at all, and privately."""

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


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise DFlash2Error(f"{path} cannot be written ({error.strerror}). Free disk space and try again.") from None
    finally:
        partial.unlink(missing_ok=True)


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, which a shell leaves alone in quotes and after `--option=`. An unknown `~user` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
