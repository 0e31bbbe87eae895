"""The script that trains several drafters on equal anchors and compares them."""

import json
import runpy
from pathlib import Path

import pytest

from dflash2.loader.drafter_files import DrafterFiles

study = runpy.run_path(str(Path(__file__).parents[2] / "scripts/study.py"))["main"]


def test_the_study_trains_its_drafters_on_equal_anchors_and_compares_them(settings, tmp_path, capsys):
    dataset = tmp_path / "\x1b[2J.txt"
    dataset.write_text("One\nTwo\nThree")
    out = tmp_path / "study"
    options = ["--model", settings.model, "--data", *settings.data, "--dataset", str(dataset), "--out", str(out)]
    study([*options, "--max-tokens", "8", "--tokens", "300"])
    rows = {row["name"]: row for row in json.loads((out / "study.json").read_text())["drafters"]}
    assert len({row["anchors"] for row in rows.values()}) == 1
    assert rows["DFlash"]["parameters"] < rows["With the convolution"]["parameters"] < rows["DFlash 2"]["parameters"]
    assert rows["DFlash 2, selector off"]["parameters"] == rows["With the convolution"]["parameters"]
    assert rows["DFlash"]["at"]["0"]["over_dflash"] == [0, 0, 0]
    assert not DrafterFiles(out / "with-the-convolution").read("candidate_selector.successor_projection.weight").any()
    printed = capsys.readouterr()
    assert "| DSpark |" in printed.out
    assert "\x1b" not in printed.out + printed.err

    with pytest.raises(SystemExit, match="1"):
        study([*options, "--max-tokens", "8", "--tokens", "200"])
    assert "other settings" in capsys.readouterr().err
