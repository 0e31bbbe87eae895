"""Write the prompts and the random drafter of the special cases in docs/speed.md. Texts are Python's own."""

import calendar
import colorsys
import fnmatch
import heapq
import inspect
import itertools
import json
import shutil
import statistics
import string
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from dflash2.checkpoint.drafter import BUNDLED
from dflash2.config.options import DEFAULT_MODEL
from dflash2.data.prompts import user_turns
from dflash2.hub import locate
from dflash2.text.template import Message
from dflash2.text.tokenizer import Tokenizer

FUNCTIONS: list[Callable[..., Any]] = [
    colorsys.rgb_to_hsv,
    colorsys.hls_to_rgb,
    colorsys.hsv_to_rgb,
    string.capwords,
    fnmatch.filter,
    calendar.timegm,
    shutil.copyfileobj,
    shutil.copymode,
]
LANGUAGES = [
    "请介绍一下中国的四大发明。",
    "Расскажи, почему небо голубое.",
    "日本の四季について説明してください。",
    "Erkläre, wie ein Fahrrad funktioniert.",
    "Explique pourquoi la mer est salée.",
    "Escribe una receta de tortilla de patatas.",
    "한국의 전통 음식을 소개해 주세요.",
    "Spiega come funziona un vulcano.",
]


def edit(function: Callable[..., Any]) -> str:
    name = function.__name__
    return (
        f"Here is a file:\n```python\n{inspect.getsource(function)}```\n"
        f"Write the whole file again, with `{name}` renamed to `{name}_v2` and nothing else changed."
    )


def passages(tokenizer: Tokenizer, length: int) -> list[str]:
    """Of the language reference. Those of different lengths end alike."""
    text = tokenizer.encode(" ".join(" ".join(topics.values()).split()), framed=False)
    return [tokenizer.decode(text[end - length : end]) for end in range(8000, 64_001, 8000)]


def tasks_after(texts: list[str]) -> list[list[Message]]:
    """Short tasks behind a turn that they have no use for, so that only the context's length differs between sets."""
    members = [(name, getattr(module, name)) for module in (statistics, heapq) for name in module.__all__]
    tasks = [
        f"Write a Python function `{name}`. {str(inspect.getdoc(member)).splitlines()[0]}"
        for name, member in members
        if inspect.isroutine(member)
    ]
    return [
        [*user_turns(text).messages, {"role": "assistant", "content": "I have read it."}, *user_turns(task).messages]
        for task, text in zip(tasks, itertools.cycle(texts))
    ]


def random_drafter(folder: Path) -> None:
    """The bundled drafter, with the values of each matrix shuffled."""
    path = shutil.copytree(BUNDLED, folder) / "compact.safetensors"
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(path)
    for name, value in tensors.items():
        if value.ndim == 2:
            tensors[name] = value.flatten()[torch.randperm(value.numel(), generator=generator)].view_as(value)
    save_file({name: value.clone() for name, value in tensors.items()}, path)


def main(out: Path) -> None:
    tokenizer = Tokenizer(locate(DEFAULT_MODEL))
    explain = [f"{text}\n\nExplain the last paragraph above to a beginner." for text in passages(tokenizer, 7000)]
    questions = {"edits": list(map(edit, FUNCTIONS)), "languages": LANGUAGES, "context-7000": explain}
    sets = {name: [user_turns(text).messages for text in texts] for name, texts in questions.items()}
    sets |= {f"after-{length}": tasks_after(passages(tokenizer, length)) for length in (400, 4000)}
    out.mkdir()
    for name, prompts in sets.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps({"messages": prompt}) + "\n" for prompt in prompts))
    random_drafter(out / "random-drafter")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit("usage: special_cases.py NEW_FOLDER")
    main(Path(sys.argv[1]))
