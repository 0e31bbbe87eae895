"""The KL divergence of dflash2 and of llama.cpp from a float32 run of one GGUF file's dequantised weights.

The predictions in the second half of a text are scored, as llama-perplexity does it. That program is given the float32
run in its own file format, so both engines meet the same reference and tokens.
"""

import re
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, BinaryIO

import numpy as np
import torch
from headline import PEER
from inputs import HEADLINE, Inputs
from passes import OURS
from peer import FLASH_ATTENTION, failure, output_of
from torch import Tensor

from dflash2.config.options import Speculation
from dflash2.engine.contracts import Target
from dflash2.measure.bench.kl_divergence import KLDivergence, check_reference, compare_logits, load_reference
from dflash2.measure.bench.teacher_forcing import reply_logits
from dflash2.runner.runner import load_model

_TOKENS = 512
_LOGIT_RANGE = 16  # llama-perplexity stores logits this far below the largest
_LEVELS = 65535
_CHUNK_ROW = re.compile(r"(\S+) ± +\S+ +\S+ ± +\S+ % +(\S+) ± +\S+ %")  # its KL divergence, Δp and same top token


def divergence(inputs: Inputs) -> Iterator[dict[str, dict[str, Any]]]:
    path = inputs.path(HEADLINE)
    loaded = load_model(Speculation("plain"), path, device="cpu")
    check_reference(loaded)
    tokens = loaded.tokenizer.encode(" ".join(topics["execmodel"].split()))[: 64 if inputs.quick else _TOKENS]
    reference = load_reference(loaded.checkpoint, torch.device("cpu"))
    with tempfile.TemporaryDirectory(dir=inputs.cache) as scratch:
        base = Path(scratch, "reference.bin")
        with base.open("wb") as file:
            ours = compare_logits(logit_pairs(reference, loaded.target, tokens, file))
        figures = {OURS: ours}
        if inputs.llama_cpp:
            for setting in FLASH_ATTENTION:
                sizes = ["-c", len(tokens), "-b", len(tokens)]
                arguments = ["-fa", setting, *sizes, "--kl-divergence", "--kl-divergence-base", base]
                command = inputs.llama_cpp.command("llama-perplexity", path, *arguments)
                output = output_of(command, errors=True)
                if not (found := _CHUNK_ROW.search(output)):
                    raise failure(command, output)
                theirs = KLDivergence(ours.tokens, float(found[1]), float(found[2]) / 100)
                figures[f"{PEER}, flash attention {setting}"] = theirs
    yield {name: asdict(each) for name, each in figures.items()}


def logit_pairs(
    reference: Target, target: Target, tokens: list[int], file: BinaryIO
) -> Iterator[tuple[Tensor, Tensor]]:
    """Both models' logits for the scored positions. The reference's are written to `file` on the way."""
    file.write(b"_logits_" + struct.pack("<iii", len(tokens), reference.vocab_size, 1))  # one chunk of text
    file.write(np.array(tokens, "<i4").tobytes())
    middle = len(tokens) // 2 + 1
    text = tokens[:middle], tokens[middle:]
    for pair in zip(reply_logits(reference, *text), reply_logits(target, *text), strict=True):
        _write_log_probabilities(file, pair[0])
        yield pair


def _write_log_probabilities(file: BinaryIO, logits: Tensor) -> None:
    """For each row: a float32 scale and offset, then a uint16 for each token, padded to an even number."""
    for row in logits.double().log_softmax(-1).numpy():
        offset = max(row.min(), row.max() - _LOGIT_RANGE)
        scale = (row.max() - offset) / _LEVELS
        levels = np.rint((row - offset).clip(0) / scale).astype("<u2")
        file.write(struct.pack("<ff", scale, offset) + np.pad(levels, (0, len(levels) % 2)).tobytes())
