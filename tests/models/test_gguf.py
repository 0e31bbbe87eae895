"""GGUF models and drafters compute what their originals do."""

import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from helpers import gguf_files, tiny
from helpers.drafting import WINDOW
from helpers.loading import load_on_cpu, refused
from helpers.requests import text
from helpers.targets import check_every_rejection
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from tokenizers.trainers import BpeTrainer
from torch.testing import assert_close

from dflash2 import LLM, SamplingParams
from dflash2.backends.segments import Segment
from dflash2.chat.gguf_tokenizer import GgufVocabulary
from dflash2.chat.tokenizer import Tokenizer
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model_files import ModelFiles
from dflash2.util.fields import Fields
from dflash2.weights.gguf.files import GgufFiles, read_tensor
from dflash2.weights.matrix import QuantisedMatrix

BEST = tiny.BEST
# The pattern in the tokenizer.json of GPT-4o and Llama 4, as llama.cpp's source quotes it.
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def logits(target, tokens):
    slot = target.open(len(tokens))
    return target.forward([Segment.of(slot, tokens, range(-1, len(tokens) - 1))], ())[0].logits.clone()


@pytest.mark.parametrize("kind", gguf_files.TYPES)
def test_every_type_has_the_values_that_the_gguf_package_gives(tmp_path, kind):
    contents = gguf_files.Contents("llama", {}, {"x": torch.randn(70, 768).numpy()}).quantise([kind], random=True)
    expected = torch.tensor(gguf.dequantize(contents.tensors["x"][1], gguf_files.Type[kind]))
    weight = read_tensor(GgufFiles(contents.write(tmp_path / "x.gguf")).tensors["x"])
    for rows in (slice(None), slice(69, 70), torch.randperm(70)[:9]):
        values = weight[rows].dequantise() if kind in gguf_files.SCALE_OFFSETS else weight[rows].float()
        assert torch.equal(values, expected[rows])


@pytest.mark.parametrize(
    ("family", "joined"),
    [
        *((family, True) for family in [*tiny.BUILTIN_FAMILIES, "llama-linear-rope"] if "windowed" not in family),
        *((family, True) for family in ("qwen3-moe", "qwen3.5-experts", "muse")),
        ("hybrid", False),
    ],
)
def test_a_float_file_gives_the_logits_of_transformers(saved, load, tmp_path, family, joined):
    model, folder = saved(family)
    if family != "muse" and getattr(model.config, "sliding_window", None):  # the converter does not record it
        folder = tiny.save_model(tmp_path / "model", model := tiny.random_model(family, sliding_window=None))
    path = gguf_files.of_model(folder, joined=joined).write(tmp_path / "model.gguf")
    check_every_rejection(load(path), model)


@pytest.mark.parametrize("family", ["llama-biases", "qwen3-moe", "qwen3.5-experts", "muse"])
def test_fused_projections_give_the_logits_of_transformers(saved, load, tmp_path, family):
    model, folder = saved(family)
    check_every_rejection(load(gguf_files.of_model(folder).fused().write(tmp_path / "model.gguf")), model)


def test_muse_glimmers_sliding_layers_may_be_given_as_a_period(saved, load, tmp_path):
    model, folder = saved("muse")
    contents = gguf_files.of_model(folder).set({"attention.sliding_window_pattern": 4})
    check_every_rejection(load(contents.write(tmp_path / "model.gguf")), model)


def test_experts_weights_are_not_normalised_if_the_file_says_so(load, tmp_path):
    model = tiny.random_model("qwen3-moe", norm_topk_prob=False)
    contents = gguf_files.of_model(tiny.save_model(tmp_path, model)).set({"expert_weights_norm": False})
    check_every_rejection(load(contents.write(tmp_path / "model.gguf")), model)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Folders of models that K types can hold. The hybrids have MTP heads."""
    sizes = {
        "llama": gguf_files.WIDE | {"num_hidden_layers": 3},
        "hybrid": gguf_files.WIDE_HYBRID,
        "hybrid-experts": gguf_files.WIDE_HYBRID | gguf_files.WIDE_EXPERTS,
        "muse": gguf_files.WIDE,
    }
    folders = {}
    for family, overrides in sizes.items():
        model = tiny.random_model(family, **overrides)
        # Rounding errors would grow from layer to layer, above all where a norm follows a sublayer.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.mul_(0.01 if "linear_attn.out_proj" in name else 0.3)
            elif family == "muse" and ".post_" in name:
                parameter.mul_(0.3).sub_(0.7)
        folders[family] = tiny.save_model(tmp_path_factory.mktemp(family), model)
    gguf_files.add_mtp(folders["hybrid"])
    gguf_files.add_mtp(folders["hybrid-experts"])
    return folders


@pytest.mark.parametrize(("family", "joined"), [("llama", True), ("hybrid", True), ("hybrid", False), ("muse", True)])
def test_all_types_mixed_give_the_logits_of_the_dequantised_model(wide, load, tmp_path, family, joined):
    contents = gguf_files.of_model(wide[family], joined=joined).quantise(gguf_files.TYPES[::-1], random=True)
    mixed = contents.write(tmp_path / "mixed.gguf")
    expected = logits(load(contents.dequantised().write(tmp_path / "floats.gguf")), text(12))
    assert_close(logits(load(mixed, "torch"), text(12)), expected, rtol=1e-3, atol=1e-3)
    # The native kernels round activations to 8 bits.
    assert (logits(load(mixed), text(12)) - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize("fused", [False, True])
def test_experts_of_mixed_types_stay_quantised_and_give_the_dequantised_logits(wide, load, tmp_path, fused):
    # With every expert in use, rounding cannot change which of them run.
    contents = gguf_files.of_model(wide["hybrid-experts"]).set({"expert_used_count": 4})
    contents = (contents.fused() if fused else contents).quantise(list(gguf_files.SCALE_OFFSETS), random=True)
    mixed = contents.write(tmp_path / "mixed.gguf")
    weights = open_checkpoint(mixed).weights
    assert {type(weights.read(name)) for name in weights.names if ".experts." in name} == {QuantisedMatrix}
    expected = logits(load(contents.dequantised().write(tmp_path / "floats.gguf")), text(12))
    assert_close(logits(load(mixed, "torch"), text(12)), expected, rtol=1e-3, atol=1e-3)
    assert (logits(load(mixed), text(12)) - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize(
    ("family", "draft"),
    [("llama", "drafter"), ("hybrid", "drafter"), ("hybrid", "mtp"), ("hybrid-experts", "mtp"), ("muse", "drafter")],
)
def test_speculation_gives_the_tokens_of_plain_decoding(wide, tmp_path, family, draft):
    model = gguf_files.of_model(wide[family]).quantise(gguf_files.TYPES, random=True).write(tmp_path / "model.gguf")
    if draft == "drafter":
        config = tiny.drafter_config(own={"selector_rank": 256}, **gguf_files.WIDE)
        contents = gguf_files.of_drafter(tiny.save_drafter(tmp_path / "drafter", config), wide[family])
        draft = contents.quantise(gguf_files.TYPES[::-1], random=True).write(tmp_path / "drafter.gguf")
    plain = LLM(model, strategy="plain")
    auto = LLM(model, draft, width=6)  # or else acceptance would follow the clock
    chain = LLM(model, draft, strategy="chain")
    for temperature in (0, 0.7):
        params = SamplingParams(32, temperature, seed=1, frequency_penalty=-2)  # a reply that repeats itself
        expected, fast, published = (llm.generate(text(9), params) for llm in (plain, auto, chain))
        assert fast.token_ids == published.token_ids == expected.token_ids
        assert fast.stats.acceptance_length > 1.3


@pytest.mark.parametrize(("family", "joined"), [("hybrid", True), ("hybrid", False), ("hybrid-experts", False)])
def test_an_mtp_head_comes_back_from_the_models_file_or_from_its_own(saved, tmp_path, family, joined):
    folder = gguf_files.add_mtp(shutil.copytree(saved(family)[1], tmp_path / "model"))
    contents = gguf_files.of_model(folder, joined=joined)
    whole = contents.write(tmp_path / "whole.gguf")
    gguf_files.check_tensors(whole, folder)

    contents.tensors = {name: values for name, values in contents.tensors.items() if name.startswith("blk.4.")}
    head = contents.write(tmp_path / "mtp-model.gguf")
    for model, draft in ((whole, None), (saved(family)[1], head)):
        assert load_on_cpu(model, draft, backend="auto", drafting=True).plan.draft_name == "mtp"
    refused(
        "MTP head .* was made for another model",
        tiny.save_model(tmp_path / "other", tiny.random_model("llama", vocab_size=300)),
        head,
    )


@pytest.mark.parametrize(
    "config",
    [
        tiny.drafter_config(second=False),
        tiny.drafter_config(
            own={"output_multiplier": 0.7, "final_logit_softcapping": 4.0, "input_embedding_scale": 1.1},
            layer_types=["sliding_attention", "full_attention"],
            **WINDOW,
        ),
        tiny.drafter_config(layer_types=["sliding_attention"] * 2, is_causal=False, **WINDOW),
    ],
)
def test_a_drafter_has_the_config_and_the_tensors_of_its_original(saved, tmp_path, config):
    target = saved("llama")[1]
    folder = tiny.save_drafter(tmp_path / "drafter", config)
    path = gguf_files.of_drafter(folder, target).write(tmp_path / "drafter.gguf")
    files = DrafterFiles(path, open_checkpoint(target).config)
    original = load_file(folder / "model.safetensors")
    assert files.config == DrafterFiles(folder).config
    files.check({name: tuple(tensor.shape) for name, tensor in original.items()})
    assert all(torch.equal(files.read_floats(name), tensor.float()) for name, tensor in original.items())
    refused("is a drafter", path)
    refused("is a model, not a drafter", target, gguf_files.of_model(target).write(tmp_path / "model.gguf"))


def test_muse_glimmers_assistant_takes_from_its_target_what_the_converter_leaves_out(saved, tmp_path):
    target = saved("muse")[1]
    own = {"output_multiplier": 0.7, "final_logit_softcapping": 4.0}
    config = tiny.drafter_config(
        second=False, own=own, layer_types=["sliding_attention"] * 2, is_causal=False, **WINDOW
    )
    folder = tiny.save_drafter(tmp_path / "drafter", config)
    contents = gguf_files.of_drafter(folder, target)
    contents.set(dict.fromkeys(("attention.causal", "logit_scale", "final_logit_softcapping")))
    model = gguf_files.of_model(target).write(tmp_path / "model.gguf")
    found = ModelFiles(model, contents.write(tmp_path / "dflash-kquant.gguf"), drafting=True).drafter_files.config
    assert found == DrafterFiles(folder).config


def test_an_unquantised_file_has_the_fingerprints_of_its_original(saved, tmp_path):
    folder = saved("llama")[1]
    original = open_checkpoint(folder)
    copy = open_checkpoint(gguf_files.of_model(folder).write(tmp_path / "model.gguf"))
    assert copy.fingerprint() == original.fingerprint()
    assert copy.tokenizer().fingerprint() == original.tokenizer().fingerprint()
    assert copy.weights.norm_fingerprint() == original.weights.norm_fingerprint()


def trained_on_unsplit(texts):
    """Its merges cross every boundary, so any other split gives other tokens."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trained.train_from_iterator(
        texts, BpeTrainer(vocab_size=600, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    )
    return trained


@pytest.mark.parametrize(("pre", "original"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwens_tokenizers_split_and_normalise_as_in_transformers(tmp_path, pre, original):
    rng = random.Random(0)
    pieces = [*"e1 \n\r.'é東कि\u0301\xa0", "'LL", "12", "  ", "<think>", "<|im_end|>"]
    texts = ["".join(rng.choices(pieces, k=20)) for _ in range(300)]
    trained = trained_on_unsplit(texts)
    merges = [tuple(merge) for merge in json.loads(trained.to_str())["model"]["merges"]]
    theirs = getattr(transformers, original)(vocab=trained.get_vocab(), merges=merges, eos_token="<|im_end|>")
    theirs.add_tokens(["<think>"])
    theirs.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": None}))

    vocabulary = GgufVocabulary(Fields(gguf_files.vocabulary(tmp_path, 640, pre), "test"), 640)
    ours = Tokenizer(vocabulary.tokenizer_parts())
    for each in texts:
        assert ours.encode(each) == theirs.encode(each)
        assert ours.decode(ours.encode(each)) == theirs.decode(theirs.encode(each), skip_special_tokens=True)
    assert ours.size == len(theirs)
    assert vocabulary.end_tokens() == set(theirs.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))


def test_muse_glimmers_tokenizer_splits_as_llama_4s_and_does_not_end_a_reply_after_its_reasoning(tmp_path):
    rng = random.Random(0)
    pieces = [*"eA1 \n/.'é東\u0301", "'LL", "1234", "  ", "camelCase", "<|eom|>"]
    texts = ["".join(rng.choices(pieces, k=20)) for _ in range(300)]
    theirs = trained_on_unsplit(texts)
    theirs.pre_tokenizer = Sequence([Split(tokenizers.Regex(O200K), "isolated"), theirs.pre_tokenizer])
    theirs.model.ignore_merges = True
    theirs.add_special_tokens(["<|end_of_text|>", "<|eom|>", "<|eot|>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end_of_text|>", "chat_template": None}))

    vocabulary = GgufVocabulary(Fields(gguf_files.vocabulary(tmp_path, 640, "llama4"), "test"), 640)
    ours = Tokenizer(vocabulary.tokenizer_parts())
    assert [ours.encode(each) for each in texts] == [theirs.encode(each).ids for each in texts]
    assert vocabulary.end_tokens() == set(map(theirs.token_to_id, ["<|end_of_text|>", "<|eot|>"]))


def test_a_sentencepiece_vocabulary_encodes_as_sentencepiece_does():
    lines = Path(__file__).read_text().splitlines()
    model = io.BytesIO()
    settings = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=500, minloglevel=2, **settings
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    values = {
        "model": "llama",
        "tokens": theirs.id_to_piece(list(range(500))),
        "scores": theirs.get_score(list(range(500))),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 241,
        "bos_token_id": 1,
    }
    metadata = Fields({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "test")
    ours = Tokenizer(GgufVocabulary(metadata, 500).tokenizer_parts())
    for line in [*lines, "\N{SNOWMAN}\tunseen\n"]:
        assert ours.encode(line) == theirs.encode(line, add_bos=True)
        assert ours.decode(ours.encode(line)) == line


def test_the_command_streams_a_gguf_model_without_importing_transformers(wide, tmp_path):
    path = gguf_files.of_model(wide["llama"]).quantise(["Q4_K", "Q6_K"], random=True).write(tmp_path / "model.gguf")
    program = "import sys; from dflash2.cli import main; main(); assert not {'transformers', 'gguf'} & set(sys.modules)"
    arguments = ["generate", "--model", str(path), "--max-tokens", "12", "--temperature", "0", "Hi"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert result.stdout.strip()
