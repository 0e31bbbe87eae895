"""Prefixes on disk, for the next start of a server: a file for each full block, and one for each snapshot."""

import hashlib
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.segments import KV_BLOCK_SIZE
from dflash2.engine.contracts import Target
from dflash2.engine.kv_cache.pool import BlockPool
from dflash2.engine.kv_cache.prefix import Prefix, Snapshot
from dflash2.errors import DFlash2Error, notices
from dflash2.util.files import open_private

_MAGIC = b"dflash2-kv"
_VERSION = 1
_HEADER = struct.Struct("<10sHI")  # the magic, the version, and a CRC-32 of the file's name and its content
_NAME = re.compile(r"[0-9a-f]{64}\.(block|(\d+)\.state)")


class _File(NamedTuple):
    """A full block, or a snapshot with the block that it ends in."""

    name: str
    length: int  # the tokens up to its end
    snapshot: Snapshot | None = None


class DiskCache:
    """The files are in `folder`/kv, which only its owner can enter. Past `limit` bytes, the least recently used go.

    `identity` is everything but the tokens that decides a KV cache's bytes. It is part of each file's name, so the
    files of other models and settings are never read.
    """

    def __init__(self, folder: Path, limit: int, identity: str, target: Target) -> None:
        if target.state_bytes(1) and not target.portable_states:
            raise DFlash2Error(
                "--cache-dir cannot store the recurrent or sliding-window layers of a model that runs through "
                "transformers. Leave it out."
            )
        self.folder = folder / "kv"
        self.limit = limit
        self._identity = hashlib.sha256(f"{_VERSION} {identity}".encode(errors="surrogatepass")).digest()
        self._target = target
        self._has_states = target.state_bytes(1) > 0
        self._warned = False
        try:
            self._make_folder()
            self.folder.chmod(0o700)
            found = {path.name: path.stat() for path in self.folder.iterdir() if _NAME.fullmatch(path.name)}
        except OSError as error:
            raise DFlash2Error(f"--cache-dir {folder} cannot be used ({error.strerror}). Name another.") from None
        # The size of each file, of any model, least recently used first.
        self._sizes = {name: found[name].st_size for name in sorted(found, key=lambda name: found[name].st_mtime_ns)}
        self._evict_for(0)

    def restore(self, pool: BlockPool, prefix: Prefix, limit: int) -> Snapshot | None:
        """Extend a new prefix to at most `limit` tokens. Returns a hybrid's snapshot at the new length."""
        snapshots = self._stored_snapshots(prefix, limit) if self._has_states else []
        if self._has_states:
            limit = snapshots[0].length if snapshots else 0
        loaded = prefix.length
        for file in self._blocks(prefix, prefix.length, limit):
            if (data := self._read(file.name, pool.block_bytes)) is None:
                break
            pool.write(_last_block(prefix, file.length), data)
            loaded = file.length
        if not self._has_states:
            prefix.length = loaded
        for name, length, _ in snapshots:
            if length // KV_BLOCK_SIZE > loaded // KV_BLOCK_SIZE:
                continue
            size = self._target.state_bytes(length)
            if (data := self._read(name, size + pool.block_bytes)) is not None:
                pool.write(_last_block(prefix, length), data[size:])
                prefix.length = length
                return Snapshot(length, self._target.state_from_bytes(length, data[:size]), pinned=True)
        return None

    def save(self, pool: BlockPool, prefix: Prefix) -> None:
        """Store as much of the prefix's start as the limit allows. A hybrid stores only its prompt's snapshots."""
        snapshots = [each for each in prefix.snapshots if each.length <= min(prefix.length, prefix.prompt_length)]
        length = max((each.length for each in snapshots), default=0) if self._has_states else prefix.length
        files = [*self._blocks(prefix, 0, length), *(self._snapshot(prefix, each.length, each) for each in snapshots)]
        sizes = {}
        free = self.limit
        for file in sorted(files, key=lambda file: file.length):
            size = _HEADER.size + pool.block_bytes + (self._target.state_bytes(file.length) if file.snapshot else 0)
            if (free := free - size) >= 0:
                sizes[file] = size
        listed = {file for file in sizes if self._sizes.pop(file.name, None) == sizes[file]}
        self._evict_for(sum(sizes.values()))
        self._sizes |= {file.name: sizes[file] for file in reversed(sizes)}  # so that the end is evicted first
        for file in reversed(sizes):
            try:
                if file not in listed or not (self.folder / file.name).exists():
                    self._make_folder()  # a user may have deleted it, to clear the cache
                    state = self._target.state_to_bytes(file.snapshot.state) if file.snapshot else []
                    self._write(file.name, state + pool.read(_last_block(prefix, file.length)))
                os.utime(self.folder / file.name, ns=(time.time_ns(),) * 2)
            except OSError as error:
                self._delete(file.name)
                self._warn(f"cannot be written ({error.strerror})")

    def _make_folder(self) -> None:
        for each in (self.folder.parent, self.folder):
            each.mkdir(0o700, parents=True, exist_ok=True)

    def _blocks(self, prefix: Prefix, start: int, end: int) -> Iterator[_File]:
        """The full blocks that end after `start`, and at or before `end`."""
        for length in range(start - start % KV_BLOCK_SIZE + KV_BLOCK_SIZE, end + 1, KV_BLOCK_SIZE):
            yield _File(f"{self._key(prefix, length)}.block", length)

    def _snapshot(self, prefix: Prefix, length: int, snapshot: Snapshot | None = None) -> _File:
        return _File(f"{self._key(prefix, length)}.{length}.state", length, snapshot)

    def _stored_snapshots(self, prefix: Prefix, limit: int) -> list[_File]:
        """The stored snapshots that are longer than the prefix, the longest first."""
        lengths = {int(name.split(".")[1]) for name in self._sizes if name.endswith(".state")}
        files = [self._snapshot(prefix, at) for at in sorted(lengths, reverse=True) if prefix.length < at <= limit]
        return [file for file in files if file.name in self._sizes]

    def _key(self, prefix: Prefix, length: int) -> str:
        return hashlib.sha256(self._identity + prefix.hashes.of(length)).hexdigest()

    def _read(self, name: str, size: int) -> Tensor | None:
        """A file's `size` bytes, or None if it is missing or damaged."""
        if name not in self._sizes:
            return None
        data = torch.empty(size, dtype=torch.uint8)
        with suppress(OSError), (self.folder / name).open("rb") as file:
            header = file.read(_HEADER.size)
            if file.readinto(data.numpy().data) == size and header == _header(name, [data]):
                return data
            self._warn("holds a damaged entry")
        self._delete(name)
        return None

    def _write(self, name: str, parts: list[Tensor]) -> None:
        """A file that a kill cuts short fails its checksum, so it needs neither a rename nor a sync."""
        with open_private(self.folder / name, "wb") as file:
            file.write(_header(name, parts))
            file.writelines(part.numpy().data for part in parts)

    def _evict_for(self, size: int) -> None:
        excess = sum(self._sizes.values()) + size - self.limit
        while excess > 0:
            oldest = next(iter(self._sizes))
            excess -= self._sizes[oldest]
            self._delete(oldest)

    def _delete(self, name: str) -> None:
        del self._sizes[name]
        with suppress(OSError):
            (self.folder / name).unlink()

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            notices.warning("The prefix cache in %s %s. What it lacks is computed again.", self.folder, problem)


def _last_block(prefix: Prefix, length: int) -> int:
    return prefix.blocks[(length - 1) // KV_BLOCK_SIZE]


def _header(name: str, parts: list[Tensor]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in parts:
        checksum = zlib.crc32(part.numpy().data, checksum)
    return _HEADER.pack(_MAGIC, _VERSION, checksum)
