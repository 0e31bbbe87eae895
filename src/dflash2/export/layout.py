"""Write a drafter in the authors' layout, and check that what was written computes the same."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_ops
from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.checkpoint.safetensors import OTHER_PARTS, WeightFiles
from dflash2.config.layouts import LOGIT_KEYS
from dflash2.core import Segment
from dflash2.errors import DFlash2Error
from dflash2.models.drafter import Drafter

_PROBE_CONTEXT = 24
_TOLERANCE = 0.02  # codebooks are rounded to half precision


class Exporter:
    """Of the weights in the folder that `target` gives, it reads the embedding table at most."""

    def __init__(self, source: DrafterFiles, target: Callable[[], Path]) -> None:
        self._source = source
        self._table = _embedding_table(target(), source) if source.compact else None

    def write(self, folder: Path) -> None:
        tensors = self._tensors()
        config = _explicit_config(self._source, tensors["fc.weight"].dtype)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # safetensors sets mode 600

    @torch.inference_mode()
    def check(self, folder: Path) -> None:
        copy = DrafterFiles(folder)
        config = self._source.config
        same = copy.config == replace(config, taps=tuple(sorted(config.taps)))
        for ours, theirs in zip(self._probe(self._source), self._probe(copy), strict=True):
            same &= bool((ours - theirs).norm() <= _TOLERANCE * ours.norm())
        if not same:
            raise DFlash2Error(
                "Read back, the export does not compute what the drafter does, so nothing was exported. "
                "Check that the drafter runs in `dflash2 generate`."
            )

    def _unloaded(self, files: DrafterFiles, ops: Ops) -> Drafter:
        table = self._table if files.compact else None
        model = Drafter(ops, files.config, None if table is None else lambda tokens: F.embedding(tokens, table))
        files.check(model.shapes())
        return model

    def _tensors(self) -> dict[str, Tensor]:
        source = self._source
        taps = self._source.config.taps
        tensors = {name: source.read(name) for name in self._unloaded(source, EagerOps()).shapes()}
        # Engines gather the tapped states in layer order, whatever the config lists.
        by_tap = dict(zip(taps, tensors["fc.weight"].chunk(len(taps), 1), strict=True))
        tensors["fc.weight"] = torch.cat([by_tap[tap] for tap in sorted(taps)], 1)
        if self._table is not None and source.config.selector_rank:
            parts = self._table.split(4096)
            mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(self._table)
            for side in ("candidate_selector.predecessor", "candidate_selector.successor"):
                projection = tensors.pop(f"{side}_projection.weight")
                codes = [F.linear(part.float() - mean, projection.float()).to(projection.dtype) for part in parts]
                tensors[f"{side}_codebook"] = torch.cat(codes)
        return tensors

    def _probe(self, files: DrafterFiles) -> tuple[Tensor, Tensor]:
        """The hidden states and the selector's scores of one block, on random inputs."""
        config = files.config
        ops = choose_ops(torch.device("cpu"), torch.float32)
        model = self._unloaded(files, ops)
        cache = ops.cache(config.backbone)
        model.load(files.read)
        generator = torch.Generator().manual_seed(0)
        hidden_size = config.backbone.hidden_size
        states = {tap: torch.randn(_PROBE_CONTEXT, hidden_size, generator=generator) for tap in sorted(config.taps)}
        block = torch.randn(1, config.block_size, hidden_size, generator=generator)
        tokens = torch.randint(
            config.backbone.vocab_size, (1, config.block_size, config.candidates), generator=generator
        )

        cache.open(0, _PROBE_CONTEXT + config.block_size)
        features = torch.cat([states[tap] for tap in config.taps], 1)
        for layer, (keys, values) in enumerate(model.context(features, cache.plan([Segment(0, _PROBE_CONTEXT)]))):
            cache.store(layer, keys, values)
        cache.commit(0, range(_PROBE_CONTEXT))
        hidden = model(block, cache.plan([Segment(0, config.block_size)])[None], cache)
        return hidden, model.lattice(hidden, tokens[:, 0, 0], tokens, torch.zeros(tokens.shape)).scores


def _embedding_table(folder: Path, drafter: DrafterFiles) -> Tensor:
    files = WeightFiles.of_model(folder)
    backbone = drafter.config.backbone
    names = [name for name in files.names if files.shape(name) == (backbone.vocab_size, backbone.hidden_size)]
    names = [name for name in names if files.dtype(name) and not OTHER_PARTS.match(name)]
    names = [name for name in names if name.endswith(("embed_tokens.weight", "wte.weight"))] or names
    if len(names) != 1:
        raise DFlash2Error(
            f"The selector's codebooks come from the target's embedding table, and {folder} has {len(names)} tensors "
            "that could be it. Give --model the unquantised model that the drafter was trained for."
        )
    return files.read(names[0])


def _explicit_config(source: DrafterFiles, dtype: torch.dtype) -> dict[str, Any]:
    """Each setting where every engine looks for it, and none left to a default, since defaults differ."""
    config = source.config
    backbone = source.config.backbone
    stated = source.fields.with_section("dflash_config")
    dflash: dict[str, Any] = {
        "block_size": config.block_size,
        "mask_token_id": config.mask_token,
        "target_layer_ids": sorted(config.taps),
        "input_embedding_scale": config.embedding_scale,
    } | {key: stated.values[key] for key in LOGIT_KEYS if key in stated.values}
    if config.convolution:
        dflash |= {"conv_kernel_size": config.convolution.kernel_size, "conv_group_size": config.convolution.group_size}
        dflash |= {"selector_rank": config.selector_rank, "selector_top_k": config.candidates}
    window = max(layer.window or 0 for layer in backbone.layers) or None
    causal = {layer.causal for layer in backbone.layers}
    return {
        "architectures": stated.get("architectures", list),
        "model_type": "qwen3",
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": backbone.vocab_size,
        "hidden_size": backbone.hidden_size,
        "intermediate_size": backbone.intermediate_size,
        "num_hidden_layers": len(backbone.layers),
        "num_attention_heads": backbone.num_heads,
        "num_key_value_heads": backbone.num_kv_heads,
        "head_dim": backbone.head_dim,
        "hidden_act": "silu",
        "attention_bias": backbone.qkv_bias,
        "rms_norm_eps": backbone.norm_eps,
        "max_position_embeddings": stated.get("max_position_embeddings", int),
        "rope_parameters": backbone.rotary.parameters(),
        "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in backbone.layers],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        # Leaving `is_causal` out is the only way to say that the sliding layers alone are causal.
        **({"is_causal": causal.pop()} if len(causal) == 1 else {}),
        "tie_word_embeddings": False,
        "num_target_layers": config.target_layers,
        "dflash_config": dflash,
        **{key: stated.values[key] for key in ["dflash2"] if key in stated.values},
    }
