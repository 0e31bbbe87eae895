"""Drafter configs, primed requests, and the authors' drafter as an oracle."""

import torch

from dflash2 import SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.segments import Segment
from dflash2.backends.select import choose_ops
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Sampler
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.models.families import family_of
from dflash2.models.mtp import Mtp
from dflash2.speculation.heads import pruned as pruned_vocabulary
from dflash2.util.fields import Fields
from helpers import authors, published, tiny

WINDOW = {"use_sliding_window": True, "sliding_window": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "dflash": tiny.drafter_config(second=False),
    "dflash2": tiny.drafter_config(),
    "three-taps": tiny.drafter_config(own={"conv_kernel_size": 3, "block_size": 8, "selector_top_k": 4}),
    "bidirectional-window": tiny.drafter_config(layer_types=["sliding_attention"] * 2, is_causal=False, **WINDOW),
    "causal-window-then-full": tiny.drafter_config(layer_types=["sliding_attention", "full_attention"], **WINDOW),
    "scaled": tiny.drafter_config(
        own={"input_embedding_scale": 3.0, "output_multiplier": 0.4, "final_logit_softcapping": 5.0}
    ),
    "yarn-biases-last-layer": tiny.drafter_config(
        own={"target_layer_ids": [3, 1]}, rope_parameters=YARN, attention_bias=True
    ),
}


def request_for(tokens, slot=0):
    return Request(
        list(tokens), 200, Sampler(SamplingParams(), tokens, tiny.VOCAB), slot, list(range(9 * slot, 9 * slot + 9))
    )


def primed(target, proposer, text, chunk=7):
    """A request whose text, but for its last token, the target and the proposer have prefilled in chunks."""
    request = request_for(text, target.open(200))
    proposer.open(request)
    for start in range(0, len(text) - 1, chunk):
        tokens = text[:-1][start : start + chunk]
        (output,) = target.forward([Segment.of(request.slot, tokens)], proposer.taps)
        target.commit(request.slot, range(len(tokens)))
        proposer.observe(request, output.features)
        request.tokens = text[: start + len(tokens) + 1]
        proposer.propose([request])  # a block must leave nothing behind
    return request


def block_proposer(folder, target, *, as_published=True):
    return LoadedDrafter(DrafterFiles(folder), target).proposer(as_published=published)


def add_mtp_head(folder):
    config = family_of(Fields.read(folder / "config.json")).config()
    shapes = Mtp(EagerOps(), config).shapes()
    head = {f"mtp.{name}": torch.randn(shape) * 0.1 for name, shape in shapes.items()}
    # A checkpoint holds the attention's gates inside its query projection.
    attention = "mtp.layers.0.self_attn"
    head[f"{attention}.q_proj.weight"] = torch.cat([head.pop(f"{attention}.{x}_proj.weight") for x in ("q", "gate")])
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(head))


def make_drafter(kind, model, folder):
    if kind == "mtp":
        add_mtp_head(model)
        return "mtp"
    if kind == "dspark":
        own = {"markov_rank": 12, "projector_type": "dspark"}
        return tiny.save_drafter(folder, tiny.drafter_config(second=False, own=own, architectures=["DSparkDraftModel"]))
    tiny.save_drafter(folder, tiny.drafter_config(second=kind != "dflash"))
    return tiny.make_compact(folder) if kind == "compact" else folder


def prune_tiny_heads(monkeypatch):
    """Prune a tiny vocabulary too. Returns the tokens with entries, once token 200 has taken a dynamic one."""
    monkeypatch.setattr(pruned_vocabulary, "_MIN_FREQUENT", 16)
    monkeypatch.setattr(pruned_vocabulary, "_DYNAMIC_ENTRIES", 8)
    return {*range(tiny.VOCAB // 6 + 8), 200} - {tiny.VOCAB // 6}


def without_int8(monkeypatch):
    """Random weights magnify the rounding to int8 until it would hide a fault."""
    monkeypatch.setattr("dflash2.loader.drafter.choose_ops", lambda *given, int8, **rest: choose_ops(*given, **rest))


@torch.inference_mode()
def authors_block(drafter, model, text):
    """Their draft logits and their greedy path, computed without a cache."""
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[text[-1]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    scale = drafter.config.dflash_config.get("input_embedding_scale", 1)
    hidden = drafter(
        target_hidden=authors.reference.extract_context_feature(states, drafter.target_layer_ids),
        noise_embedding=model.get_input_embeddings().weight[block] * scale,
        position_ids=torch.arange(len(text) - 1 + drafter.block_size)[None],
    )[:, 1:]
    logits = drafter.compute_logits(hidden, model.lm_head)
    if not hasattr(drafter, "candidate_selector"):
        return logits[0], logits.argmax(-1)[0], None
    return logits[0], drafter.propose(hidden, block[:, 0], model.lm_head, 0)[0][0], hidden[0]
