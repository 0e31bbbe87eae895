"""The plan says what will be loaded, and how, before any weight is."""

import pytest

from dflash2.cli import main


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"], ["serve"]])
@pytest.mark.parametrize(("family", "backend"), [("llama", "builtin"), ("gemma2", "transformers")])
def test_a_dry_run_prints_the_plan_and_loads_nothing(
    saved, drafter_folder, monkeypatch, capsys, command, family, backend
):
    monkeypatch.setattr("dflash2.loader.model.load_target", None)
    folder = saved(family)[1]
    assert main([*command, "--model", str(folder), "--draft", str(drafter_folder), "--dry-run"]) == 0
    plan = capsys.readouterr().out
    assert plan.startswith(f"Model: {folder} (")
    assert f"float32), on the {backend} backend and device cpu. Drafter: {drafter_folder} (" in plan


def test_a_dry_run_refuses_what_a_load_would(model_folder, capsys):
    assert main(["chat", "--model", str(model_folder), "--draft", str(model_folder), "--dry-run"]) == 1
    assert capsys.readouterr().err.startswith("error: ")
