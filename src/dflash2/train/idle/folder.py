"""The folder of `serve --learn`: a drafter as `train` writes it, and learn.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from dflash2.errors import DFlash2Error
from dflash2.loader.drafter_files import TrainedFor, write_drafter
from dflash2.util.fields import Fields
from dflash2.util.files import write_atomically

LEARN_VERSION = 1
_STATE = "learn.json"
_LOCK = ".lock"


class LearnFolder:
    """Only the weights and learn.json ever change, each by a rename, so a kill leaves a whole drafter.

    Attributes:
        retained: The drafter's acceptance on general text, as a share of what it was before any learning.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / _LOCK, mode=0o600, thread_local=False)
        state = Fields.read(path / _STATE, required=False)
        if (version := state.positive("format_version", int, 1)) > LEARN_VERSION:
            state.fail("format_version", f"is {version}, and this release reads {LEARN_VERSION}; upgrade dflash2")
        self.retained = state.positive("retained", float, 1.0)
        ours = {_LOCK, f".{_STATE}.partial"}
        if not state.values and (path.is_file() or {each.name for each in path.glob("*")} - ours):
            raise DFlash2Error(
                f"{path} exists already and is not a folder of --learn. Give --learn a new or empty one. "
                "To start from a drafter, pass that as --draft."
            )

    @property
    def has_drafter(self) -> bool:
        return any(self.path.glob("*.safetensors"))

    def claim(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise DFlash2Error(f"Another server is learning in {self.path}. Stop it, or use another folder.") from None
        except OSError as error:
            raise DFlash2Error(f"--learn {self.path} cannot be used ({error.strerror}). Name another.") from None

    def save(
        self, config: Mapping[str, Any], weights: Mapping[str, Tensor], frequent: Tensor, target: TrainedFor
    ) -> None:
        state = {"format_version": LEARN_VERSION, "retained": self.retained}
        write_atomically(self.path / _STATE, json.dumps(state, indent=2) + "\n")
        write_drafter(self.path, config, weights, frequent, target)
        for file in self.path.iterdir():
            if file.suffix in (".json", ".safetensors"):
                file.chmod(0o600)

    def release(self) -> None:
        self._lock.release()
