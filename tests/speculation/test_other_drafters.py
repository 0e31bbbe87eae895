"""Domino, DSpine and other makers' DFlash layouts, against SpecForge's class or their formulas in plain torch."""

import importlib
import importlib.util
import json
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import tiny
from helpers.drafting import block_proposer, primed
from helpers.loading import refused
from helpers.published import FULL, SLIDING, native, parse, stack
from helpers.requests import text
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from dflash2 import LLM, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.cli import main
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.fields import Fields

KERNELS = [tiny.NATIVE[0], "torch"]
HIDDEN = tiny.HIDDEN
BRIDGE = "selected_prefix_bridge."
DSPINE = {
    "draft_block_causal": True,
    "selected_prefix_code_bridge": {"code_size": 20, "eps": 1e-6, "kappa": 10.0, "rank": 12},
    "selected_prefix_decode_mode": "serial",
    "selected_prefix_feature_layers": [1, 2],
    "selected_prefix_last_write_refine": {"head_topk": 16, "kind": "exact_sender", "version": 1, "weight": 1.0},
    "selected_prefix_terminal": False,
}
MIMO = {"use_swa": True, "swa_window_size": 7, "attention_value_scale": 0.612, "attention_sink_bias": True}
LAGUNA = {"architectures": ["DFlashLagunaForCausalLM"], "model_type": "laguna", "gating": "per-head"}
# Each kind's `dflash_config` and top-level keys, and how `reference_states` runs it.
KINDS = {
    "jetspec": ({"causal_head": True}, {}, {"causal": True}),
    "mimo": (MIMO, {"partial_rotary_factor": 0.5}, {"window": 7, "value_scale": 0.612, "rotated": 8}),
    "laguna": (
        {"causal": True},
        LAGUNA | {"layer_types": [SLIDING] * 2, "sliding_window": 7, "draft_vocab_size": tiny.VOCAB},
        {"causal": True, "window": 7},
    ),
    "nemotron": ({"causal": False}, {"has_embed_tokens": True, "has_lm_head": False, "num_target_layers": None}, {}),
    "dspine": (DSPINE, {}, {"causal": True}),
}


def save_kind(folder, kind):
    """A plain DFlash drafter's tensors, and what its makers add to them."""
    own, top, _ = KINDS[kind]
    tensors = load_file(tiny.save_drafter(folder, tiny.drafter_config(second=False)) / "model.safetensors")
    added = {}
    for layer in ("layers.0.self_attn.", "layers.1.self_attn."):
        if kind == "laguna":
            tensors[f"{layer}qkv_proj.weight"] = torch.cat([tensors.pop(f"{layer}{x}_proj.weight") for x in "qkv"])
            added[f"{layer}g_proj.weight"] = (6, HIDDEN)
        elif kind == "mimo":
            added[f"{layer}attention_sink_bias"] = (6,)
    if kind == "laguna":
        added |= {f"aux_hidden_norms.{tap}.weight": (HIDDEN,) for tap in range(2)}
    elif kind == "nemotron":
        added["embed_tokens.weight"] = (tiny.VOCAB, HIDDEN)
    elif kind == "mimo":
        torch.save({"mask_token_id": 259, "embedding": torch.randn(1, HIDDEN).bfloat16()}, folder / "mask_embedding.pt")
    elif kind == "dspine":
        shapes = {"codebook": (tiny.VOCAB, 20), "early_read_weights": (1, 20, HIDDEN), "read_weight": (20, HIDDEN)}
        shapes |= {"feature_write_weights": (2, HIDDEN, 12), "gate.bias": (12,), "out.weight": (HIDDEN, 12)}
        shapes |= {f"{name}.weight": (12, 20) for name in ("gate", "predecessor_gate", "prev")}
        added = {BRIDGE + name: shape for name, shape in (shapes | {"independent_write_version": ()}).items()}
    tensors |= {name: (torch.randn(shape) * 0.3 + (len(shape) == 1)).bfloat16() for name, shape in added.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(tiny.drafter_config(second=False, own=own, **top)))
    return folder


def save_domino(folder, **own):
    own = {"projector_type": "domino", "emb_dim": 12, "gru_hidden_dim": 20} | own
    config = tiny.drafter_config(second=False, own=own, layer_types=[FULL] * 2, block_size=5)
    with specforge():
        module = importlib.import_module("specforge.modeling.draft.domino")
        theirs = module.DominoDraftModel(transformers.Qwen3Config(**config, attn_implementation="eager"))
    for parameter in theirs.requires_grad_(False).parameters():
        parameter.copy_(torch.randn_like(parameter) * 0.3 + (parameter.ndim == 1))
    folder.mkdir()
    save_file(theirs.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return theirs


def specforge():
    """Its packages import a GPU stack, so empty ones stand in for them."""
    (root,) = importlib.util.find_spec("specforge").submodule_search_locations
    modules = {"specforge.utils": types.SimpleNamespace(get_device_type=lambda: "cpu")}
    for name in ("", ".modeling", ".modeling.draft"):
        modules[f"specforge{name}"] = package = types.ModuleType(f"specforge{name}")
        package.__path__ = [root + name.replace(".", "/")]
    return mock.patch.dict(sys.modules, modules)


def taps_of(model, tokens):
    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return [states[1][0], states[3][0]]


def norm(x, weight):
    return F.rms_norm(x, [x.shape[-1]], weight, 1e-6)


def message(w, layer, x, sender):
    """DSpine: row `x` with the message from the code `sender`, and its own code."""
    rms = x.square().mean().sqrt()
    read = w[f"{BRIDGE}read_weight"] if layer else w[f"{BRIDGE}early_read_weights"][0]
    code = 20**0.5 * F.normalize(read @ x / rms, dim=0)
    gate = w[f"{BRIDGE}gate.weight"] @ code + w[f"{BRIDGE}predecessor_gate.weight"] @ sender + w[f"{BRIDGE}gate.bias"]
    write = w[f"{BRIDGE}feature_write_weights"][layer] @ (gate.sigmoid() * (w[f"{BRIDGE}prev.weight"] @ sender))
    return x + rms * write, code


def with_messages(w, layer, x, anchor):
    rows, sender = [x[0]], 20**0.5 * w[f"{BRIDGE}codebook"][anchor]
    for row in x[1:]:
        row, sender = message(w, layer, row, sender)
        rows.append(row)
    return torch.stack(rows)


def reference_states(folder, model, tokens, causal=False, window=999, value_scale=1, rotated=16):
    """The weights, and the last layer's output."""
    w = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    taps = taps_of(model, tokens)
    if laguna := "aux_hidden_norms.0.weight" in w:
        taps = [norm(tap, w[f"aux_hidden_norms.{i}.weight"]) for i, tap in enumerate(taps)]
    context = norm(torch.cat(taps, -1) @ w["fc.weight"].T, w["hidden_norm.weight"])
    x = w.get("embed_tokens.weight", model.get_input_embeddings().weight)[[tokens[-1], *[259] * 4]]
    if (folder / "mask_embedding.pt").exists():
        x[1:] = torch.load(folder / "mask_embedding.pt")["embedding"]
    positions = torch.arange(len(tokens) + 4)
    angles = (positions[:, None] * 50000.0 ** (-torch.arange(0, rotated, 2) / rotated))[:, None]
    distance = positions[-5:, None] - positions
    hidden = (distance.abs() >= window) | (causal & (distance < 0))

    def rotate(heads):
        a, b, rest = heads.split([rotated // 2, rotated // 2, 16 - rotated], -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)

    for layer in range(2):
        if layer and f"{BRIDGE}codebook" in w:
            x = with_messages(w, 0, x, tokens[-1])
        own = {name.split(".", 2)[2].removesuffix(".weight"): w[name] for name in w if f"layers.{layer}." in name}
        normed = norm(x, own["input_layernorm"])
        rows = torch.cat([norm(context, own["input_layernorm"]) if laguna else context, normed])
        qkv = own["self_attn.qkv_proj"] if laguna else torch.cat([own[f"self_attn.{each}_proj"] for each in "qkv"])
        q, k, v = (rows @ qkv.T).unflatten(1, (10, 16)).split([6, 2, 2], 1)
        q, k = rotate(norm(q, own["self_attn.q_norm"]))[-5:], rotate(norm(k, own["self_attn.k_norm"]))
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)).masked_fill(hidden, -torch.inf) / 4
        sinks = own.get("self_attn.attention_sink_bias", torch.full([6], -torch.inf))
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, 5, 1)], -1).softmax(-1)[..., :-1]
        out = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(3, 1) * value_scale)
        if laguna:
            out = out * F.softplus(normed @ own["self_attn.g_proj"].T)[..., None]
        x = x + out.flatten(1) @ own["self_attn.o_proj"].T
        normed = norm(x, own["post_attention_layernorm"])
        x = x + (F.silu(normed @ own["mlp.gate_proj"].T) * (normed @ own["mlp.up_proj"].T)) @ own["mlp.down_proj"].T
    return w, x


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_a_layout_scores_its_candidates_as_its_formulas_do(saved, load, tmp_path, kernels, kind):
    model, folder = saved("qwen2")
    target = load(folder, kernels)
    drafter = save_kind(tmp_path / "drafter", kind)
    proposer = LoadedDrafter(DrafterFiles(drafter, Fields.read(folder / "config.json")), target).proposer(
        as_published=True
    )
    requests = [primed(target, proposer, text(length, length)) for length in (3, 20)]
    for request, own in zip(requests, proposer.candidates(requests), strict=True):
        tokens = request.tokens
        w, x = reference_states(drafter, model, tokens, **KINDS[kind][2])
        written = with_messages(w, 1, x, tokens[-1]) if kind == "dspine" else x
        logits = model.lm_head(norm(written[1:], w["norm.weight"]))
        candidates = torch.from_numpy(own.tokens)
        assert_close(logits.gather(1, candidates), logits.topk(16).values, rtol=2e-3, atol=2e-3)
        expected = logits.gather(1, candidates)[:, None].repeat(1, 16, 1)
        if kind == "dspine":
            for depth, senders in enumerate([tokens[-1:] * 16, *candidates[:-1]]):
                rows = [message(w, 1, x[depth + 1], 20**0.5 * w[f"{BRIDGE}codebook"][each])[0] for each in senders]
                expected[depth] = model.lm_head(norm(torch.stack(rows), w["norm.weight"]))[:, candidates[depth]]
        assert_close(torch.from_numpy(own.scores), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("own", [{"shift_label": True, "pure_draft_prefix_len": 1}, {}, {"pure_draft_prefix_len": 2}])
@torch.inference_mode()
def test_domino_scores_its_top_path_as_specforge_does(saved, load, tmp_path, kernels, own):
    model, folder = saved("qwen2")
    theirs = save_domino(tmp_path / "domino", **own)
    proposer = block_proposer(tmp_path / "domino", target := load(folder, kernels))
    requests = [primed(target, proposer, text(length, length)) for length in (3, 20)]
    embed = model.get_input_embeddings()
    for request, ours in zip(requests, proposer.candidates(requests), strict=True):
        tokens, drafts = request.tokens, ours.chain(request).tokens
        hidden = theirs(
            target_hidden=torch.cat(taps_of(model, tokens), -1)[None],
            noise_embedding=embed(torch.tensor([[tokens[-1], *[259] * 4]])),
            position_ids=torch.arange(len(tokens) + 4)[None],
        )[None]
        before = embed(torch.tensor([[[tokens[-1], *drafts[:4]]]]))
        logits = theirs.apply_logits_head(model.lm_head(hidden), prev_token_embeddings=before, hidden_states=hidden)
        logits = logits[0, 0, 0 if own.get("shift_label") else 1 :]
        assert drafts == logits.argmax(-1).tolist()
        assert_close(torch.from_numpy(ours.scores[:, 0]), logits.topk(16).values, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", [*KINDS, "domino"])
def test_each_drafts_chains_and_trees_beside_either_backend_and_is_analysed(saved, tmp_path, caplog, kind):
    folder, drafter = saved("qwen2")[1], tmp_path / "drafter"
    save_domino(drafter, shift_label=True) if kind == "domino" else save_kind(drafter, kind)
    for params, options in [
        (SamplingParams(12), {"strategy": "tree", "width": 9}),
        (SamplingParams(12, 0.9, seed=1), {"strategy": "chain", "backend": "transformers"}),
    ]:
        reply = LLM(folder, drafter, **options).generate(text(9), params)
        assert reply.token_ids == LLM(folder, strategy="plain").generate(text(9), params).token_ids
    assert "not finite" not in caplog.text
    (tmp_path / "prompts.txt").write_text("One\nTwo")
    prompts = ["--dataset", str(tmp_path / "prompts.txt"), "--max-tokens", "8", "--out", str(tmp_path / "report")]
    assert main(["analyze", "--model", str(folder), "--draft", str(drafter), *prompts]) == 0
    assert json.loads((tmp_path / "report.json").read_text())["overall"]["perfect"] >= 1


@pytest.mark.parametrize(("kind", "part"), [("mimo", "own embeddings"), ("laguna", "each tap"), ("dspine", "DSpine")])
def test_training_and_export_name_the_part_that_they_lack(saved, tmp_path, capsys, kind, part):
    model, drafter = str(saved("qwen2")[1]), str(save_kind(tmp_path / "drafter", kind))
    for command, option in (("train", "--init"), ("export", "--draft")):
        assert main([command, "--model", model, option, drafter, "--out", str(tmp_path / command)]) == 1
        assert part in capsys.readouterr().err


def test_a_mask_embedding_is_never_unpickled_and_a_dspine_with_other_maths_is_refused(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    folder, drafter = saved("qwen2")[1], save_kind(tmp_path / "mimo", "mimo")
    torch.save({"embedding": torch.ones(HIDDEN), "more": Marker()}, drafter / "mask_embedding.pt")
    assert LLM(folder, drafter)._loaded.drafter.model.mask_embedding.tolist() == [1] * HIDDEN
    assert not (tmp_path / "unpickled").exists()
    torch.save(torch.ones(HIDDEN + 1), drafter / "mask_embedding.pt")
    refused(f"one tensor, of {HIDDEN} floats", folder, drafter)
    tiny.edit_json(save_kind(tmp_path / "dspine", "dspine") / "config.json", selected_prefix_terminal_residual_rank=64)
    refused("terminal_residual_rank.* not implemented", folder, tmp_path / "dspine")


def published(layers, *sizes, own, **top):
    config = native(layers, *sizes)
    parsed = parse(config | top | {"dflash_config": config["dflash_config"] | own})
    return parsed, Drafter(EagerOps(), parsed).shapes()


def test_the_published_configs_give_the_published_sizes():
    count = lambda shapes, prefix="": sum(torch.Size(shapes[k]).numel() for k in shapes if k.startswith(prefix))  # noqa: E731
    own = {"projector_type": "domino", "gru_hidden_dim": 1024, "emb_dim": 256, "shift_label": True}
    config, shapes = published(stack(4096, 12288, [FULL] * 5, 1e6), 151936, 36, 16, 151669, [1, 9, 17, 25, 33], own=own)
    assert (config.drafts, round(count(shapes, "domino") / 1e6, 1)) == (16, 55.9)

    own = DSPINE | {"selected_prefix_code_bridge": {"code_size": 1024, "rank": 512}}
    own["selected_prefix_feature_layers"] = [1, 2, 3, 4, 5]
    layers = stack(5120, 17408, [SLIDING] * 5, 1e7, sliding_window=8192, draft_vocab_size=248320)
    config, shapes = published(layers, 248320, 64, 16, 248070, [1, 16, 31, 46, 61], own=own)
    assert (config.architecture, config.attention.causal, round(2 * count(shapes) / 1e9, 2)) == ("dspine", True, 4.05)

    layers = stack(2048, 8192, [SLIDING] * 5, 5e5, sliding_window=512, num_attention_heads=64)
    config, shapes = published(layers, 100352, 40, 16, 12, [1, 13, 25, 33, 39], own={"causal": True}, **LAGUNA)
    assert shapes["layers.0.self_attn.gate_proj.weight"] == (64, 2048)
    assert len(shapes) - 2 * 5 + 4 == 58  # a checkpoint joins each layer's three projections, and splits the five norms

    layers = stack(6144, 16384, [FULL] * 5, 1e4, num_attention_heads=128, partial_rotary_factor=0.5, v_head_dim=128)
    config, _ = published(layers, 152064, 70, 8, 151669, [0, 15, 31, 47, 69], own=MIMO | {"swa_window_size": 1024})
    assert (config.window, config.attention.causal, config.attention.rope.channels) == (1024, False, 64)

    yarn = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192, "rope_theta": 10000}
    layers = stack(2688, 6144, [FULL] * 6, 1e4, 2, rope_parameters=yarn, has_embed_tokens=True, has_lm_head=False)
    own = {"causal": False, "use_swa": False, "attention_sink_bias": False, "sample_from_anchor": False}
    _, shapes = published(layers, 131072, 52, 8, 990, [1, 5, 19, 29, 41, 51], own=own)
    assert shapes["embed_tokens.weight"] == (131072, 2688)


_LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 6}
_ROUTED = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
ON_TRANSFORMERS = {
    "mimo_v2_flash": _ROUTED | {"head_dim": 24, "v_head_dim": 16, "sliding_window": 6, "num_key_value_heads": 1},
    "deepseek_v3": _ROUTED | _LATENT | {"q_lora_rank": 16, "n_group": 1, "topk_group": 1},  # Kimi K2's language model
    "kimi_linear": _ROUTED
    | _LATENT
    | {"num_local_experts": 4, "linear_head_dim": 8, "linear_num_heads": 2}
    | {"layer_types": ["linear_attention", "full_attention"] * 2},
}


@pytest.mark.parametrize("family", ON_TRANSFORMERS)
def test_mimos_layout_drafts_beside_the_targets_that_run_on_transformers(tmp_path, family):
    model = tiny.random_model(family, n_routed_experts=4, **ON_TRANSFORMERS[family])
    folder = tiny.save_model(tmp_path / "model", model)
    drafter = save_kind(tmp_path / "drafter", "mimo")
    llm = LLM(folder, drafter, strategy="chain")
    expected = model.generate(torch.tensor([text(9)]), max_new_tokens=10, do_sample=False, eos_token_id=None)
    assert llm.generate(text(9), SamplingParams(10)).token_ids == expected[0, 9:].tolist()
    proposer = llm._loaded.drafter.proposer(as_published=True)
    request = primed(llm._loaded.target, proposer, text(12))
    w, x = reference_states(drafter, model, request.tokens, **KINDS["mimo"][2])
    best = model.lm_head(norm(x[1:], w["norm.weight"])).topk(16).values
    assert_close(torch.from_numpy(proposer.candidates([request])[0].scores[:, 0]), best, rtol=0.02, atol=0.02)
