"""A run's folder: its settings, and the checkpoints from which it can resume (docs/training.md)."""

import json
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from torch import Tensor

from dflash2.errors import DFlash2Error, notices
from dflash2.util.fields import Fields
from dflash2.util.files import write_atomically

Metrics = list[dict[str, float]]

RUN_VERSION = 3
_KEPT_CHECKPOINTS = 2


@dataclass
class State:
    """A run's progress, stored in each checkpoint under these names."""

    step: int = 0
    seconds: float = 0
    writing_seconds: float = 0  # spent on rollouts
    stepping_seconds: float = 0  # spent on optimiser steps
    evaluating_seconds: float = 0  # that the latest held-out acceptance took
    rounds: int = 0
    buffered_rounds: int = 0
    steps_due: int = 0  # before the next round
    written_tokens: int = 0  # the reply tokens generated
    trained_tokens: float = 0  # `written_tokens`, less the share that the steps still due will train on
    anchors: int = 0
    bad_steps: int = 0  # skipped because the gradient was not finite
    skipped_prompts: dict[str, int] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=list)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._run = path / "run"
        self.replies = self._run / "replies"
        self._record_path = self._run / "run.json"
        self._lock = filelock.FileLock(self._run / "lock")
        self._read_record()  # so that a folder is refused before a model is loaded for it

    def _read_record(self) -> None:
        path = self.path
        self._record = Fields.read(self._record_path, required=False)
        if (version := self._record.get("format_version", int, 1)) > RUN_VERSION:
            self._record.fail("format_version", f"is {version}, and this release reads {RUN_VERSION}; upgrade dflash2")
        if self._record.get("finished", bool, False):
            raise DFlash2Error(f"{path} holds a finished run. To continue from it, pass it as --init with a new --out.")
        if not self._record.values and path.exists() and (path.is_file() or set(path.iterdir()) - {self._run}):
            raise DFlash2Error(f"{path} exists already and is not a training run. Give --out a new or empty folder.")

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Lock the folder and record the settings. If it holds checkpoints, their settings must be the same."""
        try:
            self._run.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise DFlash2Error(f"Another process is training in {self.path}. Stop it, or use another --out.") from None
        except OSError as error:
            raise DFlash2Error(f"{self.path} cannot be written ({error.strerror}). Use another --out.") from None
        self._read_record()  # another run may have begun or finished here while this one loaded its model
        now = json.loads(json.dumps(settings))
        before = _upgraded_settings(self._record)
        # A setting that was added or removed between releases does not count as changed.
        changed = [
            f"{key} was {_shown(was)}, and is now {_shown(now[key])}"
            for key, was in before.items()
            if now.get(key, was) != was
        ]
        if changed and self._checkpoints():
            raise DFlash2Error(
                f"{self.path} holds an unfinished run with other settings: {'; '.join(changed)}. "
                "Repeat its command to resume it, or pass it as --init with a new --out."
            )
        if any(now.get(key, was) != was for key, was in before.items() if key not in ("minutes", "tokens")):
            shutil.rmtree(self.replies, ignore_errors=True)
        self.replies.mkdir(0o700, exist_ok=True)  # they hold the text of the prompts
        self._write_record(now, finished=False)

    def stored(self, setting: str) -> Any:
        """A setting's value in the run that is being resumed, if one is."""
        return self._record.get("settings", dict, {}).get(setting) if self._checkpoints() else None

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        progress = json.dumps(asdict(state))
        content = safetensors.torch.save(tensors, {"state": progress, "crc32": _checksum(progress, tensors)})
        write_atomically(self._run / f"step-{state.step:09d}.safetensors", content)
        for old in self._checkpoints()[_KEPT_CHECKPOINTS:]:
            old.unlink()

    def latest(self) -> tuple[State, dict[str, Tensor]] | None:
        """The newest checkpoint that is not damaged."""
        for path in self._checkpoints():
            with suppress(safetensors.SafetensorError, OSError, ValueError, KeyError):
                with safetensors.safe_open(path, "pt", backend="pread") as file:
                    metadata = file.metadata() or {}
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                checksum = _checksum(metadata["state"], tensors)
                # A run of version 1 may have no checksum.
                if metadata.get("crc32", checksum) == checksum:
                    return State(**json.loads(metadata["state"])), tensors
            notices.warning("%s is damaged, so the run resumes from the checkpoint before it.", path)
        if self._checkpoints():
            raise DFlash2Error(
                f"Every checkpoint in {self._run} is damaged. Pass {self.path} as --init with a new --out."
            )
        return None

    def finish(self) -> None:
        self._write_record(self._record.values["settings"], finished=True)
        for path in self._checkpoints():
            path.unlink()
        shutil.rmtree(self.replies, ignore_errors=True)
        self.release()

    def release(self) -> None:
        self._lock.release()

    def _write_record(self, settings: Mapping[str, Any], *, finished: bool) -> None:
        record = {"format_version": RUN_VERSION, "finished": finished, "settings": settings}
        write_atomically(self._record_path, json.dumps(record, indent=2) + "\n")
        self._record = Fields(record, str(self._record_path))

    def _checkpoints(self) -> list[Path]:
        return sorted(self._run.glob("step-*.safetensors"), reverse=True)


def is_finished(path: Path) -> bool:
    return Fields.read(path / "run" / "run.json", required=False).get("finished", bool, False)


def _upgraded_settings(record: Fields) -> dict[str, Any]:
    """The settings of a run of any version, as the current version records them."""
    settings = dict(record.get("settings", dict, {}))
    if record.get("format_version", int, 1) == 1:
        settings.pop("data fingerprint", None)  # it hashed messages and tools as the file spelled them
        unset = dict.fromkeys(["init_model", "revision", "reasoning_effort", "chat_template"])
        settings = unset | {"existing_replies": False, "kv_cache_dtype": "auto"} | settings
    return {"portable": False, "threads": None, "context": None} | settings


def _checksum(progress: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(progress.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _shown(setting: object) -> object:
    return "not set" if setting is None else setting


def write_metrics(folder: Path, metrics: Metrics) -> None:
    write_atomically(folder / "metrics.jsonl", "".join(json.dumps(entry) + "\n" for entry in metrics))
