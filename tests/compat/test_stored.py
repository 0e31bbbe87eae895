"""What the release stored still opens, and what is stored today has the release's keys."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import safe_open

from dflash2 import LLM, SamplingParams
from dflash2.cli import main

from .common import missing, outline, recorded
from .stored import RESULTS, measure, read_metrics, study, train

pytestmark = pytest.mark.usefixtures("in_a_copy")


def tensor_shapes(path):
    with safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)


def test_a_stopped_run_resumes_with_its_weights_and_history():
    """The release resumed this very run, and dense-drafter is what came of it."""
    before = read_metrics("stopped-run")
    assert train("dense", "stopped-run") == 0
    after = read_metrics("stopped-run")
    released = read_metrics("dense-drafter")
    assert after[: len(before)] == before
    assert after[-1]["step"] == pytest.approx(released[-1]["step"], abs=1)
    # The few steps that were left could not reach this from new weights.
    assert after[-1]["acceptance"] - 1 > 0.8 * (released[-1]["acceptance"] - 1) > 0.5
    assert not missing(outline(released), outline(after))
    for name in ("config", "run/run"):
        written = json.loads(Path(f"stopped-run/{name}.json").read_text())
        assert not missing(outline(recorded(f"dense-drafter/{name}")), outline(written))
    tensors = tensor_shapes("stopped-run/compact.safetensors")
    assert not missing(tensor_shapes("dense-drafter/compact.safetensors"), tensors)


def test_the_drafter_of_a_stopped_run_drafts():
    llm = LLM("dense", "stopped-run", strategy="chain", device="cpu")
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(64)).stats.acceptance_length > 1.5


def test_a_released_drafter_exports_as_it_did():
    assert main(["export", "--draft=dense-drafter", "--model=dense", "--out=exported"]) == 0
    released = recorded("export")
    assert tensor_shapes("exported/model.safetensors") == released["tensors"]
    assert not missing(outline(released["config"]), outline(json.loads(Path("exported/config.json").read_text())))


@pytest.mark.parametrize("name", RESULTS)
def test_new_results_have_the_released_keys(name):
    released = recorded(name)
    current = measure(name, "new.json")
    assert current["format_version"] == released["format_version"] == 1
    # Timings decide which findings an analysis makes, and Linux alone tells some of the memory.
    lost = missing(outline(released), outline(current))
    assert not [path for path in lost if not path.startswith("$.memory.") or ":" not in path]


def test_the_study_keeps_released_drafters_and_its_keys():
    drafters = {path: path.read_bytes() for path in Path("study").glob("*/*.safetensors")}
    assert len(drafters) == 5
    released = recorded("study/study")
    current = study(Path(__file__).parents[2])
    assert all(path.read_bytes() == content for path, content in drafters.items())
    assert current["format_version"] == 1
    assert not missing(outline(released), outline(current))
    for now, then in zip(current["drafters"], released["drafters"], strict=True):
        assert [now[key] for key in ("name", "anchors", "parameters")] == [
            then[key] for key in ("name", "anchors", "parameters")
        ]
