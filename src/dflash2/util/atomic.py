"""Writing a file so that a kill leaves the old one or the new one, never half of either."""

import os
from pathlib import Path

from dflash2.errors import DFlash2Error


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
