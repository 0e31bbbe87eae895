"""scripts/figures, as far as it needs no llama.cpp."""

import importlib
import io
import re
import struct
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import gguf_files
from helpers.scripted import FunctionTarget

from dflash2.api.prompt_files.prompts import user_turns
from dflash2.errors import DFlash2Error
from dflash2.measure.bench.answers import Answer

ROOT = Path(__file__).parents[2]
LOOP = [1, 2] * 50 + [1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/figures")
    return importlib.import_module


@pytest.fixture
def origin(script):
    return script("store").Origin("abc1234", "two cores", {"threads": 2}, "b1")


def fails_after_a_round(inputs):
    yield "one round"
    raise DFlash2Error("The second round failed.")


def succeeds(inputs):
    yield "one round"
    yield "two rounds"


def test_a_failed_part_stops_no_other_and_is_all_that_a_second_run_measures(script, origin, tmp_path, monkeypatch):
    run = script("run")
    fork = run.multiprocessing.get_context("fork")  # a spawned process takes seconds to import torch
    monkeypatch.setattr(run.multiprocessing, "get_context", lambda _: fork)
    parts = {"first": run.Part(fails_after_a_round, 1), "second": run.Part(succeeds, 1)}
    assert run.measure(parts, run.Inputs(tmp_path), origin, tmp_path, 60) == ["first"]
    saved = script("store").load(tmp_path)
    assert [(each.data, each.complete) for each in saved.values()] == [("one round", False), ("two rounds", True)]
    assert run.pending(parts, saved, origin, redo=False, mix=False) == ["first"]
    assert run.pending(parts, saved, origin, redo=True, mix=False) == ["first", "second"]


@pytest.mark.parametrize("change", [{"commit": "def5678"}, {"hardware": {"threads": 8}}, {"llama_cpp": None}])
def test_results_from_elsewhere_are_kept_only_on_request(script, origin, change):
    run = script("run")
    saved = {"old": run.Result(replace(origin, **change), {}, 1, complete=True)}
    with pytest.raises(DFlash2Error, match=r"Part old was measured .* --mix"):
        run.pending({"new": None}, saved, origin, redo=True, mix=False)
    assert run.pending({"new": None}, saved, origin, redo=False, mix=True) == ["new"]
    assert run.pending({"old": None}, saved, origin, redo=True, mix=False) == ["old"]

    saved["new"] = run.Result(origin, {}, 1, complete=False)
    page = script("pages").filled("<!-- figures: origin -->\n<!-- /figures -->", saved)
    assert f"- old: {saved['old'].origin}.\n- new: {origin}." in page
    assert "have only those: new." in page


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 2}', '{"format_version": 1, "data": 0}'])
def test_a_damaged_or_newer_result_is_refused_by_name(script, tmp_path, content):
    (tmp_path / "gguf.json").write_text(content)
    with pytest.raises(DFlash2Error, match=r"gguf\.json is not a part's result .* Remove it"):
        script("store").load(tmp_path)


def test_rounds_take_every_set_alike_and_end_before_the_deadline(script, tmp_path, monkeypatch):
    inputs = script("inputs")
    clock = [0]
    monkeypatch.setattr(inputs.time, "time", lambda: clock[0])

    def rounds(deadline):
        clock[0] = 0
        for each in inputs.Inputs(tmp_path, deadline=deadline).rounds({"a": "abcdef", "b": "uvwxyz"}, 2):
            clock[0] += 10
            yield each

    assert list(rounds(29)) == [{"a": "ab", "b": "uv"}, {"a": "cd", "b": "wx"}]
    assert [len(list(rounds(deadline))) for deadline in (0, 1000)] == [1, 3]


def headline_data(sets):
    """In tokens a second: llama.cpp 20, plain 25 and auto 50, but 200 on the one reply that loops."""

    def request(dataset, tokens, auto):
        rates = {"plain": 25, "auto": auto, "llama.cpp": 20}
        answers = {name: asdict(Answer("", tokens, 101, 50, 0.1, 100 / rate)) for name, rate in rates.items()}
        return {"dataset": dataset, "prompt_ids": [0], "answers": answers}

    requests = [*(request(name, list(range(101)), 50) for name in sets), request("mbpp", LOOP, 200)]
    return {"requests": requests, "flash_attention": "on", "trial": {"lookup": 20}, "fastest": "lookup"}


def test_llama_cpp_gets_the_flash_attention_setting_that_is_faster_over_all_requests(script):
    def request(dataset, **seconds):
        answers = {name: asdict(Answer("", list(range(101)), 101, 50, 0.1, each)) for name, each in seconds.items()}
        return {"dataset": dataset, "prompt_ids": [0], "answers": answers}

    requests = [request("gsm8k", plain=1, on=4, off=5), request("mbpp", plain=1, on=9, off=5)]
    run = script("headline").with_faster_attention(requests)
    assert run["flash_attention"] == "off"
    assert [each["answers"]["llama.cpp"]["decode_seconds"] for each in run["requests"]] == [5, 5]


def test_the_pages_get_the_results_and_keep_no_older_figure(script, origin, tmp_path):
    pages = script("pages")
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("Before\n<!-- figures: summary -->\nold\n<!-- /figures -->\nAfter\n")
    (tmp_path / "docs/speed.md").write_bytes((ROOT / "docs/speed.md").read_bytes())
    pages.write_pages(tmp_path, {"headline": pages.Result(origin, headline_data(script("tables").SETS), 60, True)})

    readme = (tmp_path / "README.md").read_text()
    assert re.fullmatch(r"Before\n<!-- figures: summary -->\n\|.*abc1234.*\n<!-- /figures -->\nAfter\n", readme, re.S)
    assert "| 57.1 | 2.86x | 2.50x |" in readme  # six requests take 105 ms for a token each
    speed = (tmp_path / "docs/speed.md").read_text("utf-8")
    assert "| MBPP | 2 | 25.0 | 80.0 | 2.00 | **3.20x** (2.00x) | 20.0 | **4.00x** (2.50x) |" in speed
    assert speed.count(pages.NOT_MEASURED) == len(pages.BLOCK.findall(speed)) - 2
    chart = " ".join(ElementTree.parse(tmp_path / pages.CHART).getroot().itertext())
    assert all(text in chart for text in ("4.0x", "2.9x", "two cores", "abc1234"))


def test_every_table_stands_once_and_no_figure_stands_outside_them(script):
    pages = script("pages")
    speed = (ROOT / "docs/speed.md").read_text("utf-8")
    assert sorted(block[1] for block in pages.BLOCK.findall(speed)) == sorted({"origin", *pages.TABLES} - {"summary"})
    assert not re.findall(r"\d(?:x|%| ms| tokens a second)(?!\w)", pages.BLOCK.sub("", speed))


def test_no_page_marks_a_figure_as_stale():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.md")]
    assert not [page for page in pages if "†" in page.read_text("utf-8")]


@pytest.mark.real
def test_replayed_acceptance_is_that_of_decoding_with_chain(script, tmp_path, monkeypatch):
    inputs = script("inputs").Inputs(tmp_path, quick=True)
    datasets = {"a": [user_turns("Count from one to twenty.")], "b": [user_turns("Write hello world in C.", "In Go?")]}
    monkeypatch.setattr(type(inputs), "datasets", lambda _: datasets)
    (replayed,) = script("acceptance").acceptance(inputs, "135M")
    (requests,) = script("decoding").against_plain(inputs, "135M", ["chain"])
    chains = [(each["dataset"], each["answers"]["chain"]) for each in requests]
    decoded = sorted((name, (answer["tokens"] - 1) / answer["passes"]) for name, answer in chains)
    assert sorted((each["dataset"], each["acceptance_length"]) for each in replayed) == decoded
    assert max(length for _, length in decoded) > 1.5


@pytest.mark.real
def test_strategies_that_take_turns_pass_by_pass_give_one_reply(script, tmp_path, monkeypatch):
    inputs = script("inputs").Inputs(tmp_path, quick=True)
    loaded = inputs.load("135M")
    monkeypatch.setattr(type(inputs), "load", lambda *_: loaded)
    monkeypatch.setattr(type(inputs), "datasets", lambda _: {"gsm8k": [user_turns("Count from one to twenty.")]})
    (requests,) = script("experts").experts(inputs)
    plain, auto = requests[0]["answers"].values()
    assert plain["token_ids"] == auto["token_ids"]
    assert plain["passes"] == plain["tokens"] - 1 == 11
    assert "| 1 of 1 |" in script("tables").experts({"experts": requests})


def test_costs_set_our_medians_against_llama_cpps_better_setting(script, saved, tmp_path):
    passes = script("passes")
    rounds = {
        "dflash2": [{"a": 1, "b": 3}],
        "on": [{"a": 2, "b": 9}],
        "off": [{"a": 4, "b": 5}, {"a": 4, "b": 6}, {"a": 4, "b": 100}],
    }
    assert passes.side_by_side(rounds) == {"dflash2": {"a": 1, "b": 3, "timings": 3}, "llama.cpp": {"a": 2, "b": 6}}

    gguf_files.of_model(saved("llama")[1]).write(tmp_path / "SmolLM2-135M-Instruct-Q4_K_M.gguf")
    (alone,) = passes.costs(passes.Inputs(tmp_path, quick=True), passes.HEADLINE)
    assert re.search(r"A pass of 8 tokens, ms \| [\d.]+ \|", script("tables").gguf({"gguf": alone}))


def test_the_reference_is_written_as_llama_perplexity_reads_it(script):
    logits = torch.randn(9, 5) * 3
    target = FunctionTarget(lambda tokens: logits[len(tokens)], 5)
    text = [0, 1, 2, 3, 4, 3, 2, 1]
    file = io.BytesIO()
    list(script("divergence").logit_pairs(target, target, text, file))
    data = file.getvalue()
    assert struct.unpack_from("<8s11i", data) == (b"_logits_", 8, 5, 1, *text)
    rows = np.frombuffer(data, [("scale", "<f4"), ("offset", "<f4"), ("levels", "<u2", 6)], offset=52)
    stored = rows["scale"][:, None] * rows["levels"][:, :5] + rows["offset"][:, None]
    np.testing.assert_allclose(stored, logits[5:8].log_softmax(-1), atol=2e-4)
