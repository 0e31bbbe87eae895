"""The prompts of a run: read, split into training and held-out, and shuffled repeatably."""

import hashlib
import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from dflash2.api.prompt_files.prompts import Conversation, read_prompts
from dflash2.api.prompt_files.records import SUFFIXES, data_files, suffix_of
from dflash2.errors import DFlash2Error, notices
from dflash2.util.files import expanded
from dflash2.weights.hub import download

_HUB_FILES = [f"*train*{suffix}" for suffix in (".parquet", ".jsonl", ".json", ".csv", ".jsonl.gz", ".json.gz")]
_TURNS_TOGETHER = 8
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|test|val|valid|validation|dev|eval)(?![a-z])")


def read_data(names: Sequence[str], field: str | None) -> list[Conversation]:
    return [each for name in names for path in _files(name) for each in read_prompts(path, field, skip_bad=True)]


def _files(name: str) -> list[Path]:
    path = expanded(name)
    if path.is_file():
        return [path]
    on_hub = not path.is_dir()
    if on_hub:
        if suffix_of(path) in SUFFIXES or name.count("/") != 1 or name.startswith((".", "/")):
            raise DFlash2Error(f"There is no file {name}. Name a file or a folder of prompts, or a hub data set.")
        path = download(name, "dataset", _HUB_FILES, otherwise="name a local file")
    files = data_files(path)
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
    """Whether a file is for training, by the last split that its path names. None if it names no split."""
    splits = _SPLIT.findall(path.as_posix().lower())
    return bool(splits[-1]) if splits else None


def turns(conversation: Conversation) -> Iterator[Conversation]:
    """One prompt for each place at which the assistant spoke, with the history as it was then."""
    messages = conversation.messages
    asked = False
    for end, message in enumerate(messages):
        if message["role"] == "assistant" and asked:
            yield Conversation(messages[:end], (), conversation.tools, message)
        if message["role"] != "system":
            asked = message["role"] != "assistant"
    yield conversation


class Prompts:
    """The split is by a hash of each session's text, so every run on the same data holds out the same prompts."""

    def __init__(self, conversations: Sequence[Conversation], held_out: int) -> None:
        self.fingerprint = _digest([each[:3] for each in conversations])
        sessions = _sessions(conversations)
        if len(sessions) < 2:
            raise DFlash2Error("Training needs at least two different prompts, and gains from thousands. Add more.")
        held = max(1, min(held_out, len(sessions) // 5))
        self.held_out = [max(session, key=lambda each: len(each.messages)) for session in sessions[:held]]
        self.training: list[Conversation] = []
        self._runs: list[list[Conversation]] = []  # neighbouring turns stay together, and so share their prefill
        seen = {_prefixes(each)[len(each.messages) - 1] for each in conversations}
        for conversation in (each for session in sessions[held:] for each in session):
            prefixes = _prefixes(conversation)
            own = [
                turn
                for turn in turns(conversation)
                if turn is conversation or prefixes[len(turn.messages) - 1] not in seen
            ]
            seen.update(prefixes)
            self.training += own
            self._runs += [own[start : start + _TURNS_TOGETHER] for start in range(0, len(own), _TURNS_TOGETHER)]

    def take(self, start: int, count: int, seed: str) -> list[Conversation]:
        """`count` prompts from index `start` of an endless sequence of epochs, each shuffled anew."""
        taken: list[Conversation] = []
        while len(taken) < count:
            epoch, offset = divmod(start + len(taken), len(self.training))
            runs = random.Random(f"{seed} {epoch}").sample(self._runs, len(self._runs))
            taken += [turn for run in runs for turn in run][offset : offset + count - len(taken)]
        return taken


def _sessions(conversations: Sequence[Conversation]) -> list[list[Conversation]]:
    """A conversation belongs with the longest one that continues it, as an agent's requests do in a log.

    Sessions are ordered by a hash of the first user message, or of all their text if others open alike.
    """
    prefixes = list(map(_prefixes, conversations))
    longest: dict[str, str] = {}
    for each in sorted(prefixes, key=lambda each: (len(each), each[-1])):
        longest |= dict.fromkeys(each, each[-1])
    sessions: dict[str, list[Conversation]] = {}
    for conversation, each in zip(conversations, prefixes, strict=True):
        sessions.setdefault(longest[each[-1]], []).append(conversation)
    openings = {
        whole: _digest(next((message for message in session[0].messages if message["role"] == "user"), None))
        for whole, session in sessions.items()
    }
    counts = Counter(openings.values())
    order = sorted(sessions, key=lambda whole: openings[whole] if counts[openings[whole]] == 1 else whole)
    return [sessions[whole] for whole in order]


def _prefixes(conversation: Conversation) -> list[str]:
    """A hash of the conversation up to each of its messages and later turns."""
    parts = [*conversation.messages, *conversation.follow_ups]
    return list(accumulate(parts, lambda before, part: _digest([before, part]), initial=""))[1:]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
