"""The header of one GGUF file: its metadata, and where each tensor lies.

    "GGUF", version u32, tensor count u64, metadata count u64
    for each metadata entry: key, value type u32, value
    for each tensor: name, number of axes u32, sizes u64 (the last axis first), type u32, offset u64
    padding up to `general.alignment`, then the tensors' data

Numbers are little-endian. A string is a u64 length and UTF-8 bytes. An array is an item type u32, a u64 length and
the items. Nothing in a file is trusted: every count is checked against a limit before it is allocated or looped over.
"""

import io
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.util.fields import Fields

# Qwen3.8's vocabulary of 248,320 tokens needs about 750,000 array items.
MAX_HEADER_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 2 << 20  # in all arrays together
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
_MAX_NAME_BYTES = 256
_MAX_AXES = 4
_MAX_AXIS_SIZE = 1 << 24

# By value type: the scalars, as the struct module and NumPy spell them.
_SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order
    type_id: int
    path: Path
    offset: int  # in bytes, from the start of the file
    version: tuple[int, ...]  # the `file_version` from which this entry was read


class Metadata(Fields):
    """A user can edit a config.json, but not this, so the errors give other advice."""

    def fail(self, key: str, problem: str, error: type[DFlash2Error] = DFlash2Error) -> NoReturn:
        advice = "Use the model's safetensors files" if error is UnsupportedError else "Fetch or convert the file again"
        super().fail(key, f"{problem}. {advice}", error)

    def _missing(self, key: str, kind: type) -> NoReturn:
        self.fail(key, "is missing")


@dataclass(frozen=True)
class Header:
    metadata: Fields
    tensors: list[TensorInfo]
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except FileNotFoundError:
        raise DFlash2Error(f"{path} is missing. Fetch or copy it again.") from None
    except OSError as error:
        raise DFlash2Error(f"{path} cannot be read ({error.strerror}). Check it and its permissions.") from None


def file_version(file: BinaryIO) -> tuple[int, ...]:
    """It changes when the file is replaced or written to."""
    try:
        status = os.fstat(file.fileno())
    except io.UnsupportedOperation:  # it is on the hub
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def damaged(path: Path, evidence: str) -> NoReturn:
    raise DFlash2Error(f"{path} is damaged or cut short ({evidence}). Fetch or copy it again.")


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._version = file_version(file)
        self._bytes_left = min(self._file_size, MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS

    def header(self) -> Header:
        self._check_format()
        tensor_count = self._count("tensors", MAX_ENTRIES)
        entry_count = self._count("metadata entries", MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(entry_count):
            key = self._name()
            if key in values:
                damaged(self._path, f"it has the key {key} twice")
            try:
                values[key] = self._value(self._scalar("<I"))
            except UnicodeDecodeError:
                damaged(self._path, f"its {key} is not valid UTF-8")
        metadata = Metadata(values, str(self._path))
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.positive("general.alignment", int, 32)
        if alignment.bit_count() != 1:
            damaged(self._path, f"its alignment, {alignment}, is no power of two")
        data_start = self._file.tell() + -self._file.tell() % alignment
        tensors = []
        for name, shape, type_id, offset in entries:
            if offset % alignment:
                damaged(self._path, f"the offset of {name} is not aligned")
            tensors.append(TensorInfo(name, shape, type_id, self._path, data_start + offset, self._version))
        return Header(metadata, tensors, self._file_size)

    def _check_format(self) -> None:
        path = self._path
        magic = self._file.read(4)
        self._bytes_left -= len(magic)
        if magic != b"GGUF":
            if b"GGUF".startswith(magic):
                damaged(path, f"it has only {len(magic)} bytes")
            if magic + self._file.read(19) == b"version https://git-lfs":
                raise DFlash2Error(
                    f"{path} is a Git LFS pointer, without the weights. Run `git lfs pull` in its folder."
                )
            raise DFlash2Error(
                f"{path} is a file, but not in the GGUF format. Name a GGUF file, or the folder that holds "
                "config.json and the .safetensors files."
            )
        version = self._scalar("<I")
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{path} is a GGUF file for big-endian machines. Take the ordinary file instead.")
        if version not in (2, 3):
            raise UnsupportedError(
                f"{path} has GGUF version {version}, and only versions 2 and 3 are read. Take another copy."
            )

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._name()
        axes = self._scalar("<I")
        if not 1 <= axes <= _MAX_AXES:
            damaged(self._path, f"{name} claims {axes:,} axes")
        shape = tuple(reversed([self._scalar("<Q") for _ in range(axes)]))
        if not all(1 <= size <= _MAX_AXIS_SIZE for size in shape):
            damaged(self._path, f"{name} claims the shape {list(shape)}")
        type_id = self._scalar("<I")
        offset = self._scalar("<Q")
        return name, shape, type_id, offset

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _FLOAT32:  # as the shortest decimal, so that 1e-05 does not come back as 9.999999747e-06
            return float(str(np.float32(self._scalar("<f"))))
        if kind != _ARRAY:
            return self._scalar(self._layout(kind))
        item_kind = self._scalar("<I")
        count = self._count("array items", self._items_left)
        self._items_left -= count
        if item_kind == _STRING:
            return [self._string() for _ in range(count)]
        layout = self._layout(item_kind)
        return np.frombuffer(self._take(count * struct.calcsize(layout)), layout).tolist()

    def _layout(self, kind: int) -> str:
        if kind not in _SCALARS:
            damaged(self._path, f"its metadata has a value of the unknown type {kind}")
        return _SCALARS[kind]

    def _name(self) -> str:
        """A key or a tensor's name. Messages quote them, so they must be short and printable."""
        name = self._take(self._count("bytes in a name", _MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            damaged(self._path, "a name in its header is not text")
        return name

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def _count(self, what: str, limit: int) -> int:
        count = self._scalar("<Q")
        if count > limit:
            damaged(self._path, f"its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _scalar(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0 or len(data := self._file.read(size)) < size:
            beyond = "the end of the file" if self._file_size <= MAX_HEADER_BYTES else f"{MAX_HEADER_BYTES >> 20} MiB"
            damaged(self._path, f"its header runs past {beyond}")
        return data
