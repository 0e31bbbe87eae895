"""Acceptance of an exported drafter in the authors' MLX loop, beside that of our `chain` on the same prompts.

    python -m venv mlx
    mlx/bin/pip install mlx-lm "mlx[cpu]"        # on a Mac: mlx-lm alone
    mlx/bin/pip install --no-deps dflash==0.1.0
    python scripts/check_mlx.py --mlx-python mlx/bin/python

Both decode greedily. It prints one JSON object, and fails if the two differ by more than 10%.
On Linux, install OpenBLAS too (`apt install libopenblas0`): without it, MLX takes many times as long.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli.terminal import run_command
from dflash2.config.options import DEFAULT_MODEL
from dflash2.measure.datasets import KNOWN, load_datasets
from dflash2.train.export.folder import export
from dflash2.weights.hub import expanded, locate

_TOLERANCE = 0.1


class Decoded(NamedTuple):
    tokens: list[int]
    passes: int


def run_mlx_loop(python: Path, **request: Any) -> dict[str, Any]:
    fix = "Give --mlx-python an interpreter that has MLX; --help shows how to make one."
    command = [python, Path(__file__).with_name("mlx_loop.py")]
    try:
        result = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DFlash2Error(f"{python} cannot be run ({error.strerror}). {fix}") from None
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or [f"status {result.returncode}"])[-1]
        if reason.startswith(("ImportError", "ModuleNotFoundError")):
            raise DFlash2Error(f"{python} lacks a package ({reason}). {fix}")
        raise DFlash2Error(f"The MLX loop failed:\n{result.stderr.strip() or reason}")
    return json.loads(result.stdout)


def acceptance_length(replies: list[Decoded]) -> float:
    """A reply's first token comes from prefill, and so is not counted."""
    if not (passes := sum(reply.passes for reply in replies)):
        raise DFlash2Error("Every reply ended at its first token, so nothing was drafted. Use other prompts.")
    return sum(len(reply.tokens) - 1 for reply in replies) / passes


def compare(options: argparse.Namespace) -> int:
    datasets = load_datasets(options.dataset, options.prompts, folder=options.data_dir)
    llm = LLM(options.model, options.draft, strategy="chain")
    texts = [llm.tokenizer.render(each.messages) for dataset in datasets.values() for each in dataset]
    prompts = [llm.tokenizer.encode(text, framed=False) for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        export(options.model, options.draft, Path(folder))
        request = {"model": str(locate(options.model)), "drafter": folder, "prompts": prompts}
        mlx = run_mlx_loop(options.mlx_python, **request, max_tokens=options.max_tokens)
    theirs = [Decoded(**reply) for reply in mlx["replies"]]
    replies = [llm.generate(prompt, SamplingParams(options.max_tokens)) for prompt in prompts]
    ours = [Decoded(list(reply.token_ids), reply.stats.passes) for reply in replies]

    ratio = acceptance_length(theirs) / acceptance_length(ours)
    result = {
        "mlx": acceptance_length(theirs),
        "chain": acceptance_length(ours),
        "ratio": ratio,
        "prompts": len(prompts),
        "max_tokens": options.max_tokens,
        "tokens": sum(len(reply.tokens) for reply in theirs),
        "equal_replies": sum(one.tokens == other.tokens for one, other in zip(ours, theirs, strict=True)),
        "versions": mlx["versions"],
    }
    print(json.dumps(result))
    return int(abs(ratio - 1) > _TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--mlx-python", type=expanded, default=sys.executable, help="a Python with mlx-lm and dflash (default: this)")
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder of safetensors")
    add("--draft", help="by default, the drafter known for the model")
    add("--dataset", nargs="+", default=list(KNOWN), help="as for `dflash2 bench`")
    add("--data-dir", type=expanded, help="as for `dflash2 bench`")
    add("--prompts", type=int, default=1, help="of each data set")
    add("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    if min(options.prompts, options.max_tokens - 1) < 1:
        parser.error("--prompts must be at least 1, and --max-tokens at least 2")
    return run_command(lambda: compare(options))


if __name__ == "__main__":
    sys.exit(main())
