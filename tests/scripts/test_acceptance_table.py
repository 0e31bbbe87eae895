"""The script that measures the docs' acceptance table."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest

from dflash2 import LLM, SamplingParams

acceptance = runpy.run_path(str(Path(__file__).parents[2] / "scripts/acceptance.py"))["main"]

PROMPTS = ["Write a Python function that reverses a string.", "Why is the sky blue?"]


@pytest.mark.real
def test_the_figure_is_that_of_decoding_with_chain(tmp_path, capsys):
    (tmp_path / "own.txt").write_text("\n".join(PROMPTS))
    acceptance(["--dataset", str(tmp_path / "own.txt"), "--max-tokens", "32"])
    figures = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    with LLM(strategy="chain") as llm:
        replies = llm.batch([[{"role": "user", "content": text}] for text in PROMPTS], SamplingParams(32))
    decoded = fmean(reply.stats.acceptance_length for reply in replies)
    assert decoded > 1.5
    assert float(figures["own.txt"]) == float(figures["mean"]) == pytest.approx(decoded, abs=0.01)


def test_a_model_without_a_drafter_is_refused(model_folder, tmp_path, capsys):
    (tmp_path / "own.txt").write_text(PROMPTS[0])
    with pytest.raises(SystemExit, match="1"):
        acceptance(["--model", str(model_folder), "--dataset", str(tmp_path / "own.txt")])
    assert "--draft" in capsys.readouterr().err
