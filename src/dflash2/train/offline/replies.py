"""Replies on disk, with the hidden states that training needs of them."""

import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch

from dflash2.train.carry.fit import Contexts
from dflash2.train.recorder import Sample
from dflash2.util.files import write_atomically

_TENSORS = ("tokens", "features", "finals")


def save_replies(path: Path, samples: Sequence[Sample], **notes: Any) -> None:
    tensors = {f"{index}.{name}": getattr(each, name) for index, each in enumerate(samples) for name in _TENSORS}
    metadata = {"reply_starts": json.dumps([each.reply_start for each in samples]), "notes": json.dumps(notes)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_replies(path: Path) -> tuple[list[Sample], dict[str, Any]]:
    """The samples, which are mapped and so take no memory until they are read, and the notes."""
    samples = []
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        for index, start in enumerate(json.loads(metadata["reply_starts"])):
            tokens, features, finals = (file.get_tensor(f"{index}.{name}") for name in _TENSORS)
            samples.append(Sample(tokens, start, features, finals))
    return samples, json.loads(metadata["notes"])


def saved_contexts(path: Path, samples: Sequence[Sample], compute: Callable[[Sample], Contexts]) -> list[Contexts]:
    """What an old model makes of the samples, for a fit. It is computed unless `path` has it for these very samples."""
    identity = f"{zlib.crc32(json.dumps([each.tokens.tolist() for each in samples]).encode()):08x}"
    with suppress(safetensors.SafetensorError, OSError, KeyError):
        saved = safetensors.torch.load_file(path)
        return [Contexts(*(saved[f"{identity}.{i}.{name}"] for name in Contexts._fields)) for i in range(len(samples))]
    contexts = list(map(compute, samples))
    tensors = {f"{identity}.{i}.{name}": x for i, each in enumerate(contexts) for name, x in each._asdict().items()}
    write_atomically(path, safetensors.torch.save(tensors))
    return contexts
