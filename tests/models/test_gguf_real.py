"""GGUF against the real things: SmolLM2-135M-Instruct, and llama.cpp's converter, quantiser and tokenizer test vectors.

The tests of llama.cpp run when LLAMA_CPP names the top folder of its source code.
Some also need its llama-quantize, in build/bin.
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
import transformers
from helpers import gguf_files, tiny
from helpers.targets import chain, check_every_rejection, random_tokens
from safetensors.torch import load_file
from torch.testing import assert_close

from dflash2 import LLM, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.chat.gguf_tokenizer import GgufVocabulary
from dflash2.chat.tokenizer import Tokenizer
from dflash2.cli import main
from dflash2.config.options import DEFAULT_MODEL
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.model_files import ModelFiles
from dflash2.speculation.drafter.network import Drafter
from dflash2.weights.gguf.files import read_tensor
from dflash2.weights.gguf.header import read_header
from dflash2.weights.hub import locate

pytestmark = pytest.mark.real

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
QUANTIZE = LLAMA_CPP / "build/bin/llama-quantize"
_SEPARATOR = "\n__ggml_vocab_test__\n"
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
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4"])
def test_the_tokenizers_match_the_test_vectors_of_llama_cpp(name):
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(tokenizer_parts(path))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        expected = list(map(int, line.split()))
        if name.startswith("qwen") and not unicodedata.is_normalized("NFC", text):
            continue  # llama.cpp leaves out Qwen's normaliser: test_gguf.py compares these with transformers
        assert tokenizer.encode(text, add_special_tokens=False) == expected, text


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]


def convert(folder, *options):
    path = folder.with_suffix(".gguf")
    run(sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", "f32", *options)
    return path


def save_for_converter(folder, family, **sizes):
    # The converter takes only tokenizers that it knows, and transformers gives these two Qwen's splitting rules.
    qwens_tokenizer = family in ("qwen2", "qwen3.5-experts")
    gemmas_tokenizer = family.startswith("gemma4")
    vocab_size = 151936 if qwens_tokenizer else 262144 if gemmas_tokenizer else 49152
    per_layer = {"vocab_size_per_layer_input": vocab_size} if family == "gemma4-e" else {}
    model = tiny.random_model(family, vocab_size=vocab_size, **per_layer, **sizes)
    # In a wide model, rounding errors would grow from layer to layer. A random DeltaNet layer doubles them.
    for name, parameter in model.named_parameters() if sizes else ():
        if parameter.ndim > 1:
            parameter.mul_(0.03 if "linear_attn.out_proj" in name else 0.3)
    model.save_pretrained(folder)
    if qwens_tokenizer:
        tokenizer_parts(LLAMA_CPP / "models/ggml-vocab-qwen2.gguf").backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>", "chat_template": "Hi"}')
    elif gemmas_tokenizer:
        tokenizer_parts(LLAMA_CPP / "models/ggml-vocab-gemma-4.gguf").backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>", "chat_template": "Hi"}')
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(locate(DEFAULT_MODEL) / name, folder)
    if family in ("hybrid", "qwen3.5-experts"):
        gguf_files.add_mtp(folder)
    return model


@with_llama_cpp
@pytest.mark.parametrize(
    ("family", "fused"),
    [
        *((family, False) for family in ("llama3", "smollm3", "qwen2", "qwen3-yarn", "hybrid", "qwen3-moe", "muse")),
        *((family, True) for family in ("llama-biases", "qwen3.5-experts")),
    ],
)
def test_the_real_converters_file_gives_the_logits_of_transformers(load, tmp_path, family, fused):
    folder = tmp_path / "model"
    model = save_for_converter(folder, family)
    path = convert(folder, *(["--fuse-qkv", "--fuse-gate-up-exps"] if fused else []))
    check_every_rejection(load(path), model)
    gguf_files.check_tensors(path, folder)
    # The other tests rely on the helper to write what the converter does.
    ours = gguf_files.of_model(folder).fused() if fused else gguf_files.of_model(folder)
    written = {tensor.name: read_tensor(tensor).numpy() for tensor in read_header(path).tensors}
    assert_close(ours.tensors, written, rtol=0, atol=1e-6)


@with_llama_cpp
@pytest.mark.parametrize("family", tiny.NAMED_FAMILIES)
def test_the_real_converters_file_of_a_named_family_gives_the_logits_of_transformers(load, tmp_path, family):
    sizes = {"mamba_head_dim": 32} if "nemotron" in family else {}  # the converter wants a multiple of 64 channels
    if family == "gemma3":  # it does not record which layers slide, so they must be as published
        sizes = {"num_hidden_layers": 6, "layer_types": None}
    model = save_for_converter(tmp_path / "model", family, **sizes)
    if family == "gemma4-unified":
        tiny.edit_json(tmp_path / "model" / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
    check_every_rejection(load(convert(tmp_path / "model")), model)


def take_weights(model, weights):
    """Give a transformers model the file's dequantised weights, which must be close to its own."""
    for name, parameter in model.named_parameters():
        name = name.replace("language_model.", "")
        if name.endswith("experts.gate_up_proj"):
            halves = [
                weights.read_floats(name.replace("gate_up_proj", f"{half}_proj.weight")) for half in ("gate", "up")
            ]
            values = torch.cat([half.unflatten(0, (len(parameter), -1)) for half in halves], 1)
        elif "vis" not in name:
            values = weights.read_floats(name if name in weights.names else f"{name}.weight").view_as(parameter)
        else:
            continue
        assert (values - parameter).norm() < 0.1 * parameter.norm(), name
        parameter.copy_(values)


@with_llama_cpp
@pytest.mark.skipif(not QUANTIZE.exists(), reason="llama-quantize is not built")
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-experts", "muse"])
def test_a_file_from_llama_quantize_gives_the_logits_of_transformers_with_its_weights(load, tmp_path, family):
    sizes = gguf_files.WIDE if family == "muse" else gguf_files.WIDE | {"moe_intermediate_size": 256}
    if family == "qwen3.5-experts":  # K types cannot hold rows of 96, so llama-quantize takes others for them
        sizes = sizes | gguf_files.WIDE_HYBRID | {"shared_expert_intermediate_size": 96, "tie_word_embeddings": True}
    model = save_for_converter(tmp_path / "model", family, **sizes)
    path = tmp_path / "Q4_K_M.gguf"
    run(QUANTIZE, convert(tmp_path / "model"), path, "Q4_K_M", "1")
    weights = open_checkpoint(path).weights
    assert weights.quantisation in ("Q4_K", "Q6_K")
    take_weights(model, weights)
    tokens = random_tokens(24)
    expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
    exact, native = (
        target.forward([chain(target.open(24), tokens)], ())[0].logits for target in (load(path, "torch"), load(path))
    )
    assert_close(exact, expected, rtol=1e-3, atol=1e-3)
    # The native kernels round activations to 8 bits, which now and then gives a token another expert.
    assert ((native - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.06


@with_llama_cpp
def test_the_real_converters_file_of_muse_glimmers_assistant_is_the_same_drafter(tmp_path):
    target = tmp_path / "model"
    save_for_converter(target, "muse")
    sizes = {key: value for key, value in tiny.SIZES.items() if key != "vocab_size"} | {"num_hidden_layers": 2}
    own = {"head_dim": 16, "block_size": 5, "mask_token_id": 259, "target_layer_ids": [0, 2], "sliding_window": 64}
    assistant = transformers.MuseGlimmerAssistantModel(transformers.MuseGlimmerAssistantConfig(**sizes, **own))
    for parameter in assistant.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    folder = tmp_path / "assistant"
    assistant.save_pretrained(folder)
    path = convert(folder, "--target-model-dir", target)
    converted, original = (ModelFiles(target, each, drafting=True).drafter_files for each in (path, folder))
    assert converted.config == original.config
    shapes = Drafter(EagerOps(), original.config).shapes()
    converted.check(shapes)
    assert all(torch.equal(converted.read_floats(name), original.read_floats(name)) for name in shapes)


@with_llama_cpp
def test_the_real_converters_file_of_our_exported_drafter_is_accepted(quantised, tmp_path):
    assert main(["export", "--out", str(tmp_path / "out"), "--llama-cpp", str(LLAMA_CPP)]) == 0
    path = tmp_path / "out" / "drafter.gguf"
    converted, exported = (ModelFiles(quantised, each, drafting=True).drafter_files for each in (path, path.parent))
    assert converted.config == exported.config
    for name, tensor in load_file(path.with_name("model.safetensors")).items():
        assert torch.equal(converted.read_floats(name).float(), tensor.float())
    check_speculation(quantised, path)
