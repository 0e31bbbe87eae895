"""Write a drafter in the authors' layout, and check that what was written computes the same."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment
from dflash2.backends.select import choose_ops
from dflash2.errors import DFlash2Error
from dflash2.loader.checkpoint import Checkpoint
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.drafter_layouts import with_settings
from dflash2.models.family import LOGIT_KEYS
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.speculation.heads.base import Embed
from dflash2.speculation.heads.selector import ProjectedSelector
from dflash2.train.export.padding import divisible
from dflash2.weights.base import OTHER_PARTS
from dflash2.weights.matrix import Weight
from dflash2.weights.safetensors import WeightFiles

_CODEBOOK_CHUNK = 4096  # tokens at a time, so that the embedding table is never in float32 as a whole
_PROBE_CONTEXT = 24
_TOLERANCE = 0.02  # codebooks are rounded to half precision


class Exporter:
    def __init__(self, source: DrafterFiles, embed: Embed | None, head: Embed | None = None) -> None:
        """`embed` and `head` look up rows of the target's tables. A compact drafter needs one, a carried one both."""
        self._source = source
        self._embed = embed
        self._head = head

    def write(self, folder: Path) -> None:
        """Padded for tensor parallelism."""
        sizes, tensors = divisible(self._source.config, self.tensors)
        config = _explicit_config(self._source, tensors["fc.weight"].dtype) | sizes
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # safetensors sets mode 600

    @torch.inference_mode()
    def check(self, folder: Path) -> None:
        source = self._source
        config = exported_config(source)
        same = True
        if config.carried:  # we read no drafter with tables of its own, so the copy runs on the source's projections
            written = WeightFiles.of_model(folder)
            copy = self._probe(config, None, lambda name: (written if name in written.names else source).read(name))
        else:
            files = DrafterFiles(folder)
            self._unloaded(files)
            same = files.config == config
            copy = self._probe(files.config, None, files.read)
        original = self._probe(source.config, self._embed if source.compact else None, source.read)
        for ours, theirs in zip(original, copy, strict=True):
            same &= bool((ours - theirs).norm() <= _TOLERANCE * ours.norm())
        if not same:
            raise DFlash2Error(
                "Read back, the export does not compute what the drafter does, so nothing was exported. "
                "Check that the drafter runs in `dflash2 generate`."
            )

    def _unloaded(self, files: DrafterFiles) -> Drafter:
        model = Drafter(EagerOps(), files.config, self._embed if files.compact else None)
        files.check(model.shapes())
        return model

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """In the authors' layout."""
        source = self._source
        taps = self._source.config.taps
        model = self._unloaded(source)
        tensors = {name: source.read_floats(name) for name in model.shapes()}
        # Engines gather the tapped states in layer order, whatever the config lists.
        by_tap = dict(zip(taps, tensors["fc.weight"].chunk(len(taps), 1), strict=True))
        tensors["fc.weight"] = torch.cat([by_tap[tap] for tap in sorted(taps)], 1)
        chunks = torch.arange(source.config.backbone.vocab_size).split(_CODEBOOK_CHUNK)
        if isinstance(selector := model.head, ProjectedSelector):
            selector.load(lambda name: tensors[f"candidate_selector.{name}"])
            codebooks = zip(*map(selector.codes, chunks), strict=True)
            for side, codes in zip(("predecessor", "successor"), codebooks, strict=True):
                dtype = tensors.pop(f"candidate_selector.{side}_projection.weight").dtype
                tensors[f"candidate_selector.{side}_codebook"] = torch.cat(codes).to(dtype)
        if self._embed and self._head:  # the projections become an embedding table and an LM head
            inward = tensors.pop("embedding_projection.weight").T
            outward = tensors.pop("head_projection.weight")
            for name, rows, matrix in (("embed_tokens", self._embed, inward), ("lm_head", self._head, outward)):
                table = [(rows(tokens).float() @ matrix.float()).to(matrix.dtype) for tokens in chunks]
                tensors[f"{name}.weight"] = torch.cat(table)
        return tensors

    @staticmethod
    def _probe(config: DrafterConfig, embed: Embed | None, read: Callable[[str], Weight]) -> tuple[Tensor, Tensor]:
        """The hidden states and the selector's scores of one block, on random inputs."""
        ops = choose_ops(torch.device("cpu"), torch.float32)
        model = Drafter(ops, config, embed)
        cache = ops.cache(config.backbone.attention_layers)
        model.load(read)
        generator = torch.Generator().manual_seed(0)
        hidden_size = config.target_width
        states = {tap: torch.randn(_PROBE_CONTEXT, hidden_size, generator=generator) for tap in sorted(config.taps)}
        block = torch.randn(1, config.block_size, hidden_size, generator=generator)
        tokens = torch.randint(
            config.backbone.vocab_size, (1, config.block_size, config.head.candidates), generator=generator
        )

        context = Segment(0, _PROBE_CONTEXT, blocks=range((_PROBE_CONTEXT + config.block_size) // KV_BLOCK_SIZE + 1))
        features = torch.cat([states[tap] for tap in config.taps], 1)
        for layer, (keys, values) in enumerate(model.context(features, cache.plan([context]))):
            cache.store(layer, keys, values)
        hidden = model(block, cache.plan([context._replace(rows=config.block_size, start=_PROBE_CONTEXT)])[None], cache)
        return hidden, model.head.lattice(
            tokens, torch.zeros(tokens.shape), model.head.pair_scores(hidden, tokens[:, 0, 0], tokens)
        ).scores


def exported_config(source: DrafterFiles) -> DrafterConfig:
    changes = divisible(source.config, {}).settings | {"target_layer_ids": sorted(source.config.taps)}
    return DrafterConfig.parse(with_settings(source.fields, changes))


def read_embedding(target: Checkpoint, drafter: DrafterFiles) -> Embed:
    """Reads the target's embedding table and no other weight. A quantised one is dequantised as rows are needed."""
    weights = target.readable_weights
    shape = drafter.config.backbone.vocab_size, drafter.config.target_width
    names = [name for name in weights.names if not OTHER_PARTS.match(name)]
    names = [name for name in names if "embed_tokens." in name or "wte." in name] or names
    names = [name for name in names if weights.shape(name) == shape and weights.dtype(name)]
    if len(names) != 1:
        raise DFlash2Error(
            f"The selector's codebooks come from the target's embedding table, and {target.path} has {len(names)} "
            "readable tensors that could be it. Give --model the unquantised model that the drafter was trained for."
        )
    return _look_up(weights.read(names[0]))


def read_head(target: Checkpoint, embed: Embed) -> Embed:
    """The rows of the target's LM head, which are its embeddings unless it stores one."""
    weights = target.readable_weights
    name = next((name for name in weights.names if name.endswith("lm_head.weight")), None)
    return _look_up(weights.read(name)) if name else embed


def _look_up(table: Weight) -> Embed:
    if isinstance(table, Tensor):
        return partial(F.embedding, weight=table)
    return lambda tokens: table[tokens.flatten()].dequantise().unflatten(0, tokens.shape)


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
        dflash |= {"selector_rank": config.head.rank, "selector_top_k": config.head.candidates}
    ours = {key: value for key, value in stated.section("dflash2").values.items() if key != "shared_layers"}
    if ours:
        ours["format_version"] = 2 if config.carried else 1
    window = max(layer.window or 0 for layer in backbone.attention_layers) or None
    causal = {layer.causal for layer in backbone.attention_layers}
    return {
        "architectures": stated.get("architectures", list),
        "model_type": "qwen3",
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": backbone.vocab_size,
        "hidden_size": backbone.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": len(backbone.layers),
        "num_attention_heads": config.attention.num_heads,
        "num_key_value_heads": config.attention.num_kv_heads,
        "head_dim": config.attention.head_dim,
        "hidden_act": "silu",
        "attention_bias": config.attention.qkv_bias,
        "rms_norm_eps": backbone.final_norm.eps,
        "max_position_embeddings": stated.get("max_position_embeddings", int),
        "rope_parameters": backbone.ropes[0].parameters(),
        "layer_types": [
            "sliding_attention" if layer.window else "full_attention" for layer in backbone.attention_layers
        ],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        # Leaving `is_causal` out is the only way to say that the sliding layers alone are causal.
        **({"is_causal": causal.pop()} if len(causal) == 1 else {}),
        "tie_word_embeddings": False,
        **({"target_hidden_size": config.target_hidden_size} if config.carried else {}),
        "num_target_layers": config.target_layers,
        "dflash_config": dflash,
        **({"dflash2": ours} if ours else {}),
    }
