"""The names that the manual shows exist. tests/test_manual.py parses its whole commands."""

import argparse
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dflash2
from dflash2.cli import build_parser

DOCS = Path(__file__).parents[2] / "docs"
USAGE = (DOCS / "usage.md").read_text("utf-8")


def first_column(heading):
    """The names in the first column of the table whose header begins with `heading`."""
    _, _, *rows = USAGE[USAGE.index(f"\n| {heading} |") + 1 :].partition("\n\n")[0].splitlines()
    return [name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("llm", ["LLM"]),
        ("replies", ["Reply", "Piece", "Stats", "ToolCall", "TokenLogprob"]),
        ("errors", ["DFlash2Error", "ContextLengthError"]),
        ("config.options", ["SamplingParams"]),
    ],
)
def test_public_classes_are_in_their_modules(module, names):
    for name in names:
        assert name in dflash2.__all__
        assert getattr(importlib.import_module(f"dflash2.{module}"), name) is getattr(dflash2, name)


@pytest.mark.parametrize(
    ("heading", "kind"),
    [
        ("Field", dflash2.SamplingParams),
        ("On an `LLM`", dflash2.LLM),
        *((f"Field of `{kind.__name__}`", kind) for kind in (dflash2.Reply, dflash2.Stats, dflash2.Piece)),
    ],
)
def test_documented_fields_and_methods_exist(heading, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set() < set(first_column(heading)) <= {*fields, *dir(kind)}


def test_model_options_are_arguments_of_llm():
    assert set(first_column("Option")) == inspect.signature(dflash2.LLM).parameters.keys()


@pytest.mark.parametrize("page", ["usage", "serving", "training", "tools", "formats", "models", "speed", "gpu"])
def test_every_flag_in_the_text_belongs_to_a_command(page):
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = {flag for command in commands.choices.values() for flag in command._option_string_actions}
    assert set(re.findall(r"`(--[a-z][\w-]*)", (DOCS / f"{page}.md").read_text("utf-8"))) <= flags


def test_the_package_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "dflash2", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"dflash2 {dflash2.__version__}\n"
