"""The script that writes results of `bench` into the docs."""

import json
import re
import runpy
import shutil
from pathlib import Path

from helpers.serving import serving

from dflash2 import LLM
from dflash2.cli import main

ROOT = Path(__file__).parents[2]


def test_every_marked_table_is_written_from_real_results(model_folder, drafter_folder, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.txt").write_text(f"Say {name}\nSay it again")
    bench = [
        "bench",
        "--model",
        model_folder,
        "--draft",
        drafter_folder,
        "--max-tokens=6",
        "--dataset",
        *tmp_path.glob("*.txt"),
    ]
    with serving(LLM(model_folder, strategy="plain")) as client:
        every = ["--strategy", "auto", "--url", client.url]
        assert main(list(map(str, [*bench, *every, "--out", tmp_path / "ordinary.json"]))) == 0
    assert main(list(map(str, [*bench, "--concurrency", 1, 2, "--out", tmp_path / "concurrency.json"]))) == 0

    script = runpy.run_path(str(ROOT / "scripts/tables.py"))
    (tmp_path / "docs").mkdir()
    for page in script["PAGES"]:
        for _, name, *_ in script["_MARKED"].findall(shutil.copy(ROOT / page, tmp_path / page).read_text()):
            (tmp_path / "results" / name).mkdir(parents=True, exist_ok=True)
            source = "concurrency.json" if name == "concurrency" else "ordinary.json"
            shutil.copy(tmp_path / source, tmp_path / "results" / name / "Tiny.json")
    script["write_pages"](tmp_path, tmp_path / "results")

    for page in script["PAGES"]:
        before, after = ((root / page).read_text() for root in (ROOT, tmp_path))
        assert script["_MARKED"].sub("", after) == script["_MARKED"].sub("", before)
        assert not {each[0] for each in script["_MARKED"].finditer(after)} & {
            each[0] for each in script["_MARKED"].finditer(before)
        }
    auto = [
        row for row in json.loads((tmp_path / "ordinary.json").read_text())["summary"] if row["contender"] == "auto"
    ][-1]
    assert re.search(rf"\| Tiny \|.*\*\*{auto['total_speedup']:.2f}x\*\*.* 4 of 4 \|", after)
    assert ">Tiny<" in (tmp_path / script["CHART"]).read_text()
