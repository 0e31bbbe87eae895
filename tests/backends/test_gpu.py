"""Every backend and training, on whichever GPU is present. scripts/check-gpu runs this file."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from compat.common import RECORDINGS
from helpers.requests import text
from helpers.scripted import run, run_all, tokens_of
from helpers.targets import check_every_rejection
from helpers.training import save_relative
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

from dflash2 import LLM, SamplingParams
from dflash2.backends.eager.sampling import sample
from dflash2.cli import main
from dflash2.config.options import Speculation
from dflash2.engine.engine import Engine
from dflash2.engine.sampler import Sampler
from dflash2.loader.drafter import LoadedDrafter, build_proposer
from dflash2.loader.drafter_files import DrafterFiles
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

    def load(family, **options):
        folder = saved(family)[1]
        expected = [reply.token_ids for reply in LLM(folder, strategy="plain", device="cpu").batch(PROMPTS, PARAMS)]
        monkeypatch.setenv("DFLASH2_KERNELS", "torch")
        return LLM(folder, drafter_folder, device=device, kv_cache_dtype="float32", **options), expected

    return load


def check_replies(llm, expected):
    for replies in (llm.batch(PROMPTS, PARAMS), [llm.generate(prompt, PARAMS) for prompt in PROMPTS]):
        assert [reply.token_ids for reply in replies] == expected
    assert max(reply.stats.acceptance_length for reply in replies) > 1.2


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "muse", "qwen3-moe", "hybrid-experts"])
def test_our_decoder_gives_the_cpus_plain_tokens(load_on_device, family):
    check_replies(*load_on_device(family, backend="builtin"))


def test_the_device_samples_the_hosts_tokens(device):
    logits = (torch.randn(24, 151936) * 4).bfloat16()
    settings = [{}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.8}, {"min_p": 0.1}]
    samplers = [Sampler(SamplingParams(temperature=0.7, seed=i, **settings[i % 4]), [], 151936) for i in range(24)]
    expected = [sampler.choose(row, 5) for sampler, row in zip(samplers, logits.float().numpy(), strict=True)]
    assert sample(logits.to(device), [sampler.draw(5) for sampler in samplers]).tolist() == expected


@pytest.fixture
def graphed(device):
    """One of the release's tiny models on the default CUDA path, and its trained drafter."""
    if not device.startswith("cuda"):
        pytest.skip("CUDA graphs need CUDA")

    def load(name, **options):
        target = load_target(RECORDINGS / name, "builtin", torch.device(device), **options)
        drafter = LoadedDrafter(DrafterFiles(RECORDINGS / f"{name}-drafter"), target)
        assert target.kernels == drafter.model.ops.name == "triton"
        return target, drafter

    return load


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_cuda_graphs_give_the_cpus_plain_tokens(graphed, monkeypatch, name):
    monkeypatch.setattr("dflash2.loader.target.choose_dtype", lambda *_: torch.float32)
    target, drafter = graphed(name, kv_cache_dtype="float32")
    on_cpu = load_target(RECORDINGS / name, "builtin", torch.device("cpu"))
    sampled = SamplingParams(40, temperature=0.4, top_k=20, seed=1)
    requests = [(text(150), replace(sampled, temperature=0)), (text(3, 1), sampled)]
    expected = [tokens_of(run(on_cpu, None, *request)) for request in requests]
    for speculation in (Speculation("chain"), Speculation("auto", width=8), Speculation("auto")):
        replies = run_all(Engine(target, build_proposer(speculation, target, drafter)), requests)
        assert list(map(tokens_of, replies)) == expected
        assert speculation == Speculation("auto") or all(len(updates) < 36 for updates in replies)


@pytest.mark.parametrize("family", ["muse", "qwen3-moe", "hybrid-experts"])
def test_cuda_graphs_verify_lookups_trees_in_the_other_families(saved, device, family):
    if not device.startswith("cuda"):
        pytest.skip("CUDA graphs need CUDA")
    folder = saved(family)[1]
    target = load_target(folder, "builtin", torch.device(device), kv_cache_dtype="float32")
    assert target.kernels == "triton"
    on_cpu = load_target(folder, "builtin", torch.device("cpu"))
    requests = [(text(150), PARAMS), (text(3, 1), PARAMS)]
    replies = run_all(Engine(target, build_proposer(Speculation("lookup", width=8), target, None)), requests)
    assert list(map(tokens_of, replies)) == [tokens_of(run(on_cpu, None, *request)) for request in requests]
    assert all(len(updates) < 36 for updates in replies)


def test_a_graph_that_calls_cublas_outlives_another(graphed):
    ops = graphed("dense")[0].ops
    x = ops.cast(torch.ones(8, 1 << 16) / 256)  # so long that cuBLAS splits the sums, in its workspace
    dropped, kept = (ops.capture(lambda x: [x @ x.T]) for _ in range(2))
    dropped(x)
    kept(x)
    del dropped
    torch.cuda.empty_cache()
    assert kept(x)[0].tolist() == [[1] * 8] * 8


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_a_cycle_in_bfloat16_waits_for_the_device_twice(graphed, name, requests):
    target, drafter = graphed(name)
    engine = Engine(target, build_proposer(Speculation("chain"), target, drafter))
    for seed in range(requests):
        engine.submit(text(5, seed), SamplingParams(temperature=0.7, top_k=20, seed=seed))
    for _ in range(4):
        engine.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        engine.step()
        torch.cuda.set_sync_debug_mode("default")
    assert len([each for each in caught if "called a synchronizing" in str(each.message)]) == 2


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
    target = load_target(folder, backend, torch.device(device), kv_cache_dtype="float32")
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda *arguments: tree_map_only(Tensor, Tensor.cpu, forward(*arguments)))
    check_every_rejection(target, model)


def test_a_drafter_trains_and_drafts(predictable, tmp_path, device):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"Prompt {i * 7919}" for i in range(400)))
    out = tmp_path / "out"
    paths = [f"--model={predictable['llama']}", f"--data={prompts}", f"--out={out}"]
    recipe = ["--init=none", "--tokens=6000", "--reply-tokens=20", "--reuse=16", "--learning-rate=0.03"]
    assert main(["train", *paths, *recipe, f"--device={device}"]) == 0
    llm = LLM(predictable["llama"], out, strategy="chain", device=device)
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(20)).stats.acceptance_length > 1.5


def test_a_drafter_is_carried_over_to_another_model_and_trained_on(tmp_path, device):
    model = save_relative(tmp_path / "model")
    paths = [f"--model={model}", f"--data={RECORDINGS / 'prompts.jsonl'}", f"--out={tmp_path / 'out'}"]
    start = [f"--init={RECORDINGS / 'dense-drafter'}", f"--init-model={RECORDINGS / 'dense'}"]
    assert main(["train", *paths, *start, "--tokens=600", "--reply-tokens=32", f"--device={device}"]) == 0
    llm = LLM(model, tmp_path / "out", strategy="chain", device=device)
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(32)).stats.acceptance_length > 1.5
