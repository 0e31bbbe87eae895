"""The saved results: a JSON file for each part, which says where it was measured."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from inputs import SCRIPTS
from peer import output_of

from dflash2.errors import DFlash2Error
from dflash2.util import system
from dflash2.util.atomic import write_atomically

FORMAT_VERSION = 1
_CODE = ["src", "csrc", "CMakeLists.txt", ":!*.md"]


@dataclass(frozen=True)
class Origin:
    commit: str  # the last that changed the code, so that committing the figures does not outdate them
    machine: str  # in words
    hardware: dict[str, object]
    llama_cpp: str | None  # its version

    @classmethod
    def here(cls, machine: str | None, llama_cpp: str | None) -> "Origin":
        git = ["git", "-C", SCRIPTS.parent]
        commit = output_of([*git, "log", "-1", "--format=%h", "--", *_CODE]).strip()
        if changes := output_of([*git, "diff", "HEAD", "--", *_CODE]):
            commit += f" with uncommitted changes ({hashlib.sha256(changes.encode()).hexdigest()[:6]})"
        hardware = system.describe(torch.device("cpu"))
        return cls(commit, machine or f"{hardware['threads']} threads of {hardware['processor']}", hardware, llama_cpp)

    def __str__(self) -> str:
        peer = f", beside llama.cpp {self.llama_cpp}" if self.llama_cpp else ""
        return f"on {self.machine}, at commit {self.commit}{peer}"


@dataclass(frozen=True)
class Result:
    origin: Origin
    data: Any
    seconds: float
    complete: bool  # if not, the part failed after a whole round, and `data` has the rounds until then


def save(folder: Path, name: str, result: Result) -> None:
    write_atomically(folder / f"{name}.json", json.dumps({"format_version": FORMAT_VERSION} | asdict(result)))


def load(folder: Path) -> dict[str, Result]:
    return {path.stem: _read(path) for path in sorted(folder.glob("*.json"))}


def _read(path: Path) -> Result:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format is version {version}, and this script's {FORMAT_VERSION}")
        return Result(**fields | {"origin": Origin(**fields["origin"])})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DFlash2Error(f"{path} is not a part's result ({error}). Remove it, to measure that part again.") from None
