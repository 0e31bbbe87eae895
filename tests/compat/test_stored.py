"""What each release stored still opens, and what is stored today has the same keys."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import safe_open

from dflash2 import LLM, SamplingParams
from dflash2.cli import main
from dflash2.measure.datasets import load_datasets

from .common import missing, outline, recorded
from .server import with_server
from .stored import DENSE, HYBRID, LONG_PROMPT, RESULTS, SERVE, carry, measure, read_metrics, study, train


def tensor_shapes(path):
    with safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)


@pytest.mark.parametrize(
    ("commit", "resume", "finished"),
    [("21d8ff3", lambda out: train("dense", out), "dense-drafter"), ("35ac219", carry, "carried")],
)
def test_a_stopped_run_resumes_with_its_weights_and_history(in_release, commit, resume, finished):
    """The release resumed this very run, and the `finished` folder is what came of it."""
    in_release(commit)
    before = read_metrics("stopped-run")
    assert resume("stopped-run") == 0
    after = read_metrics("stopped-run")
    released = read_metrics(finished)
    assert after[: len(before)] == before
    assert after[-1]["step"] == pytest.approx(released[-1]["step"], abs=1)
    # The few steps that were left could not reach this from new weights.
    assert after[-1]["acceptance"] - 1 > 0.8 * (released[-1]["acceptance"] - 1) > 0.5
    assert not missing(outline(released), outline(after))
    assert not missing(*(tensor_shapes(f"{each}/compact.safetensors") for each in (finished, "stopped-run")))


@pytest.mark.parametrize(
    ("commit", "model", "drafter"),
    [
        ("21d8ff3", DENSE, "stopped-run"),
        ("21d8ff3", HYBRID, "hybrid-drafter"),
        ("35ac219", HYBRID, "carried"),
        ("35ac219", HYBRID, "carried-int8"),
        ("35ac219", DENSE, "learned"),
    ],
)
def test_a_stored_drafter_drafts(in_release, commit, model, drafter):
    in_release(commit)
    llm = LLM(model, drafter, strategy="chain", device="cpu")
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(64)).stats.acceptance_length > 1.25


def test_a_stored_drafter_exports_as_it_did(in_release):
    in_release("21d8ff3")
    assert main(["export", "--draft=dense-drafter", "--model=dense", "--out=exported"]) == 0
    released = recorded("export")
    assert tensor_shapes("exported/model.safetensors") == released["tensors"]
    assert not missing(outline(released["config"]), outline(json.loads(Path("exported/config.json").read_text())))


def test_recorded_traffic_reads_whole(in_release):
    in_release("35ac219")
    short, agent = sorted(load_datasets(["traffic"], 9)["traffic"], key=lambda each: len(each.messages))
    assert short.messages == [{"role": "user", "content": "Hi"}]
    assert agent.messages[1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": "sky"}}
    assert (agent.messages[2]["content"], agent.reply["role"], len(agent.tools)) == ("Dry", "assistant", 1)


def test_a_server_goes_on_from_stored_folders_and_replies_as_it_would_without_them(in_release):
    def visit(client):
        return [client.post("/v1/completions", LONG_PROMPT | salt)["choices"] for salt in ({}, {"cache_salt": "cold"})]

    in_release("35ac219")
    weights = Path("learned/compact.safetensors").read_bytes()
    assert list(Path("cache/kv").iterdir())
    stored, cold = with_server([*SERVE, "--learn=learned", "--cache-dir=cache", "--record=traffic"], visit)
    assert stored == cold
    assert Path("learned/compact.safetensors").read_bytes() == weights
    assert len(load_datasets(["traffic"], 9)["traffic"]) == 3


@pytest.mark.parametrize("name", RESULTS)
def test_new_results_have_the_released_keys(in_release, name):
    in_release("21d8ff3")
    released = recorded(name)
    current = measure(name, "new.json")
    assert current["format_version"] == released["format_version"] == 1
    # Timings decide which findings an analysis makes, and Linux alone tells some of the memory.
    lost = missing(outline(released), outline(current))
    assert not [path for path in lost if not path.startswith("$.memory.") or ":" not in path]


def test_the_study_keeps_stored_drafters_and_its_keys(in_release):
    in_release("21d8ff3")
    drafters = {path: path.read_bytes() for path in Path("study").glob("*/*.safetensors")}
    assert len(drafters) == 5
    released = recorded("study/study")
    current = study(Path(__file__).parents[2])
    assert all(path.read_bytes() == content for path, content in drafters.items())
    assert current["format_version"] == 1
    assert not missing(outline(released), outline(current))
    by_name = {each["name"]: each for each in current["drafters"]}
    for then in released["drafters"]:
        now = by_name[then["name"]]
        assert [now[key] for key in ("name", "anchors", "parameters")] == [
            then[key] for key in ("name", "anchors", "parameters")
        ]
