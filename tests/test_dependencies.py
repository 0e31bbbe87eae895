"""The ranges in pyproject.toml, and what must work where some libraries are missing."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
# From the requirements of vLLM 0.36.0: a version that it allows of each library that it pins or caps.
BESIDE_VLLM = ["fastapi==0.133.0", "llguidance==1.7.0", "torch==2.14.0", "transformers==5.18.0"]
PINS = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


@pytest.fixture(scope="module")
def ranges():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    return {canonicalize_name(each.name): each.specifier for each in requirements}


def by_name(pins):
    return {canonicalize_name(name): version for name, version in (pin.split("==") for pin in pins)}


def test_every_dependency_is_pinned_within_its_range(ranges):
    pins = by_name(PINS)
    assert [name for name, allowed in ranges.items() if pins[name] not in allowed] == []


def test_the_ranges_overlap_with_vllms(ranges):
    assert [name for name, version in by_name(BESIDE_VLLM).items() if version not in ranges[name]] == []


def test_only_the_server_and_grammars_need_their_libraries(saved, drafter_folder):
    """GPU images often have torch and transformers and no network, and scripts/check-gpu must run there."""
    program = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "llguidance"]))
import dflash2.measure.analysis.run, dflash2.measure.bench.benchmark, dflash2.train.offline.loop
from dflash2.cli import main
sys.exit(main(["generate", "Hi", "--model", sys.argv[1], "--draft", sys.argv[2], "--device=cpu", "--max-tokens=4"]))
"""
    command = [sys.executable, "-c", program, saved("llama")[1], drafter_folder]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
