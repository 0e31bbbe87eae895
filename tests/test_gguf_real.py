"""GGUF against the real things: SmolLM2-135M-Instruct, and llama.cpp's converter and tokenizer test vectors.

The tests of llama.cpp run when LLAMA_CPP names the top folder of its source code.
"""

import os
import random
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from helpers import gguf_files, tiny
from helpers.targets import check_every_rejection
from safetensors.torch import load_file
from torch.testing import assert_close

from dflash2 import LLM, SamplingParams
from dflash2.checkpoint.formats import open_checkpoint
from dflash2.checkpoint.gguf.header import read_header
from dflash2.checkpoint.gguf.tokenizer import GgufVocabulary
from dflash2.cli import main
from dflash2.config.options import DEFAULT_MODEL
from dflash2.hub import locate
from dflash2.loader.model import ModelFiles
from dflash2.text.tokenizer import Tokenizer

pytestmark = pytest.mark.real

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
with_llama_cpp = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name its source code")
PROMPT = [{"role": "user", "content": "Write a Python function that returns the largest number in a list."}]


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Under a name that tells nothing."""
    contents = gguf_files.of_model(locate(DEFAULT_MODEL)).quantise(["Q8_0", "Q5_0", "Q5_1"])
    return contents.write(tmp_path_factory.mktemp("gguf") / "model.gguf")


def check_speculation(model, *drafts):
    params = SamplingParams(32)
    expected = LLM(model, strategy="plain").chat(PROMPT, params)
    assert "def " in expected.text
    for draft in drafts:
        reply = LLM(model, draft, width=8).chat(PROMPT, params)
        assert reply.token_ids == expected.token_ids
        assert reply.stats.acceptance_length > 2.2


def test_a_quantised_copy_finds_the_bundled_drafter_and_accepts_its_drafts(quantised, tmp_path, caplog):
    assert ModelFiles(quantised, None, drafting=True).draft_name == "bundled"
    assert main(["export", "--out", str(tmp_path / "out"), "--engine", "llama.cpp"]) == 0
    drafter = gguf_files.of_drafter(tmp_path / "out", locate(DEFAULT_MODEL)).quantise(["Q4_0"])
    check_speculation(quantised, None, drafter.write(tmp_path / "drafter.gguf"))
    assert not caplog.messages


def test_the_tokenizer_in_the_file_does_what_the_original_does(quantised):
    ours = open_checkpoint(quantised).tokenizer()
    original = Tokenizer(locate(DEFAULT_MODEL))
    pieces = [
        *"0123456789 \t\n\r.,'²½٣é東🙂\u0301\xa0",
        " the",
        "'ll",
        "'S",
        "  ",
        "ing",
        "<|im_end|>",
        "<|im_",
        "2024",
    ]
    rng = random.Random(0)
    for text in [Path(__file__).read_text(), *("".join(rng.choices(pieces, k=20)) for _ in range(500))]:
        tokens = original.encode(text)
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == original.decode(tokens)
    assert ours.render(PROMPT) == original.render(PROMPT)
    assert (ours.end_token, ours.added_tokens, ours.size) == (original.end_token, original.added_tokens, original.size)
    assert open_checkpoint(quantised).end_tokens() == {0, 2}


def tokenizer_parts(path):
    return GgufVocabulary(read_header(path).metadata, 1 << 20).tokenizer_parts()


@with_llama_cpp
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35"])
def test_the_tokenizers_match_the_test_vectors_of_llama_cpp(name):
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(tokenizer_parts(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        expected = list(map(int, line.split()))
        if name.startswith("qwen") and not unicodedata.is_normalized("NFC", text):
            continue  # llama.cpp leaves out Qwen's normaliser: test_gguf.py compares these with transformers
        assert tokenizer.encode(text, framed=False) == expected, text


def convert(folder, *options):
    path = folder.with_suffix(".gguf")
    command = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", path, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return path


@with_llama_cpp
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3-yarn", "hybrid"])
def test_the_real_converters_file_gives_the_logits_of_transformers(load, tmp_path, family):
    model = tiny.random_model(family, vocab_size=151936 if family == "qwen2" else 49152)
    folder = tmp_path / "model"
    model.save_pretrained(folder)
    # The converter takes only tokenizers that it knows, and transformers gives a Qwen2 model Qwen2's splitting rules.
    if family == "qwen2":
        tokenizer_parts(LLAMA_CPP / "models/ggml-vocab-qwen2.gguf").backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>", "chat_template": "Hi"}')
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(locate(DEFAULT_MODEL) / name, folder)
    if family == "hybrid":
        gguf_files.add_mtp(folder)
    path = convert(folder, "--outtype", "f32")
    check_every_rejection(load(path), model)
    weights = open_checkpoint(path).weights
    restored = {name: weights.read_floats(name).float() for name in weights.names}
    assert_close(restored, load_file(folder / "model.safetensors"), rtol=0, atol=1e-6)
    # The other tests rely on the helper to write what the converter does.
    written = {tensor.name: tensor.shape for tensor in read_header(path).tensors}
    assert {name: values.shape for name, values in gguf_files.of_model(folder).tensors.items()} == written


@with_llama_cpp
def test_the_real_converters_file_of_our_exported_drafter_is_accepted(quantised, tmp_path):
    assert main(["export", "--out", str(tmp_path / "out"), "--llama-cpp", str(LLAMA_CPP)]) == 0
    path = tmp_path / "out" / "drafter.gguf"
    converted, exported = (ModelFiles(quantised, each, drafting=True).drafter_files for each in (path, path.parent))
    assert converted.config == exported.config
    for name, tensor in load_file(path.with_name("model.safetensors")).items():
        assert torch.equal(converted.read_floats(name).float(), tensor.float())
    check_speculation(quantised, path)
