"""The prompt sets of a benchmark: the five that DFlash's authors use, and the user's own files."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dflash2.api.prompt_files.prompts import Conversation, read_prompts, user_turns
from dflash2.api.prompt_files.records import data_files
from dflash2.api.prompt_files.traffic import recorded_files
from dflash2.errors import DFlash2Error
from dflash2.util.files import expanded
from dflash2.weights.hub import download


class KnownDataset(NamedTuple):
    repository: str
    files: str  # a glob
    field: str | None = None
    prefix: str = ""
    suffix: str = ""


# The wording around each prompt is the authors' protocol; figures are comparable only with it.
_STEPWISE = "\nPlease reason step by step, and put your final answer within \\boxed{}."
_SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n"
KNOWN = {
    "gsm8k": KnownDataset("openai/gsm8k", "main/test-*.parquet", "question", suffix=_STEPWISE),
    "math500": KnownDataset("HuggingFaceH4/MATH-500", "test.jsonl", "problem", suffix=_STEPWISE),
    "humaneval": KnownDataset("openai/openai_humaneval", "openai_humaneval/test-*.parquet", "prompt", _SOLVE, "\n```"),
    "mbpp": KnownDataset("google-research-datasets/mbpp", "sanitized/test-*.parquet", "prompt"),
    "mt-bench": KnownDataset("HuggingFaceH4/mt_bench_prompts", "data/train-*.parquet"),
}


def load_datasets(
    names: Sequence[str], count: int | None, *, folder: Path | None = None, field: str | None = None
) -> dict[str, list[Conversation]]:
    """`count` or all conversations of each set, shuffled as the authors do. Known sets are in `folder` or the hub."""
    datasets = {}
    for name in names:
        path = expanded(name)
        files = data_files(path) if path.is_dir() and not _known_name(name) else [path] * path.is_file()
        if files and (path.is_file() or not any(_known_name(file.stem) for file in files)):
            read = (each for file in files for each in read_prompts(file, field))
            conversations = _read_recorded(path) if recorded_files(path) else list(read)
            name = path.name if path.name not in datasets else name
        elif known := _known_name(name):
            name = known
            conversations = _read_known(known, folder)
        else:
            problem = "is a folder; pass it as --data-dir" if path.is_dir() else "is no file and no known set"
            raise DFlash2Error(f"{name} {problem}. Give the path of a file of prompts, or any of: {', '.join(KNOWN)}.")
        random.Random(42).shuffle(conversations)
        datasets[name] = conversations[:count]
    return datasets


def _read_recorded(folder: Path) -> list[Conversation]:
    """Each recorded prompt once. A file may end in a line that a server is still writing, or that a kill cut short."""
    conversations = (each for path in recorded_files(folder) for each in read_prompts(path, skip_bad=True))
    return list({json.dumps(each[:3]): each for each in conversations}.values())


def _known_name(name: str) -> str | None:
    def normalised(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    return next((known for known in KNOWN if normalised(known) == normalised(name)), None)


def _read_known(name: str, folder: Path | None) -> list[Conversation]:
    known = KNOWN[name]
    if folder is None:
        otherwise = f"pass --data-dir with a folder that holds {name}.jsonl"
        folder = download(known.repository, "dataset", [known.files], otherwise=otherwise)
        paths = sorted(folder.glob(known.files))
    else:
        paths = [path for path in data_files(folder) if _known_name(path.name.partition(".")[0]) == name][:1]
    if not paths:
        raise DFlash2Error(f"{folder} has no file for {name}. Pass --data-dir with a folder that holds {name}.jsonl.")
    return [
        user_turns(known.prefix + conversation.messages[-1]["content"] + known.suffix, *conversation.follow_ups)
        for path in paths
        for conversation in read_prompts(path, known.field)
    ]
