"""Names, signatures, flags and environment variables. A later release may add to them."""

import importlib
import json
import subprocess
import sys
from dataclasses import asdict

import pytest

import dflash2
from dflash2.cli import main

from .common import RECORDINGS, missing, outline, recorded
from .surface import describe_class, describe_commands

API = recorded("api")
COMMANDS = recorded("commands")
MODEL = str(RECORDINGS / "dense")


@pytest.mark.parametrize("name", API)
def test_a_public_class_keeps_its_place_bases_and_fields(name):
    released = API[name]
    kind = getattr(dflash2, name)
    current = describe_class(kind)
    assert name in dflash2.__all__
    assert getattr(importlib.import_module(released["module"]), name) is kind
    assert not missing(released["bases"], current["bases"])
    assert not missing(released["attributes"], dir(kind))
    assert current["fields"][: len(released["fields"])] == released["fields"]


@pytest.mark.parametrize(("name", "method"), [(name, method) for name in API for method in API[name]["methods"]])
def test_every_released_call_of_a_method_still_binds(name, method):
    released = API[name]["methods"][method]
    current = describe_class(getattr(dflash2, name))["methods"][method]
    positional = [each for each in released if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert [(each["name"], each["kind"]) for each in current[: len(positional)]] == [
        (each["name"], each["kind"]) for each in positional
    ]
    added = {each["name"]: each for each in current}
    for parameter in released:
        now = added.pop(parameter["name"])
        assert "default" not in parameter or now.get("default") == parameter["default"], parameter["name"]
    assert all("default" in each or each["kind"].startswith("VAR_") for each in added.values())


def test_results_and_params_stay_plain_frozen_data():
    params = dflash2.SamplingParams(4, stop=("x",))
    assert hash(params) == hash(dflash2.SamplingParams(max_tokens=4, stop=("x",)))
    llm = dflash2.LLM(MODEL, strategy="plain", device="cpu")
    *pieces, last = llm.stream("Hi", params)
    assert [piece.reply for piece in pieces] == [None] * len(pieces)
    assert not missing(recorded("piece"), outline(json.loads(json.dumps(asdict(last)))))


def test_bad_input_raises_the_released_errors():
    llm = dflash2.LLM(MODEL, strategy="plain", device="cpu")
    with pytest.raises(dflash2.ContextLengthError):
        llm.generate([1] * 5000)
    with pytest.raises(dflash2.DFlash2Error):
        llm.chat([])
    with pytest.raises(dflash2.DFlash2Error):
        dflash2.SamplingParams(temperature=-1)


def test_notices_go_to_the_dflash2_logger(caplog):
    dflash2.LLM(MODEL, device="cpu")  # no drafter is known for it
    assert ("dflash2", "WARNING") in [(record.name.partition(".")[0], record.levelname) for record in caplog.records]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    current = describe_commands()[command]
    assert not missing(COMMANDS[command], current)
    for flag, released in COMMANDS[command].items():
        now = current[flag]
        for key in ("nargs", "default", "const", "accumulates"):
            assert now[key] == released[key], f"{flag}: {key}"
        if now["choices"]:
            assert released["choices"], flag
            assert not missing(released["choices"], now["choices"]), flag
    required = [flag for flag, now in current.items() if now["required"]]
    assert not missing(required, [flag for flag, released in COMMANDS[command].items() if released["required"]])


def test_the_package_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "dflash2", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"dflash2 {dflash2.__version__}\n"


def test_a_mistake_exits_with_status_1(capsys):
    assert main(["generate", "", "--model", MODEL]) == 1
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("kernels", ["portable", "torch"])
def test_dflash2_kernels_chooses_the_kernels(kernels, monkeypatch):
    monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    llm = dflash2.LLM(MODEL, strategy="plain", device="cpu")
    assert llm.generate("Hi", dflash2.SamplingParams(1)).stats.kernels == kernels
