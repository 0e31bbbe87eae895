"""DSpark and the MTP head, against their formulas worked out with other people's layers."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import authors, tiny
from helpers.drafting import block_proposer, primed, prune_tiny_heads, without_int8
from helpers.loading import refused
from helpers.mtp import draw, save_with_mtp
from helpers.published import FULL, native, parse, stack
from helpers.requests import answer, text
from helpers.scripted import run_all, tokens_of
from helpers.serving import HI, serving
from helpers.training import train
from safetensors.torch import load_file

from dflash2 import LLM, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.cli import main
from dflash2.config.training import DrafterSizes
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.engine.sampler import Sampler
from dflash2.loader.drafter import LoadedDrafter, LoadedMtp
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.mtp_files import MtpFiles
from dflash2.speculation.drafter.network import Drafter
from dflash2.speculation.policy.auto import AutoProposer
from dflash2.speculation.tree.proposer import Sources

BEST = tiny.BEST
SAMPLED = SamplingParams(30, 0.9, seed=3)


def dspark_config(**own):
    own = {"markov_rank": 12, "projector_type": "dspark"} | own
    return tiny.drafter_config(second=False, own=own, architectures=["DSparkDraftModel"])


def requests_for(target, proposer, lengths):
    """The last one samples."""
    requests = [primed(target, proposer, text(length, length), chunk=max(7, length - 20)) for length in lengths]
    requests[-1].sampler = Sampler(SAMPLED, (), tiny.VOCAB)
    return requests


@torch.inference_mode()
def dspark_drafts(folder, model, request, first_row, kept=slice(None)):
    """The backbone is the authors' DFlash. The logits of draft t are z + W2 W1[the token before]."""
    tensors = load_file(folder / "model.safetensors")
    backbone = folder.with_name("backbone")
    w1, w2 = (tensors[f"markov_head.markov_w{i}.weight"].float() for i in (1, 2))
    tiny.save_drafter(backbone, tiny.drafter_config(second=False))
    tiny.edit_tensors(backbone / "model.safetensors", lambda own: own.update({name: tensors[name] for name in own}))
    theirs = authors.load(backbone)
    tokens = request.tokens
    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    hidden = theirs(
        target_hidden=authors.reference.extract_context_feature(states, theirs.target_layer_ids),
        noise_embedding=model.get_input_embeddings().weight[torch.tensor([[tokens[-1], *[259] * 4]])],
        position_ids=torch.arange(len(tokens) + 4)[None],
    )
    drafts = tokens[-1:]
    for depth, z in enumerate(model.lm_head(hidden[0, first_row:])):
        logits = torch.full_like(z, -torch.inf)
        logits[kept] = z[kept] + w2 @ w1[drafts[-1]]
        drafts.append(draw(request, depth, logits))
    return drafts[1:]


def save_dspark(folder, **own):
    tiny.save_drafter(folder, dspark_config(**own))
    tiny.edit_tensors(folder / "model.safetensors", lambda t: t["markov_head.markov_w1.weight"].mul_(8))
    return folder


@pytest.mark.parametrize("kernels", [BEST, "torch"])
@pytest.mark.parametrize(("own", "first_row"), [({}, 0), ({"sample_from_anchor": False}, 1)])
def test_dspark_drafts_what_its_formula_gives(saved, load, tmp_path, kernels, own, first_row):
    (model, folder) = saved("qwen2")
    drafter = save_dspark(tmp_path / "dspark", **own)
    proposer = block_proposer(drafter, target := load(folder, kernels))
    requests = requests_for(target, proposer, (2, 30, 25))
    for request, draft in zip(requests, proposer.propose(requests), strict=True):
        assert draft.tokens == dspark_drafts(drafter, model, request, first_row)
        assert len(draft.tokens) == 5 - first_row


def test_a_speculators_dspark_keeps_the_dflash_anchor_and_may_score_fewer_tokens(saved, load, tmp_path):
    (model, folder) = saved("qwen2")
    kept = torch.randperm(tiny.VOCAB)[:70].sort().values
    drafter = save_dspark(tmp_path / "dspark", draft_vocab_size=70)
    layers = tiny.drafter_config()
    extras = {"lm_head.weight": model.lm_head.weight[kept], "d2t": kept - torch.arange(70)}
    tiny.edit_tensors(drafter / "model.safetensors", lambda t: t.update(extras, **{"confidence_head.proj.bias": kept}))
    config = {"speculators_model_type": "dspark", "aux_hidden_state_layer_ids": [1, 3], "draft_vocab_size": 70}
    config |= {"block_size": 5, "mask_token_id": 259, "markov_rank": 12}
    (drafter / "config.json").write_text(
        json.dumps(config | {"transformer_layer_config": layers | {"dflash_config": {}}})
    )
    llm = LLM(folder, drafter)
    proposer = llm._loaded.drafter.proposer(as_published=True)
    requests = requests_for(llm._loaded.target, proposer, (20, 21))
    for request, draft in zip(requests, proposer.propose(requests), strict=True):
        assert draft.tokens == dspark_drafts(drafter, model, request, 1, kept)


def test_the_published_dspark_has_the_published_size():
    config = native(stack(5120, 17408, [FULL] * 5, 1e7), 248320, 64, 7, 248070, [5, 19, 33, 47, 61])
    parsed = parse(config | {"architectures": ["DSparkDraftModel"], "markov_rank": 256})
    confidence_head = 5120 + 256 + 1
    assert sum(p.numel() for p in Drafter(EagerOps(), parsed).parameters()) + confidence_head == 1_857_358_337
    assert parsed.drafts == 7


def test_what_is_not_implemented_for_dspark_is_refused_by_name(saved, tmp_path, capsys):
    model = saved("llama")[1]
    drafter = save_dspark(tmp_path / "dspark")
    assert main(["export", "--model", str(model), "--draft", str(drafter), "--out", str(tmp_path / "out")]) == 1
    assert "DSpark" in capsys.readouterr().err
    tiny.edit_json(drafter / "config.json", markov_head_type="rnn")
    refused("markov_head_type.* not implemented", model, drafter)


@pytest.mark.parametrize("kind", ["dspark", "dflash", "domino"])
def test_a_baseline_is_trained_and_decodes_as_reported(settings, tmp_path, kind):
    settings = replace(settings, tokens=900, reuse=3, learning_rate=0.03, shape=DrafterSizes(kind))
    outcome = train(settings, tmp_path / "out")
    llm = LLM(settings.model, tmp_path / "out", strategy="chain")
    config = DrafterFiles(tmp_path / "out").config
    assert (config.drafts, config.architecture, config.convolution) == (7, kind, None)
    replies = llm.batch([each.messages for each in outcome.held_out], SamplingParams(20))
    measured = sum(reply.stats.acceptance_length for reply in replies) / len(replies)
    assert measured == pytest.approx(outcome.acceptance["after"], rel=0.05)
    assert measured > 2.2


@pytest.mark.parametrize("kernels", [BEST, "torch", "transformers"])
def test_mtp_drafts_what_its_formula_gives(saved, load, tmp_path, kernels):
    head = save_with_mtp(tmp_path, model := saved("qwen3.5")[0])
    assert len(head.state_dict()) == 15
    target = load(tmp_path, kernels)
    proposer = LoadedMtp(MtpFiles(tmp_path), target).proposer(as_published=True)
    requests = requests_for(target, proposer, (2, 130, 25))
    for request, draft in zip(requests, proposer.propose(requests), strict=True):
        assert draft.tokens == head.drafts(model, request, 7)


@pytest.mark.parametrize("kernels", [BEST, "torch"])
def test_mtp_drafts_through_a_pruned_head_unless_the_text_has_other_tokens(saved, load, tmp_path, monkeypatch, kernels):
    entries = prune_tiny_heads(monkeypatch)
    without_int8(monkeypatch)
    save_with_mtp(tmp_path, saved("qwen3.5")[0])
    target = load(tmp_path, kernels)
    mtp = LoadedMtp(MtpFiles(tmp_path), target)
    for tokens, scored in [
        ([*range(40), 200], entries),
        (list(range(100, 200)), set(range(tiny.VOCAB))),
    ]:
        pruned, full = (
            proposer.lattice([primed(target, proposer, tokens, chunk=200)]).candidates[0].tolist()
            for proposer in (mtp.proposer(as_published=False), mtp.proposer(as_published=True))
        )
        assert {token for candidates in pruned for token in candidates} <= scored
        assert scored.intersection(full[0][:12]) <= set(pruned[0])
    assert pruned == full[: len(pruned)]


@pytest.fixture
def with_mtp(tmp_path):
    """A model whose next token depends on the last alone, and an MTP head that passes that token straight on."""

    def pass_on(tensors):
        tensors["mtp.fc.weight"].copy_(torch.eye(tiny.HIDDEN, 2 * tiny.HIDDEN))
        for name in ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj", "pre_fc_norm_embedding"):
            tensors[f"mtp.{name}.weight"].mul_(0.003)
        tensors["mtp.norm.weight"].copy_(model.model.language_model.norm.weight)

    model = tiny.random_model("qwen3.5", tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            parameter.mul_(0.003)
    save_with_mtp(tmp_path / "model", model, pass_on)
    return tmp_path / "model"


@pytest.mark.parametrize("params", [SamplingParams(30), replace(SAMPLED, temperature=0.2)])
def test_the_baselines_give_plain_tokens_and_mtp_is_the_default(with_mtp, tmp_path, params):
    prompts = [text(3), text(120, 1)]
    plain = [reply.token_ids for reply in LLM(with_mtp, strategy="plain").batch(prompts, params)]
    for draft in (None, save_dspark(tmp_path / "dspark")):
        for options in ({"strategy": "chain"}, {"strategy": "tree", "width": 6}, {}):
            llm = LLM(with_mtp, draft, **options)
            replies = llm.batch(prompts, params)
            assert [reply.token_ids for reply in replies] == plain
            if options and not draft:
                assert llm._loaded.plan.draft_name == "mtp"
                assert min(reply.stats.acceptance_length for reply in replies) > (4 if "width" not in options else 1.5)


def test_mtp_goes_on_from_a_reused_prefix(with_mtp, load):
    target = load(with_mtp)
    prompt = text(150)
    mtp = LoadedMtp(MtpFiles(with_mtp), target)
    engine = Engine(target, mtp.proposer(as_published=True), limits=KVLimits(prefix_entries=1), prefill_rows=16)
    reply = tokens_of(answer(engine, prompt))
    for later in (prompt + reply + text(5, 1), prompt[:149] + text(5, 2)):
        warm = answer(engine, later)
        (cold,) = run_all(
            Engine(target, mtp.proposer(as_published=True)), [(later, SamplingParams(len(tokens_of(warm))))]
        )
        assert warm[0].cached > 100
        assert [update.tokens for update in warm] == [update.tokens for update in cold]
    with serving(LLM(with_mtp, strategy="chain")) as client:
        assert client.chat(HI, max_tokens=20, temperature=0).usage.completion_tokens_details.accepted_prediction_tokens


@pytest.mark.parametrize("kind", ["mtp", "block"])
def test_a_drafter_goes_on_past_the_gap_that_a_compute_bound_batch_leaves(with_mtp, load, drafter_folder, kind):
    target = load(with_mtp)
    files, loaded = (MtpFiles(with_mtp), LoadedMtp) if kind == "mtp" else (DrafterFiles(drafter_folder), LoadedDrafter)
    proposer = AutoProposer(Sources(loaded(files, target).proposer(as_published=False), lookup=False), clock=int)
    captured = []

    def timed(_):
        captured.append(bool(proposer.taps))
        AutoProposer.timed(proposer, max(5, proposer._rows))

    proposer.timed = timed
    engine = Engine(target, proposer, limits=KVLimits(prefix_entries=12))
    requests = [(text(40, seed), SamplingParams(130 if seed else 180)) for seed in range(12)]
    first = run_all(engine, requests)
    assert captured.count(False) > 100
    requests.append((requests[5][0] + tokens_of(first[5]) + text(3), SamplingParams(40)))
    (later,) = run_all(engine, requests[-1:])
    assert 39 <= later[0].cached < 130  # only up to the gap, where the drafter's KV cache lacks the hidden states
    assert [tokens_of(own) for own in (*first, later)] == [
        tokens_of(own) for own in run_all(Engine(target, None), requests)
    ]
    for updates in (first[0][130:], later):
        assert any(update.drafted for update in updates)
        if kind == "mtp":  # the block drafter is random
            assert sum(update.accepted for update in updates) > len(tokens_of(updates)) / 3


def test_a_missing_or_broken_mtp_head_is_an_error_only_if_it_was_asked_for(saved, with_mtp, caplog):
    refused("has no MTP head", saved("qwen3.5")[1], "mtp")
    tiny.edit_tensors(with_mtp / "model.safetensors", lambda tensors: tensors.pop("mtp.norm.weight"))
    refused("missing: mtp.norm.weight", with_mtp, "mtp")
    assert LLM(with_mtp)._loaded.plan.draft_name is None
    assert "MTP head is not used" in caplog.text
