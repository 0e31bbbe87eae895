"""Both backends on whichever GPU is present."""

import pytest
import torch

from dflash2 import LLM, SamplingParams

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["builtin", "transformers"])
@pytest.mark.parametrize(
    "device",
    [pytest.param(name, marks=pytest.mark.skipif(not here, reason=f"no {name}")) for name, here in PRESENT.items()],
)
def test_a_gpu_gives_the_cpus_plain_tokens(saved, drafter_folder, backend, device):
    folder, params = saved("qwen3")[1], SamplingParams(40, frequency_penalty=-1)
    reply = LLM(folder, drafter_folder, backend=backend, device=device).generate("Hi", params)
    assert reply.token_ids == LLM(folder, strategy="plain", device="cpu").generate("Hi", params).token_ids
    assert reply.stats.acceptance_length > 1.2
