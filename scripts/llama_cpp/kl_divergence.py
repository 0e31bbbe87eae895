"""The KL divergence of dflash2 and of llama.cpp from a float32 run of one GGUF file's dequantised weights.

The text is cut into chunks, and the predictions in the second half of each are scored, as llama-perplexity does it.
That program is given the float32 run in its own file format, so both engines meet the same reference and tokens.
It leaves out the terms with a probability under exp(-16), and dflash2's figure has them all.

Use a llama.cpp without BLAS, which would run a chunk on dequantised weights and not on the quantised kernels.
"""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from common import command, failure, new_parser
from torch import Tensor

from dflash2.bench.kl_divergence import check_reference, compare_logits, load_reference
from dflash2.bench.teacher_forcing import reply_logits
from dflash2.cli.arguments import count
from dflash2.cli.terminal import run_command
from dflash2.config.options import Speculation
from dflash2.core import Target
from dflash2.errors import DFlash2Error
from dflash2.runner import load_model
from dflash2.text.tokenizer import Tokenizer

_LOGIT_RANGE = 16  # llama-perplexity stores logits this far below the largest
_LEVELS = 65535


def chunks_of(text: str, tokenizer: Tokenizer, length: int, most: int) -> list[list[int]]:
    """Each starts with the model's BOS token, if it has one."""
    start = tokenizer.encode("")
    tokens = tokenizer.encode(text, framed=False)
    step = length - len(start)
    chunks = [start + tokens[first : first + step] for first in range(0, len(tokens) - step + 1, step)]
    if not chunks:
        raise DFlash2Error(f"The text has {len(tokens):,} tokens, and a chunk {length:,}. Give a longer text.")
    return chunks[:most]


def write_log_probabilities(file: BinaryIO, logits: Tensor) -> None:
    """For each row: a float32 scale and offset, then a uint16 for each token, padded to an even number."""
    for row in logits.double().log_softmax(-1).numpy():
        offset = max(row.min(), row.max() - _LOGIT_RANGE)
        scale = (row.max() - offset) / _LEVELS
        levels = np.rint((row - offset).clip(0) / scale).astype("<u2")
        file.write(struct.pack("<ff", scale, offset) + np.pad(levels, (0, len(levels) % 2)).tobytes())


def logit_pairs(
    reference: Target, target: Target, chunks: Sequence[list[int]], file: BinaryIO
) -> Iterator[tuple[Tensor, Tensor]]:
    """Both models' logits for the scored positions. The reference's are written to `file` on the way."""
    length = len(chunks[0])
    file.write(b"_logits_" + struct.pack("<iii", length, reference.vocab_size, len(chunks)))
    file.write(np.array(chunks, "<i4").tobytes())
    for chunk in chunks:
        text = chunk[: length // 2 + 1], chunk[length // 2 + 1 :]
        for pair in zip(reply_logits(reference, *text), reply_logits(target, *text), strict=True):
            write_log_probabilities(file, pair[0])
            yield pair
    file.flush()


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT", help="a UTF-8 file")
    parser.add_argument("--context", type=count, default=512, metavar="N", help="the tokens in a chunk")
    parser.add_argument("--chunks", type=count, default=8, metavar="N", help="the most chunks to score")
    options = parser.parse_args()

    loaded = load_model(Speculation("plain"), options.model, device="cpu")
    check_reference(loaded)
    chunks = chunks_of(options.text.read_text("utf-8"), loaded.tokenizer, options.context, options.chunks)
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "reference.bin")
        with base.open("wb") as file:
            reference = load_reference(loaded.checkpoint, torch.device("cpu"))
            ours = compare_logits(logit_pairs(reference, loaded.target, chunks, file))
            del reference
        print(f"| Over {ours.tokens:,} tokens | KL divergence | The same top token |\n|---|---:|---:|")
        print(f"| dflash2 | {ours.kl_divergence:.6f} | {ours.top_token_agreement:.1%} |", flush=True)
        for flash_attention in ("on", "off"):
            arguments = ["-fa", flash_attention, "-c", options.context, "--kl-divergence", "--kl-divergence-base", base]
            run = subprocess.run(command(options, "llama-perplexity", *arguments), capture_output=True, check=False)
            output = (run.stderr + run.stdout).decode(errors="replace")
            if not (found := re.search(r"Mean +KLD: +(\S+).*Same top p: +(\S+)", output, re.DOTALL)):
                raise failure("llama-perplexity", output)
            print(f"| llama.cpp, flash attention {flash_attention} | {found[1]} | {float(found[2]):.1f}% |", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
