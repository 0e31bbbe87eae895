"""Compare lm-eval's log-likelihoods through a running `dflash2 serve` with those of its `hf` backend, in float32.

    python scripts/compare_lm_eval.py http://127.0.0.1:8000

It needs `pip install 'lm-eval[api]' accelerate`. The two small tasks are written here, so no data set is downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

QUESTIONS = [
    ("The capital of France is", ["Paris", "Köln", "東京", "a small town on the coast"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None", "print(a)\n"]),
    ("One, two, three, four,", ["five", "six", "five, six, seven", "🙂"]),
    ("Water boils at one hundred degrees", ["Celsius", "Fahrenheit", "below zero", "of freedom"]),
    ("The river runs to the sea. " * 90 + "The river runs to the", ["sea", "sky", "sea. The river", "hills"]),
]
TASKS: dict[str, dict[str, object]] = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


def write_tasks(folder: Path) -> None:
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))


def evaluate(folder: Path, backend: str, settings: str) -> list[tuple[float, str]]:
    """Each request's log-likelihood, and for a choice, whether greedy decoding would have written it."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", f"{settings},max_length=2048"]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--batch_size", "4", "--device", "cpu"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / backend], check=True)
    results = []
    for path in sorted((folder / backend).rglob("samples_*.jsonl")):
        for line in path.read_text("utf-8").splitlines():
            for result in json.loads(line)["filtered_resps"]:
                score, greedy = result if isinstance(result, list) else (result, "")
                results.append((float(score), greedy))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's address")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that it serves")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        served = evaluate(folder, "local-completions", f"model=any,base_url={options.url}/v1/completions")
        # Torch's float32 log_softmax is too high by about 1e-5 a token, which adds up over a long text.
        expected = evaluate(folder, "hf", f"pretrained={options.model},dtype=float32,softmax_dtype=float64")
    pairs = list(zip(served, expected, strict=True))
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    disagreements = sum(ours[1] != theirs[1] for ours, theirs in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {gap:.1e}, and {disagreements} in being the greedy choice.")
    return int(gap > 1e-3 or disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
