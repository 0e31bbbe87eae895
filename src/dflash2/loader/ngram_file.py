"""A compact drafter's optional table of the n-grams in its training replies (docs/formats.md)."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dflash2.errors import first_line, notices
from dflash2.speculation.lookup.successors import Successors
from dflash2.util.files import write_atomically

NGRAM_FILE = "ngrams.safetensors"
SLOTS = 1 << 18
_METADATA = {"format_version": "1"}


def read_ngrams(folder: Path, vocab_size: int) -> Successors | None:
    if not (path := folder / NGRAM_FILE).is_file():
        return None
    try:
        with safe_open(path, "np") as file:
            if file.metadata() != _METADATA:
                raise ValueError("it is not of format version 1")
            table = Successors._make(map(file.get_tensor, Successors._fields))
        expected = Successors.empty(max(1, table.tokens.size))
        if [(each.dtype, each.shape) for each in table] != [(each.dtype, each.shape) for each in expected]:
            raise ValueError("its tensors have the wrong types or shapes")
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        notices.warning("%s cannot be read (%s), so the drafter runs without it. Delete it.", path, first_line(error))
        return None
    # A fine-tune may have a smaller vocabulary.
    return table._replace(shares=np.where((table.tokens >= 0) & (table.tokens < vocab_size), table.shares, np.uint8(0)))


def write_ngrams(folder: Path, table: Successors) -> None:
    write_atomically(folder / NGRAM_FILE, save(table._asdict(), _METADATA))
