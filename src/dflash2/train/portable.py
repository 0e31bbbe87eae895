"""Turn a carried drafter into one in the authors' plain layout: as wide as its target, and on the target's tables.

The drafter's layers are padded with zeros, and two more layers are distilled from its projections, by regression. The
first writes the projected embedding into the residual stream, and the last the input of the LM head. Each writes far
more strongly than what is in the stream already, and the norms undo that scale.

Both use only their MLP, as a linear map: all its units share one gate, which is nearly the same for every token.
"""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.loader.drafter_files import DrafterFiles, write_drafter
from dflash2.loader.drafter_layouts import with_settings
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.blocks import DraftBlocks, draw_anchors, run_blocks
from dflash2.train.carry.fit import table_rows, weighted_tokens, with_mask
from dflash2.train.export.layout import Exporter
from dflash2.train.export.padding import can_widen, pad, widened
from dflash2.train.recorder import Sample
from dflash2.train.regression import ridge
from dflash2.train.student import Student
from dflash2.util.fields import Fields

# How many times as strongly the first and the last layer write. More would be more exact, and overflow float16.
_FIRST_GAIN = 24
_LAST_GAIN = 48
_GATE = 16  # SiLU is linear at this size
_PENALTY = 1e-3
_SEQUENCES = 32
_ANCHORS = 24


def check_portable(config: DrafterConfig) -> None:
    if not config.is_dflash:
        title = config.head_type.title
        raise UnsupportedError(f"--portable makes DFlash and DFlash 2 drafters. Leave it out for a {title}.")
    if config.carried and not (can_widen(config) and config.target_width > config.backbone.hidden_size):
        raise UnsupportedError(
            f"--portable needs a model that is wider than the drafter's {config.backbone.hidden_size} channels, by "
            f"whole groups of its convolution, and this one has {config.target_width}. Use --init none."
        )


def write_portable(folder: Path, compact: Path, student: Student, samples: Sequence[Sample], counts: Tensor) -> None:
    """From the `student`, which is saved in `compact`. `counts` says how often each token was in a reply."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if student.model.config.carried:
            config, parameters = _plain_layout(student, samples, counts)
            write_drafter(
                compact := Path(scratch), config, parameters, student.frequent_tokens(counts), student.trained_for
            )
        device = student.model.ops.device
        Exporter(DrafterFiles(compact), lambda tokens: student.embedding.rows(tokens.to(device)).cpu()).write(folder)


@torch.no_grad()
def _plain_layout(
    student: Student, samples: Sequence[Sample], counts: Tensor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config.json and the parameters."""
    config = student.model.config
    narrow = config.backbone.hidden_size
    parameters = {name: value.float().cpu() for name, value in student.parameters().items()}
    inward, outward = (parameters.pop(f"{side}_projection.weight") for side in ("embedding", "head"))
    wide = widened(config, parameters)
    tensors = wide.tensors
    template = {name.removeprefix("layers.0."): each for name, each in tensors.items() if name.startswith("layers.0.")}
    mlp_size = max(config.mlp_size, narrow + 32)

    def mlp_layer(norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> dict[str, Tensor]:
        layer = {name: _no_op(name, each) for name, each in template.items()}
        layer["post_attention_layernorm.weight"] = norm
        mlp = {"gate": gate.expand(len(up), -1), "up": up, "down": down}
        return layer | {f"mlp.{name}_proj.weight": each for name, each in mlp.items()}

    # The first layer also writes a constant into the first spare channel. It becomes the last layer's gate.
    tokens, weights = with_mask(*weighted_tokens(counts, student.frequent_tokens(counts)), config.mask_token)
    rows = table_rows(student.embedding.rows, tokens, student.model.ops.device)
    sizes = rows.square().mean(1, keepdim=True).sqrt()
    normed = rows / sizes.clamp_min(1e-6)
    wanted = rows @ inward.T
    constant = float(wanted[-1].square().mean().sqrt())
    first_gain = _FIRST_GAIN * max(1, float(sizes[-1]) / constant)
    gate = ridge(normed, _GATE * sizes / (weights @ sizes / weights.sum()), weights, _PENALTY)
    up = ridge(F.silu(normed @ gate.T) * normed, first_gain * F.pad(wanted, (0, 1), value=constant), weights, _PENALTY)
    first = mlp_layer(torch.ones(config.target_width), gate, up, torch.eye(config.target_width, narrow + 1))

    # The last layer's result is normed, so its gate can only change the temperature of a draft's logits.
    hidden, stream_size = _final_states(student, samples)
    for_head = hidden @ outward.T
    channel_sizes = for_head.square().mean(0).sqrt().clamp_min(1e-6)
    norm = tensors["norm.weight"].clone()
    norm[narrow] = (narrow / config.target_width) ** 0.5
    gate = torch.zeros(1, config.target_width)
    gate[0, narrow] = _GATE * stream_size / constant
    down = outward / channel_sizes[:, None] * (_LAST_GAIN * first_gain * stream_size / _GATE)
    last = mlp_layer(norm, gate, torch.eye(narrow, config.target_width), down)
    tensors["norm.weight"] = channel_sizes
    if (name := "candidate_selector.hidden_projection.weight") in tensors:
        tensors[name] = ridge(for_head, hidden @ parameters[name].T, torch.ones(len(hidden)), _PENALTY)

    depth = len(config.backbone.layers)
    layers = [first, *({name: tensors.pop(f"layers.{i}.{name}") for name in template} for i in range(depth)), last]
    for index, layer in enumerate(layers):
        for name, each in layer.items():
            if 0 < index <= depth and ("o_proj" in name or "down_proj" in name):
                each = each * first_gain
            if name.startswith("mlp."):
                each = pad(each, int("down_proj" in name), mlp_size)
            tensors[f"layers.{index}.{name}"] = each.contiguous()
    kinds = ["sliding_attention" if each.window else "full_attention" for each in config.backbone.attention_layers]
    changes = wide.settings | {
        "num_hidden_layers": depth + 2,
        "intermediate_size": mlp_size,
        "layer_types": [kinds[0], *kinds, kinds[0]],
        "dflash2": None,
    }
    return with_settings(Fields(student.config, "The drafter"), changes).values, tensors


def _no_op(name: str, like: Tensor) -> Tensor:
    """For a layer whose attention adds nothing, and whose convolutions pass their input on."""
    if name.endswith("norm.weight"):
        return torch.ones_like(like)
    zeros = torch.zeros_like(like)
    return zeros.index_fill(1, torch.tensor(0), 1) if name.endswith("base_kernel") else zeros


def _final_states(student: Student, samples: Sequence[Sample]) -> tuple[Tensor, float]:
    """[rows, hidden] after the drafter's last norm, on some of the `samples`, and the usual RMS before it."""
    model = student.model
    sizes = []
    assert model.norm
    hook = model.norm.register_forward_pre_hook(lambda _, given: sizes.append(given[0][:, 1:].square().mean(-1).sqrt()))
    hidden = []
    for anchored in draw_anchors(samples, _SEQUENCES, _ANCHORS, random.Random(0)):
        blocks = DraftBlocks.of([anchored], model.config, model.ops.device)
        hidden.append(run_blocks(model, student.embedding, blocks, student.feature_scale).hidden.flatten(0, 1))
    hook.remove()
    return torch.cat(hidden).float().cpu(), float(torch.cat(sizes).median())
