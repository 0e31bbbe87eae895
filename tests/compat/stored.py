"""The commands whose files are stored. Each runs in a release's folder."""

import json
import runpy
from pathlib import Path

from dflash2.cli import main

_SMALL = "--device=cpu --data=prompts.jsonl --layers=1 --mlp-size=48 --block-size=5 --reply-tokens=32"
_MEASURE = "--model=dense --draft=dense-drafter --device=cpu --dataset=prompts.jsonl --prompts=2 --max-tokens=24"
RESULTS = {
    "bench": f"bench {_MEASURE} --strategy auto chain --weights=int8 --distance --costs --replay=200",
    "concurrency": f"bench {_MEASURE} --concurrency 1 2",
    "analysis": f"analyze {_MEASURE}",
}

DENSE, HYBRID = "../21d8ff3/dense", "../21d8ff3/hybrid"
SERVE = [f"--model={DENSE}", "--device=cpu", "--cache-gb=0.1"]
LONG_PROMPT = {"prompt": "The quick brown fox jumps over the lazy dog. " * 2, "max_tokens": 8}


def carry(out):
    """Carry the dense model's drafter over to the hybrid, and train on."""
    flags = f"--model={HYBRID} --init={DENSE}-drafter --init-model={DENSE} --data=../21d8ff3/prompts.jsonl"
    return main(f"train {flags} --out={out} --tokens=24000 --reply-tokens=32 --device=cpu".split())


def train(model, out):
    return main(f"train --model={model} --out={out} --tokens=24000 {_SMALL}".split())


def measure(name, out):
    assert main([*RESULTS[name].split(), f"--out={out}"]) == 0
    return json.loads(Path(out).read_text())


def study(checkout):
    """Run the study's script of that checkout. Drafters that are already in the folder are only measured."""
    flags = "--model=dense --data=prompts.jsonl --out=study --tokens=1500 --max-tokens=16"
    script = runpy.run_path(str(checkout / "scripts" / "study.py"))
    script["main"]([*flags.split(), "--dataset=prompts.jsonl", "--prompts=2"])
    return json.loads(Path("study/study.json").read_text())


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
