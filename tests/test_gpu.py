"""Both backends, the compiled step and training, on whichever GPU is present."""

import pytest
import torch
from helpers import tiny

from dflash2 import LLM, SamplingParams
from dflash2.cli import main

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
PARAMS = SamplingParams(40, frequency_penalty=-1)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        "device",
        [pytest.param(name, marks=pytest.mark.skipif(not here, reason=f"no {name}")) for name, here in PRESENT.items()],
    ),
]


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, backend) for family in ("qwen3", "qwen3.5") for backend in ("builtin", "compiled", "transformers")),
        ("muse", "transformers"),
    ],
)
def test_a_gpu_gives_the_cpus_plain_tokens(saved, drafter_folder, monkeypatch, family, backend, device):
    folder, prompts = saved(family)[1], ["Hi", "Good morning"]
    expected = [reply.token_ids for reply in LLM(folder, strategy="plain", device="cpu").batch(prompts, PARAMS)]
    if backend == "compiled":
        monkeypatch.setenv("DFLASH2_COMPILE", "1")
    llm = LLM(folder, drafter_folder, backend="auto" if backend == "compiled" else backend, device=device)
    for replies in (llm.batch(prompts, PARAMS), [llm.generate(prompt, PARAMS) for prompt in prompts]):
        assert [reply.token_ids for reply in replies] == expected
    assert max(reply.stats.acceptance_length for reply in replies) > 1.2


def test_a_drafter_trains_on_a_gpu(tmp_path, device):
    model = tiny.random_model("llama", tie_word_embeddings=False)
    model.get_input_embeddings().weight.mul_(40)  # so that the next token depends mostly on the last
    folder, prompts, out = tiny.save_model(tmp_path / "model", model), tmp_path / "prompts.txt", tmp_path / "out"
    prompts.write_text("\n".join(f"Prompt {i * 7919}" for i in range(400)))
    recipe = ["--tokens", 6000, "--reply-tokens", 20, "--reuse", 16, "--learning-rate", 0.03, "--device", device]
    assert main(list(map(str, ["train", "--model", folder, "--data", prompts, "--out", out, *recipe]))) == 0
    reply = LLM(folder, out, strategy="chain", device=device).chat(
        [{"role": "user", "content": "Hi"}], SamplingParams(20)
    )
    assert reply.stats.acceptance_length > 1.5
