"""The number of threads: how it is chosen, and that no bit of a result depends on it."""

import math

import pytest
import torch

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.util import threads


@pytest.fixture
def cores(monkeypatch):
    """A machine with 64 cores. It is the list of the counts that torch has had."""
    counts = [64]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "cpu_quota", lambda: math.inf)
    monkeypatch.setattr(threads, "_replaced", {})
    return counts


def test_a_small_model_takes_few_threads_and_a_later_one_all(cores):
    for size in (1e6, 270e6, 1e9, 16e9):
        threads.use_threads(None, size)
    assert cores == [64, 4, 8, 31, 64]


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 2), (100, 64)])
def test_the_quota_caps_the_threads(cores, monkeypatch, quota, expected):
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    threads.use_threads(None)
    assert cores[-1] == expected


def test_a_count_that_the_user_gave_is_kept(cores, monkeypatch):
    threads.use_threads(100, 1e6)
    assert cores[-1] == 100
    torch.set_num_threads(3)
    threads.use_threads(None, 16e9)
    assert cores[-1] == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "48")
    torch.set_num_threads(48)
    threads.use_threads(None, 1e6)
    assert cores[-1] == 48


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_the_quota_is_read_from_either_version_of_cgroups(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_far_more_threads_than_cores_change_no_bit(saved, family, monkeypatch):
    monkeypatch.setattr(threads, "_replaced", {})
    before = torch.get_num_threads()
    params = SamplingParams(max_tokens=12, logprobs=3, ignore_eos=True)
    replies = []
    try:
        for count in (1, 3, 24):
            replies.append(LLM(saved(family)[1], strategy="lookup", threads=count).generate([5, 6, 7] * 14, params))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert replies[0].logprobs == replies[1].logprobs == replies[2].logprobs


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "4", 5000])
def test_a_wrong_count_is_refused(count):
    with pytest.raises(DFlash2Error, match="threads must be a whole number from 1 to 1024"):
        LLM(threads=count)
