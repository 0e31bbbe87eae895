"""A model that was loaded and used before a fork still runs in the child."""

import multiprocessing

import pytest
import torch
from helpers import tiny
from helpers.requests import text

from dflash2 import LLM, SamplingParams


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch", "transformers"])
def test_a_forked_child_gives_its_parents_reply(saved, drafter_folder, monkeypatch, kernels):
    if kernels != "transformers":
        monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    backend = "transformers" if kernels == "transformers" else "builtin"
    llm = LLM(saved("llama")[1], drafter_folder, strategy="chain", backend=backend)

    def reply():
        torch.ones(1 << 20).exp()  # large enough to run on every thread, as the ops of a real model are
        return llm.generate(text(40), SamplingParams(8)).token_ids

    expected = reply()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(reply()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(60), "The child hangs."
        assert receiver.recv() == expected
    finally:
        child.kill()
        child.join()
    assert torch.get_num_threads() == 2
