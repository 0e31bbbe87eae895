"""A full disk, for one file."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def full_disk(path):
    """`path.open` still creates the file, and a write to it stores one character and then fails."""
    real_open = Path.open

    def open_on_full_disk(self, *arguments, **options):
        file = real_open(self, *arguments, **options)
        real_write = file.write

        def write(text):
            real_write(text[:1])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if self == path:
            file.write = write
        return file

    with mock.patch.object(Path, "open", open_on_full_disk):
        yield
