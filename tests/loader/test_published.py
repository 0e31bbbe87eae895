"""The published drafters: their layouts, their sizes, and how a model finds its own."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from helpers import authors, tiny
from helpers.drafting import WINDOW, authors_block, primed
from helpers.loading import refused
from helpers.published import DRAFTERS, FULL, MUSE_TAPS, NATIVE, SLIDING, native, parse, stack
from helpers.training import train
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from dflash2 import LLM, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.chat.tokenizer import Tokenizer
from dflash2.cli import main
from dflash2.config.training import TrainSettings
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model_files import ModelFiles
from dflash2.loader.published import published_drafter
from dflash2.speculation.drafter.network import Drafter
from dflash2.util import system
from dflash2.util.fields import Fields

MUSE_TARGET = transformers.MuseGlimmerTextConfig().to_dict()


# Each config with its count of tensors and of parameters, where one is published.


def shapes_of(model):
    return {name.replace("codebook.weight", "codebook"): tuple(p.shape) for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", NATIVE)
def test_published_configs_give_the_authors_tensors_and_the_published_counts(name):
    config, counts = NATIVE[name]
    shapes = Drafter(EagerOps(), parse(config)).shapes()
    with torch.device("meta"):
        assert shapes == shapes_of(
            getattr(authors.reference, config["architectures"][0])(transformers.Qwen3Config(**config))
        )
    assert counts in (None, (len(shapes), sum(torch.Size(shape).numel() for shape in shapes.values())))


def test_the_published_muse_assistant_has_the_tensors_of_its_transformers_class():
    config = transformers.MuseGlimmerAssistantConfig()  # its defaults are the published values
    with torch.device("meta"):
        theirs = shapes_of(transformers.MuseGlimmerAssistantModel(config))
    theirs["fc.weight"] = theirs.pop("encoder.fc.weight")
    theirs["hidden_norm.weight"] = theirs.pop("encoder.output_norm_enc.weight")
    ours = parse(config.to_dict(), MUSE_TARGET)
    assert Drafter(EagerOps(), ours).shapes() == theirs
    masks = [(each.causal, each.window) for each in ours.backbone.attention_layers]
    assert (masks, list(ours.taps), ours.head.logit_cap) == ([(False, 2048)] * 5, MUSE_TAPS, 20)


@pytest.mark.parametrize("key", ["rope_parameters", "rms_norm_eps", "sliding_window", "num_key_value_heads"])
def test_a_muse_assistant_has_the_defaults_of_its_transformers_class(key):
    config = transformers.MuseGlimmerAssistantConfig().to_dict()
    assert parse(config | {key: None}, MUSE_TARGET) == parse(config, MUSE_TARGET)


def test_the_published_speculators_config_counts_layers_from_one():
    layers = stack(2048, 6144, [SLIDING] * 5, 1e6, 4, model_type="llama", sliding_window=2048, vocab_size=151936)
    config = {"speculators_model_type": "dflash", "transformer_layer_config": layers, "draft_vocab_size": 32000}
    config |= {"aux_hidden_state_layer_ids": [1, 12, 23, 34, 45], "mask_token_id": 151669, "target_hidden_size": None}
    same = native(layers | {"model_type": "qwen3"}, 151936, 48, 8, 151669, [0, 11, 22, 33, 44])
    assert parse(config, {"num_hidden_layers": 48}) == parse(same)
    assert Drafter(EagerOps(), parse(same)).shapes()["layers.4.self_attn.k_norm.weight"] == (128,)


def lattice(folder, model_folder, target, text):
    files = DrafterFiles(folder, Fields.read(model_folder / "config.json"))
    proposer = LoadedDrafter(files, target).proposer(as_published=True)
    return proposer.lattice([primed(target, proposer, text)])


def test_a_muse_assistant_drafts_what_its_transformers_class_does(saved, load, tmp_path):
    model, folder = saved("muse")
    sizes = {key: value for key, value in tiny.SIZES.items() if key != "vocab_size"} | {"num_hidden_layers": 2}
    own = {"head_dim": 16, "block_size": 5, "mask_token_id": 259, "target_layer_ids": [0, 2], "sliding_window": 64}
    assistant = transformers.MuseGlimmerAssistantModel(transformers.MuseGlimmerAssistantConfig(**sizes, **own))
    for parameter in assistant.eval().requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    assistant.save_pretrained(tmp_path)

    text = torch.randint(tiny.VOCAB, (20,)).tolist()
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    block = model.get_input_embeddings().weight[torch.tensor([[text[-1], 259, 259, 259, 259]])]
    hidden = assistant(block, torch.cat([states[1], states[3]], -1), use_cache=False).last_hidden_state
    logits, candidates = (4 * torch.tanh(model.lm_head(hidden[:, 1:]) * 0.7 / 4)).topk(16)
    for kernels in (tiny.NATIVE[0], "transformers"):
        ours = lattice(tmp_path, folder, load(folder, kernels), text)
        assert_close((ours.candidates, ours.scores[:, :, 0]), (candidates, logits), rtol=1e-4, atol=1e-4)
    refused("is a drafter", tmp_path)


def test_a_dflash2_drafter_for_muse_reads_the_bare_embedding_and_caps_its_own_logits(saved, load, tmp_path):
    model, folder = saved("muse")
    tiny.save_drafter(tmp_path, tiny.drafter_config(own={"output_multiplier": 0.7, "final_logit_softcapping": 4.0}))
    text = torch.randint(tiny.VOCAB, (20,)).tolist()
    logits, path, _ = authors_block(authors.load(tmp_path), model, text)
    target = load(folder)
    proposer = LoadedDrafter(DrafterFiles(tmp_path), target).proposer(as_published=True)
    request = primed(target, proposer, text)
    assert torch.equal(proposer.lattice([request]).candidates[0], logits.topk(16).indices)
    assert list(proposer.propose([request])[0].tokens) == path.tolist()


@pytest.mark.parametrize(
    ("model_type", "stated", "scale"),
    [
        ("gemma4_text", {}, tiny.HIDDEN**0.5),
        ("gemma4_text", {"input_embedding_scale": 1.0}, 1),
        ("gemma4_text", {"dflash2": {"format_version": 1}}, 1),
        ("gpt_oss", {}, 1),
    ],
)
def test_a_published_gemma_drafter_sees_embeddings_with_gemmas_scale(tmp_path, model_type, stated, scale):
    tiny.save_drafter(tmp_path, tiny.drafter_config(**stated))
    target = Fields({"text_config": {"model_type": model_type}}, "config.json")
    assert DrafterFiles(tmp_path, target).config.embedding_scale == scale


def as_speculators(source, folder, tensors=(), **changes):
    config = json.loads((source / "config.json").read_text())
    own = config.pop("dflash_config")
    second = config.pop("architectures") == ["DFlash2DraftModel"]
    own["aux_hidden_state_layer_ids"] = [tap + 1 for tap in own.pop("target_layer_ids")]
    layers = {k: v for k, v in config.items() if k not in ("num_target_layers", "use_sliding_window", "is_causal")}
    own |= {"speculators_model_type": "dflash2" if second else "dflash", "draft_vocab_size": tiny.VOCAB}
    folder.mkdir()
    own["transformer_layer_config"] = layers | {"model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(own | changes))
    save_file(load_file(source / "model.safetensors") | dict(tensors), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("second", "non_causal", "is_causal"),
    [(False, None, None), (False, True, False), (True, None, False), (True, False, None)],
)
def test_one_drafter_gives_one_lattice_in_the_speculators_layout(
    saved, target, tmp_path, second, non_causal, is_causal
):
    config = tiny.drafter_config(second=second, layer_types=[SLIDING, FULL], is_causal=is_causal, **WINDOW)
    source = tiny.save_drafter(tmp_path / "source", config)
    text = torch.randint(tiny.VOCAB, (20,)).tolist()
    frozen = {"embed_tokens.weight": saved("llama")[0].get_input_embeddings().weight}
    other = as_speculators(source, tmp_path / "other", frozen, sliding_window_non_causal=non_causal)
    assert_close(*(lattice(folder, saved("llama")[1], target, text) for folder in (source, other)), rtol=0, atol=0)


@pytest.fixture
def reduced(saved, tmp_path):
    """A DFlash drafter, the tokens that its speculators form keeps, and that form."""
    source = tiny.save_drafter(tmp_path / "source", tiny.drafter_config(second=False))
    kept = torch.randperm(tiny.VOCAB)[:70].sort().values
    tensors = {
        "lm_head.weight": saved("llama")[0].lm_head.weight[kept],
        "d2t": kept - torch.arange(70),
        "t2d": torch.isin(torch.arange(tiny.VOCAB), kept),
    }
    return source, kept, as_speculators(source, tmp_path / "reduced", tensors, draft_vocab_size=70)


def test_a_reduced_vocabulary_drafts_the_targets_token_ids(saved, target, reduced, tmp_path, capsys):
    (model, folder) = saved("llama")
    (source, kept, drafter) = reduced
    text = list(range(30, 50))
    logits, rows = authors_block(authors.load(source), model, text)[0][:, kept].topk(16)
    ours = lattice(drafter, folder, target, text)
    assert_close((ours.candidates[0], ours.scores[0, :, 0]), (kept[rows], logits), rtol=1e-4, atol=1e-4)
    for params in (SamplingParams(12), SamplingParams(12, 1.0, seed=1)):
        replies = [LLM(folder, drafter, strategy=each).generate(text, params) for each in ("auto", "chain", "plain")]
        assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids
    assert main(["export", "--model", str(folder), "--draft", str(drafter), "--out", str(tmp_path / "out")]) == 1
    assert "`draft_vocab_size` of 70" in capsys.readouterr().err


def test_training_continues_a_reduced_drafter_on_the_whole_vocabulary(saved, reduced, tmp_path):
    model = str(saved("llama")[1])
    prompts = tmp_path / "prompts.txt"
    out = tmp_path / "trained"
    prompts.write_text("\n".join(f"Prompt {i}" for i in range(30)))
    train(TrainSettings(model, (str(prompts),), tokens=20, reply_tokens=6, init=str(reduced[2])), out)
    files = DrafterFiles(out)
    assert (files.reduced_vocabulary, files.config.taps) == (None, (0, 2))
    assert_close(files.read("fc.weight"), DrafterFiles(reduced[0]).read("fc.weight"), rtol=0, atol=0.05)
    assert main(["export", "--draft", str(out), "--out", str(tmp_path / "exported")]) == 0


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"sample_from_anchor": True}, len, "sample_from_anchor.* not implemented"),
        ({"target_hidden_size": 96}, len, "target_hidden_size.* not implemented"),
        ({"speculators_model_type": "eagle3"}, len, "speculators_model_type.*eagle3"),
        ({"aux_hidden_state_layer_ids": [0, 2]}, len, "aux_hidden_state_layer_ids.* counted from 1"),
        ({"draft_vocab_size": 300}, len, "draft_vocab_size.* from 16 to 260"),
        ({}, lambda t: t.pop("lm_head.weight"), "missing: lm_head.weight"),
        ({}, lambda t: t.pop("d2t"), "need a `d2t`"),
        ({}, lambda t: t["d2t"].add_(200), "`d2t` must give .* below 260"),
    ],
)
def test_a_speculators_drafter_that_is_wrong_names_its_field(saved, reduced, settings, change, message):
    tiny.edit_json(reduced[2] / "config.json", **settings)
    tiny.edit_tensors(reduced[2] / "model.safetensors", change)
    refused(message, saved("llama")[1], reduced[2])


@pytest.fixture
def hub(monkeypatch):
    """Folders by hub name, and each download's file patterns."""
    folders = {}
    asked = []

    def download(name, *, allow_patterns, **_):
        asked.append(allow_patterns)
        if name not in folders:
            raise ConnectionError("no route")
        return folders[name]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    return folders, asked


def test_a_model_finds_its_published_drafter_by_its_hub_name_or_its_folders(hub, model_folder, drafter_folder, caplog):
    hub[0].update({"Qwen/Qwen3.8-27B": model_folder, "z-lab/Qwen3.8-27B-DFlash2": drafter_folder})
    copy = shutil.copytree(model_folder, model_folder.with_name("qwen3.8-27b"))
    for model in ("Qwen/Qwen3.8-27B", copy):
        assert LLM(model, strategy="chain")._loaded.plan.draft_name == "z-lab/Qwen3.8-27B-DFlash2"
    assert not caplog.messages


@pytest.mark.parametrize("cause", ["no route", "made for another model"])
def test_a_published_drafter_that_cannot_be_used_leaves_lookup(hub, model_folder, tmp_path, caplog, cause):
    hub[0]["Qwen/Qwen3-4B"] = model_folder
    if cause != "no route":
        hub[0]["z-lab/Qwen3-4B-DFlash-b16"] = tiny.save_drafter(tmp_path / "other", tiny.drafter_config(vocab_size=300))
    assert len(LLM("Qwen/Qwen3-4B").generate("Hi", SamplingParams(3)).token_ids) == 3
    assert "z-lab/Qwen3-4B-DFlash-b16 is not used" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize("name", ["Muse-Glimmer-30B-DFlash2", "muse-glimmer-30b-assistant"])
@pytest.mark.parametrize("compact", [False, True])
def test_an_export_finds_the_target_of_a_copy_and_fetches_weights_only_to_read_them(
    hub, model_folder, tmp_path, capsys, name, compact
):
    hub[0]["meta-models/Muse-Glimmer-30B"] = model_folder
    copy = tiny.save_drafter(tmp_path / name, tiny.drafter_config(own={"selector_top_k": 4}))
    if compact:
        tiny.make_compact(copy)
    assert main(["export", "--draft", str(copy), "--out", str(tmp_path / "out")]) == 0
    assert any("*.safetensors" in patterns for patterns in hub[1]) == compact
    explained = "TARGET_FOLDER stands for the folder that `hf download meta-models/Muse-Glimmer-30B` prints"
    assert (explained in capsys.readouterr().out) != compact
    assert explained in (tmp_path / "out" / "README.md").read_text()


def test_a_drafter_comes_from_the_hub_with_its_card(hub, model_folder, drafter_folder):
    hub[0]["me/drafter"] = drafter_folder
    LLM(model_folder, "me/drafter")
    assert "README.md" in hub[1][-1]


@pytest.fixture
def container(tmp_path, monkeypatch):
    """The file that holds this process's memory limit."""
    monkeypatch.setattr(system, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    return tmp_path / "memory.max"


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_what_will_not_fit_is_refused_with_the_figures(model_folder, drafter_folder, container, backend):
    model, drafter = ((folder / "model.safetensors").stat().st_size for folder in (model_folder, drafter_folder))
    container.write_text(f"{model - 1000}\n")
    refused(
        f"need {model / 1e9:.3g} GB, and the cpu device has {(model - 1000) / 1e9:.3g} GB",
        model_folder,
        backend=backend,
    )
    container.write_text(f"{model + 1000}\n")
    refused(f"its drafter's {drafter / 1e9:.3g} GB.*strategy lookup", model_folder, drafter_folder, backend=backend)
    container.write_text("max\n")
    assert LLM(model_folder, drafter_folder, backend=backend)._loaded.drafter


@pytest.mark.parametrize("cached_config", [False, True])
def test_a_model_that_will_not_fit_is_not_downloaded(hub, container, tmp_path, monkeypatch, cached_config):
    if cached_config:
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(tmp_path / "config.json"))
    (tmp_path / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 55600000000}}')
    container.write_text("2000000000")
    hub[0]["Qwen/Qwen3.8-27B"] = tmp_path
    refused("need 55.6 GB, and the cpu device has 2 GB", "Qwen/Qwen3.8-27B")
    assert hub[1] == [["config.json", "model.safetensors.index.json"]]


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_XL", "Qwen/Qwen3.8-27B"),
        ("/models/Qwen3.8-27B-UD-IQ4_XS-00001-of-00002.gguf", "Qwen/Qwen3.8-27B"),
        ("Qwen/Qwen3.8-27B-FP8", "Qwen/Qwen3.8-27B"),
        ("someone/Qwen3.8-27B-AWQ-INT4", "Qwen/Qwen3.8-27B"),
        ("mlx-community/Qwen3-4B-4bit", "Qwen/Qwen3-4B"),
        ("bartowski/Qwen_Qwen3-4B-GGUF", "Qwen/Qwen3-4B"),
        ("Qwen3 8B", "Qwen/Qwen3-8B"),
        ("Qwen3-8B.i1-Q5_K_M.gguf", "Qwen/Qwen3-8B"),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "meta-llama/Llama-3.1-8B-Instruct"),
        ("unsloth/gpt-oss-20b-BF16", "openai/gpt-oss-20b"),
        ("RedHatAI/gemma-4-31b-it-FP8-dynamic", "google/gemma-4-31B-it"),
        ("google/gemma-4-31B", None),
        ("muse-glimmer-30B-kquant-17gb.gguf", "meta-models/Muse-Glimmer-30B"),
        ("Qwen3-4B-Base-GGUF", None),
        ("Qwen3-4B-Instruct-2507-Q4_K_M.gguf", None),
        ("Tiny-Qwen3-4B-GGUF", None),
    ],
)
def test_the_name_of_a_quantised_copy_leads_to_the_drafter_of_its_original(name, original):
    assert published_drafter(name) == (original and DRAFTERS[original])


def test_a_drafter_tells_whether_it_was_trained_with_thinking_off(hub, model_folder, drafter_folder):
    def without_thinking(draft):
        return ModelFiles(model_folder, draft, drafting=True).drafter_trained_without_thinking

    hub[0]["z-lab/Qwen3-4B-DFlash-b16"] = drafter_folder
    assert without_thinking("z-lab/Qwen3-4B-DFlash-b16")
    assert not without_thinking(drafter_folder)
    assert not without_thinking(None)
    target = {"name": "it", "tokenizer": Tokenizer(model_folder).fingerprint(), "weights": ""}
    for effort in ("none", "high", None):
        tiny.edit_json(drafter_folder / "config.json", dflash2={"target": target | {"reasoning_effort": effort}})
        assert without_thinking(drafter_folder) == (effort == "none")
