"""The folder of `serve --record`: a JSON line for each reply, in files of which the oldest are deleted."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dflash2.chat.template import Message
from dflash2.errors import DFlash2Error, notices
from dflash2.util.files import open_private

RECORD_VERSION = 1
_VERSION_KEY = "dflash2_record"
_NAME = re.compile(r"requests-\d{20}\.jsonl")
_PARTIAL = ".requests.partial"
_FILES = 8  # so many files share the limit, so that making room deletes only a part of the records
_MAX_FILE_BYTES = 64 << 20


def recorded_files(folder: Path) -> list[Path]:
    """The files of `--record` in a folder, the oldest first."""
    return sorted(path for path in folder.glob("*.jsonl") if _NAME.fullmatch(path.name))


def check_record_version(row: Mapping[str, Any], where: str) -> None:
    if (version := row.get(_VERSION_KEY, RECORD_VERSION)) != RECORD_VERSION:
        raise DFlash2Error(
            f"{where} is a record of version {version!r:.20}, and this release reads {RECORD_VERSION}. Upgrade dflash2."
        )


class TrafficLog:
    """Its files take at most `limit` bytes. A kill can cut only a file's last line short, and never its first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._lock = threading.Lock()
        self._path: Path | None = None  # the file that is being appended to
        self._problems: set[str] = set()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._sizes = {path: path.stat().st_size for path in recorded_files(folder)}
        except OSError as error:
            raise DFlash2Error(f"--record {folder} cannot be used ({error.strerror}). Name another folder.") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise DFlash2Error(f"--record {folder} cannot be written. Name another folder.")

    def add(self, model: str, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> None:
        """The last message is the reply. Any thread may call this, and a failure only loses the record."""
        row = {_VERSION_KEY: RECORD_VERSION, "time": int(time.time()), "model": model, "messages": messages}
        line = f"{json.dumps(row | {'tools': tools} if tools else row)}\n".encode()
        with self._lock:
            try:
                if len(line) <= self._limit:
                    self._append(line)
                else:
                    self._warn("a request is larger than --record-gb")
            except OSError as error:
                self._path = None
                self._warn(f"the folder cannot be written ({error.strerror})")

    def _append(self, line: bytes) -> None:
        if self._path is None or self._sizes[self._path] + len(line) > min(self._limit // _FILES, _MAX_FILE_BYTES):
            self._path = self._folder / f"requests-{time.time_ns():020d}.jsonl"
        self._sizes[self._path] = self._sizes.get(self._path, 0) + len(line)
        while sum(self._sizes.values()) > self._limit:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            del self._sizes[oldest]
        written = self._path if self._path.exists() else self._folder / _PARTIAL
        with open_private(written, "ab" if written == self._path else "wb") as file:
            file.write(line)
        written.replace(self._path)

    def _warn(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            notices.warning("Some replies are not recorded in %s: %s.", self._folder, problem)
