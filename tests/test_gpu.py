"""Both backends, the compiled step and training, on whichever GPU is present. scripts/check-gpu runs this file."""

import os

import pytest
import torch
from helpers.targets import check_every_rejection
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

from dflash2 import LLM, SamplingParams
from dflash2.cli import main
from dflash2.loader.target import load_target

PARAMS = SamplingParams(40, frequency_penalty=-1)  # the replies repeat themselves, so that lookup drafts well
PROMPTS = ["Hi", "Good morning"]

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    """The GPU, or the device in the variable DFLASH2_TEST_DEVICE."""
    present = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    return os.environ.get("DFLASH2_TEST_DEVICE") or present or pytest.skip("no CUDA or Metal device")


@pytest.fixture
def load_on_device(saved, drafter_folder, monkeypatch, device):
    """Load a family on torch ops, and also give the tokens that plain decoding gives on the native CPU kernels."""

    def load(family, *, compiled=False, **options):
        folder = saved(family)[1]
        expected = [reply.token_ids for reply in LLM(folder, strategy="plain", device="cpu").batch(PROMPTS, PARAMS)]
        monkeypatch.setenv("DFLASH2_KERNELS", "torch")
        monkeypatch.setenv("DFLASH2_COMPILE", "1" if compiled else "0")
        return LLM(folder, drafter_folder, device=device, **options), expected

    return load


def check_replies(llm, expected):
    for replies in (llm.batch(PROMPTS, PARAMS), [llm.generate(prompt, PARAMS) for prompt in PROMPTS]):
        assert [reply.token_ids for reply in replies] == expected
    assert max(reply.stats.acceptance_length for reply in replies) > 1.2


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_our_decoder_gives_the_cpus_plain_tokens(load_on_device, family):
    check_replies(*load_on_device(family, backend="builtin"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "muse"])
def test_transformers_gives_the_cpus_plain_tokens_from_its_kv_cache(load_on_device, family):
    """Without a working cache the tokens are right too, but every pass takes in the whole text."""
    if family == "qwen3.5":
        pytest.importorskip("transformers", minversion="5.25")  # the first that rolls back recurrent layers
    llm, expected = load_on_device(family, backend="transformers", width=8)
    input_lengths = []

    def note_input(module, arguments):
        if isinstance(module, torch.nn.Embedding):
            input_lengths.append(arguments[0].numel())

    with register_module_forward_pre_hook(note_input):
        check_replies(llm, expected)
    assert max(input_lengths) == len("Good morning")


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_logits_and_hidden_states_match_the_cpus_after_any_rejection(saved, monkeypatch, device, backend):
    """Hidden states of the wrong layers would leave the tokens right, and only lower acceptance."""
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    model, folder = saved("qwen3-windowed")
    target = load_target(folder, backend, torch.device(device))
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda *arguments: tree_map_only(Tensor, Tensor.cpu, forward(*arguments)))
    check_every_rejection(target, model)


def test_a_drafter_trains_and_drafts(predictable, tmp_path, monkeypatch, device):
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"Prompt {i * 7919}" for i in range(400)))
    out = tmp_path / "out"
    paths = [f"--model={predictable['llama']}", f"--data={prompts}", f"--out={out}"]
    recipe = ["--tokens=6000", "--reply-tokens=20", "--reuse=16", "--learning-rate=0.03"]
    assert main(["train", *paths, *recipe, f"--device={device}"]) == 0
    llm = LLM(predictable["llama"], out, strategy="chain", device=device)
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(20)).stats.acceptance_length > 1.5
