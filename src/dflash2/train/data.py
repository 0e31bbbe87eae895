"""The prompts of a run: read, split into training and held-out, and shuffled repeatably."""

import hashlib
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dflash2.data.prompts import Conversation, read_prompts
from dflash2.data.records import SUFFIXES
from dflash2.errors import DFlash2Error, notices
from dflash2.hub import download, expanded

_HUB_FILES = [f"*train*{suffix}" for suffix in (".parquet", ".jsonl", ".json", ".csv")]
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|test|val|valid|validation|dev|eval)(?![a-z])")


def read_data(names: Sequence[str], field: str | None) -> list[Conversation]:
    return [each for name in names for path in _files(name) for each in read_prompts(path, field, skip_bad=True)]


def _files(name: str) -> list[Path]:
    path = expanded(name)
    if path.is_file():
        return [path]
    on_hub = not path.is_dir()
    if on_hub:
        if path.suffix.lower() in SUFFIXES or name.count("/") != 1 or name.startswith((".", "/")):
            raise DFlash2Error(f"There is no file {name}. Name a file or a folder of prompts, or a hub data set.")
        path = download(name, "dataset", _HUB_FILES, otherwise="name a local file")
    files = [file for file in sorted(path.rglob("*")) if file.suffix.lower() in SUFFIXES and file.is_file()]
    in_training = {file: _in_training_split(file.relative_to(path)) for file in files}
    if on_hub:  # its cached snapshot also holds whatever was fetched for other purposes
        files = [file for file in files if in_training[file]]
    elif any(in_training.values()) and (others := [file for file in files if in_training[file] is False]):
        notices.warning("Test and validation files left out: %d. The first is %s.", len(others), others[0])
        files = [file for file in files if in_training[file] is not False]
    if not files:
        raise DFlash2Error(f"{name} holds no training files that end in {', '.join(SUFFIXES)}. Name the files instead.")
    return files


def _in_training_split(path: Path) -> bool | None:
    """By the last split that its path names, if it names any."""
    splits = _SPLIT.findall(path.as_posix().lower())
    return bool(splits[-1]) if splits else None


def turns(conversation: Conversation) -> Iterator[Conversation]:
    """One prompt for each place at which the assistant spoke, with the history as it was then."""
    messages = conversation.messages
    for end in range(1, len(messages)):
        if messages[end]["role"] == "assistant" and messages[end - 1]["role"] not in ("assistant", "system"):
            yield Conversation(messages[:end], (), conversation.tools)
    yield conversation


class Prompts:
    """The split is by a hash of the first user message, so every run on the same data holds out the same prompts."""

    def __init__(self, conversations: Sequence[Conversation], held_out: int) -> None:
        self.fingerprint = _digest(conversations)
        by_first_message: dict[str, list[Conversation]] = {}
        for conversation in conversations:
            first = next((message for message in conversation.messages if message["role"] == "user"), None)
            by_first_message.setdefault(_digest(first), []).append(conversation)
        if len(by_first_message) < 2:
            raise DFlash2Error("Training needs at least two different prompts, and gains from thousands. Add more.")
        groups = [by_first_message[key] for key in sorted(by_first_message)]
        held = max(1, min(held_out, len(groups) // 5))
        self.held_out = [group[0] for group in groups[:held]]
        self.training = [turn for group in groups[held:] for conversation in group for turn in turns(conversation)]

    def take(self, start: int, count: int, seed: str) -> list[Conversation]:
        """`count` prompts from index `start` of an endless sequence of epochs, each shuffled anew."""
        taken: list[Conversation] = []
        while len(taken) < count:
            epoch, offset = divmod(start + len(taken), len(self.training))
            order = random.Random(f"{seed} {epoch}").sample(self.training, len(self.training))
            taken += order[offset : offset + count - len(taken)]
        return taken


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
