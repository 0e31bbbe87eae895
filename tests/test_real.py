"""SmolLM2-135M-Instruct and its bundled drafter."""

import json
import os
import shutil
import subprocess
import sys
import termios
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from helpers import authors, tiny
from helpers.loading import prompt_ids, with_speculation
from helpers.serving import serving

from dflash2 import LLM, SamplingParams
from dflash2.backends.segments import Segment
from dflash2.config.options import DEFAULT_MODEL, Speculation
from dflash2.loader.drafter_files import BUNDLED, SHARED_FILE
from dflash2.measure.bench.kl_divergence import compare_logits
from dflash2.weights.hub import locate, weight_bytes

pytestmark = pytest.mark.real

PROMPTS = [
    [{"role": "user", "content": text}]
    for text in (
        "Write a Python function that returns the largest number in a list.",
        "A baker sells 12 loaves a day at $3 each. How much does she earn in 5 days?",
        "Why is the sky blue?",
    )
]


@pytest.fixture(scope="module")
def llm():
    return LLM(device="cpu")


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(locate(DEFAULT_MODEL), dtype=torch.float32).eval()


@pytest.fixture
def in_float32(monkeypatch):
    """Makes an `LLM` that rounds neither activations nor its KV cache."""
    monkeypatch.setenv("DFLASH2_KERNELS", tiny.NATIVE[0])
    return partial(LLM, device="cpu", kv_cache_dtype="float32")


@torch.inference_mode()
def test_prompts_and_logits_agree_with_transformers(llm, model, load):
    tokens = prompt_ids(llm, PROMPTS[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(DEFAULT_MODEL))
    assert tokens == tokenizer.apply_chat_template(PROMPTS[1], add_generation_prompt=True)["input_ids"]
    exact, rounded = (
        target.forward([Segment.of(target.open(len(tokens)), tokens, range(-1, len(tokens) - 1))], ())[0].logits
        for target in (load(locate(DEFAULT_MODEL)), llm._loaded.target)
    )
    expected = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(exact, expected, rtol=0, atol=1e-3)
    assert compare_logits([(expected, rounded)]).kl_divergence < 0.002


@pytest.mark.parametrize(
    ("params", "least"), [(SamplingParams(64), 1.5), (SamplingParams(64, 0.7, top_p=0.95, seed=1), 1.3)]
)
def test_every_strategy_gives_plain_tokens_in_fewer_passes(llm, params, least):
    reference = with_speculation(llm, Speculation("plain"))
    plain = [reference.chat(prompt, params).token_ids for prompt in PROMPTS]
    # What auto accepts depends on the width that it measures as fastest.
    bars = {("auto", None): 1, ("auto", 6): least, ("tree", 6): least, ("chain", None): least, ("lookup", 6): 1.05}
    for (strategy, width), bar in bars.items():
        replies = with_speculation(llm, Speculation(strategy, width=width)).batch(PROMPTS, params)
        assert [reply.token_ids for reply in replies] == plain
        assert fmean(reply.stats.acceptance_length for reply in replies) > bar


def test_rejection_sampling_accepts_drafts_too(llm):
    replies = with_speculation(llm, Speculation("chain", "rejection")).batch(PROMPTS, SamplingParams(64, 0.7, seed=1))
    assert fmean(reply.stats.acceptance_length for reply in replies) > 1.3


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_chain_takes_the_passes_that_the_authors_loop_takes(llm, model, in_float32, tmp_path, backend):
    folder = tiny.expand(BUNDLED, model.get_input_embeddings().weight.detach(), tmp_path / "expanded")
    tokens, passes = authors.decode(authors.load(folder), model, prompt_ids(llm, PROMPTS[0]), 40)
    reply = in_float32(draft=folder, strategy="chain", backend=backend).chat(PROMPTS[0], SamplingParams(40))
    assert reply.token_ids == tokens
    assert reply.stats.passes == len(passes) < 30


def test_a_stray_file_beside_the_bundled_drafters_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / ".DS_Store").touch()
    shutil.copy(BUNDLED.with_name(SHARED_FILE), tmp_path)
    monkeypatch.setattr("dflash2.loader.model_files.BUNDLED", shutil.copytree(BUNDLED, tmp_path / BUNDLED.name))
    assert LLM(device="cpu")._loaded.files.drafter_files.path == tmp_path / BUNDLED.name


def test_a_copy_of_the_model_finds_the_bundled_drafter(tmp_path):
    folder = shutil.copytree(locate(DEFAULT_MODEL), tmp_path / "copy", copy_function=lambda a, b: Path(b).symlink_to(a))
    assert LLM(folder, device="cpu")._loaded.plan.draft_name == "bundled"


def test_a_cached_model_starts_without_asking_the_hub_or_hashing_its_tokenizer(llm, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it connected"))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *_, **__: pytest.fail("it asked the hub"))
    monkeypatch.setattr("dflash2.chat.tokenizer.Tokenizer.fingerprint", lambda _: pytest.fail("it hashed"))
    assert LLM(device="cpu")._loaded.plan.draft_name == "bundled"


def test_a_cached_model_draws_no_progress_bar_on_a_terminal(llm):
    terminal, program_end = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    script = f"import sys; from dflash2.weights.hub import locate; locate({DEFAULT_MODEL!r}); sys.stderr.write('done')"
    subprocess.run([sys.executable, "-c", script], stderr=program_end, check=True)
    assert b"%" not in (shown := os.read(terminal, 9999))
    assert b"0.00B" not in shown


@pytest.mark.skipif("DFLASH2_TEST_DATA" not in os.environ, reason="set DFLASH2_TEST_DATA to a folder with gsm8k.jsonl")
@pytest.mark.parametrize(
    ("draft", "passes"), [("bundled", [43, 38, 27, 28]), (os.environ.get("DFLASH2_TEST_PILOT"), [93, 56, 55, 62])]
)
def test_a_drafter_takes_the_passes_on_its_card(in_float32, draft, passes):
    if not draft:
        pytest.skip("set DFLASH2_TEST_PILOT to the pilot drafter's folder")
    rows = Path(os.environ["DFLASH2_TEST_DATA"], "gsm8k.jsonl").read_text().splitlines()[:4]
    prompts = [[{"role": "user", "content": json.loads(row)["question"]}] for row in rows]
    replies = in_float32(draft=draft, strategy="chain").batch(prompts, SamplingParams(128))
    assert [len(reply.token_ids) for reply in replies] == [128, 105, 114, 93]
    assert [reply.stats.passes for reply in replies] == passes


def test_a_served_agent_gets_a_valid_call_with_drafts_accepted_and_its_prefix_reused(llm):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": city | {"additionalProperties": False}}}
    ]
    asked = [{"role": "user", "content": "What is the weather in Paris?"}]
    with serving(with_speculation(llm, Speculation("auto", width=6))) as client:
        first = client.chat(asked, tools=tools, tool_choice=tools[0], max_tokens=60)
        (call,) = first.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}
        second = client.chat([*asked, first.choices[0].message, result], tools=tools, max_tokens=8)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    assert first.usage.completion_tokens_details.accepted_prediction_tokens > 3
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_cached_model_is_not_announced_as_a_download():
    locate(DEFAULT_MODEL)
    assert weight_bytes(DEFAULT_MODEL) == (pytest.approx(269e6, rel=0.01), True)
