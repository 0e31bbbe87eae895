"""GGUF files as llama.cpp's converter and quantiser would write them, made with the `gguf` package."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from dflash2.loader.checkpoint import open_checkpoint
from dflash2.models.families import GGUF_LAYOUTS
from helpers import tiny

Type = gguf.GGMLQuantizationType
# Where each quantised type has its float16 scales, as byte offsets into a block.
SCALE_OFFSETS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    **{name: [0] for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "IQ1_M": [],
    "MXFP4": [],
}
TYPES = ["F32", "F16", "BF16", *SCALE_OFFSETS]
# Every matrix's rows are whole blocks of 256, and a block of `out_proj` spans several value heads.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
WIDE_HYBRID = WIDE | {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
WIDE_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}

_ARCHITECTURES = {layout.model_type.removesuffix("_text"): name for name, layout in GGUF_LAYOUTS.items()}
# The released `gguf` package does not know Muse Glimmer. Its other tensors are named as Qwen3's.
_MUSE_NAMES = {
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}
_KEPT_FLOAT = re.compile("conv1d|_conv_base|ffn_gate_inp")
_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_DRAFTER_NAMES = {
    "fc.weight": "fc.weight",
    "hidden_norm.weight": "enc.output_norm.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
}


@dataclass
class Contents:
    """What a file is to hold. A tensor is a float32 array, or its type's name with its bytes."""

    architecture: str
    metadata: dict
    tensors: dict

    def set(self, values):
        """Change keys under the architecture's name."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in values.items()}
        return self

    def join(self, whole, *parts):
        """Join these tensors of each block along their outputs."""
        for name in [name for name in self.tensors if f".{parts[0]}." in name]:
            values = [self.tensors.pop(name.replace(parts[0], part)) for part in parts]
            self.tensors[name.replace(parts[0], whole)] = np.concatenate(values, int(values[0].ndim == 3))
        return self

    def fused(self):
        """As with the converter's --fuse-qkv and --fuse-gate-up-exps."""
        self.join("attn_qkv", "attn_q", "attn_k", "attn_v")
        return self.join("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")

    def quantise(self, types, *, random=False):
        """Give the matrices these types in turn. `gguf` can round to only some types; the others must be `random`."""
        names = [name for name, values in self.tensors.items() if values.ndim > 1 and not _KEPT_FLOAT.search(name)]
        for index, name in enumerate(names):
            kind = types[index % len(types)]
            values = self.tensors[name]
            if random and kind in SCALE_OFFSETS:
                blocks = random_blocks(kind, (values[..., 0].size, values.shape[-1]), index, values.std())
                self.tensors[name] = kind, blocks.reshape(*values.shape[:-1], -1)
            elif values.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0:
                self.tensors[name] = kind, gguf.quantize(values, Type[kind])
        return self

    def dequantised(self):
        tensors = {
            name: gguf.dequantize(stored[1], Type[stored[0]]) if isinstance(stored, tuple) else stored
            for name, stored in self.tensors.items()
        }
        return Contents(self.architecture, self.metadata, tensors)

    def write(self, path, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                wide = kind == gguf.GGUFValueType.INT32 and value >= 2**31
                writer.add_key_value(key, value, gguf.GGUFValueType.UINT64 if wide else kind)
        for name, stored in self.tensors.items():
            kind, data = stored if isinstance(stored, tuple) else ("F32", stored)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def random_blocks(kind, shape, seed=0, size=1.0):
    """[rows, row bytes]: random bits, with scales of both signs that give the weights about this `size`."""
    rng = np.random.default_rng(seed)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // block_size, block_bytes), np.uint8)
    scales = rng.standard_normal((*blocks.shape[:2], len(SCALE_OFFSETS[kind])))

    def with_scales(values):
        for index, offset in enumerate(SCALE_OFFSETS[kind]):
            blocks[..., offset : offset + 2] = values[..., index, None].astype(np.float16).view(np.uint8)
        return blocks.reshape(shape[0], -1)

    if kind == "MXFP4":
        blocks[..., 0] = np.log2(size) + 125 + blocks[..., 0] % 3
    if kind == "IQ1_M":  # the top nibble of its scale, which keeps that small and finite
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x10
    return with_scales(scales * size / gguf.dequantize(with_scales(scales), Type[kind]).std())


def add_mtp(folder):
    """Give a saved hybrid a random MTP head."""

    def add(tensors):
        body = "model." if "model.norm.weight" in tensors else "model.language_model."
        hidden = len(tensors[f"{body}norm.weight"])
        last = f"{body}layers.{tiny.LAYERS - 1}."
        tensors |= {name.replace(last, "mtp.layers.0."): t * 0.9 for name, t in tensors.items() if last in name}
        tensors |= {f"mtp.{name}.weight": torch.randn(hidden) * 0.1 for name in _MTP_NAMES}
        tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) * 0.1

    tiny.edit_tensors(folder / "model.safetensors", add)
    return folder


def text_tensors(folder):
    """The language model's tensors, with each projection of a layer's experts as [experts, outputs, inputs]."""
    stored = load_file(folder / "model.safetensors")
    tensors = {}
    for name in sorted(stored, key=len):  # expert 9 before expert 10
        if re.search(r"vision|visual", name):
            continue
        tensor = stored[name].float()
        name = name.replace("language_model.", "")
        if expert := re.fullmatch(r"(.*\.experts)\.\d+\.(.*)", name):
            name = f"{expert[1]}.{expert[2]}"
            tensors[name] = torch.cat([tensors.get(name, tensor.new_empty(0)), tensor[None]])
        elif name.endswith("experts.gate_up_proj"):
            for half, values in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                tensors[name.replace("gate_up_proj", f"{half}_proj.weight")] = values
        else:
            tensors[name + ".weight" if name.endswith("experts.down_proj") else name] = tensor
    return dict(sorted(tensors.items()))


# How the architectures begin for which llama.cpp's converter leaves queries and keys alone (its ROPE_TYPE_NEOX).
_UNPERMUTED = ("qwen",)


def of_model(folder, *, joined=True):
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    model_type = config["model_type"].removesuffix("_text")
    architecture = _ARCHITECTURES[model_type]
    hybrid = architecture.startswith("qwen35")
    muse = architecture == "muse-glimmer"
    contents = Contents(architecture, vocabulary(folder, config["vocab_size"]), {}).set(_sizes(config))
    layers = config["num_hidden_layers"]
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known["qwen3" if muse else architecture], layers + 1)
    for name, tensor in text_tensors(folder).items():
        if not architecture.startswith(_UNPERMUTED) and re.search(r"[qk]_proj", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if muse and name.endswith("layernorm.weight"):
            tensor = tensor + 1
        if muse and (own := _MUSE_NAMES.get(name.split(".", 3)[-1])):
            name = f"blk.{name.split('.')[2]}.{own}"
        if hybrid:
            tensor = _hybrid_tensor(name, tensor, config)
            name = name.replace("dt_bias", "dt_proj.bias").replace("mtp.layers.0", f"model.layers.{layers}")
        if name.startswith("mtp."):
            name = f"blk.{layers}.nextn.{_MTP_NAMES[name.split('.')[1]]}.weight"
            contents.set({"block_count": layers + 1, "nextn_predict_layers": 1})
        contents.tensors[names.get_name(name, (".weight", ".bias")) or name] = tensor.numpy()
    if hybrid:
        _finish_hybrid(contents, config, joined)
    if muse:
        _finish_muse(contents, config)
    if (rope := config.get("rope_parameters", {})).get("rope_type") == "llama3":
        contents.tensors["rope_freqs.weight"] = _llama3_divisors(rope, config["head_dim"])
    return contents


def check_tensors(path, folder):
    """Every tensor of the model in `folder` comes back from its float32 file."""
    weights = open_checkpoint(path).weights
    original = {
        name: each.flatten(0, 1) if ".experts." in name else each for name, each in text_tensors(folder).items()
    }
    assert_close({name: weights.read_floats(name).float() for name in original}, original, rtol=0, atol=1e-6)
    assert all(re.search(r"[qk]_norm", name) for name in weights.names - original.keys())  # Muse Glimmer's


def of_drafter(folder, target):
    config = json.loads((folder / "config.json").read_text())
    own = config["dflash_config"]
    metadata = vocabulary(target, config["vocab_size"]) | {"tokenizer.ggml.mask_token_id": own["mask_token_id"]}
    contents = Contents("dflash", metadata, {}).set(_sizes(config))
    same = ("block_size", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    contents.set({key: own.get(key) for key in (*same, "final_logit_softcapping")})
    contents.set(
        {
            "target_layers": [tap + 1 for tap in own["target_layer_ids"]],
            "logit_scale": own.get("output_multiplier"),
            "embedding_scale": own.get("input_embedding_scale"),
            "attention.causal": config.get("is_causal"),
        }
    )
    if config.get("use_sliding_window"):
        pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
        contents.set(
            {"attention.sliding_window": config["sliding_window"], "attention.sliding_window_pattern": pattern}
        )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored = _DRAFTER_NAMES.get(name) or names.get_name(f"model.{name}", (".weight",))
        if conv := re.fullmatch(r"layers\.(\d+)\.(attention|mlp)_conv\.(.*)", name):
            kind = "base" if conv[3] == "base_kernel" else "proj.weight"
            stored = f"blk.{conv[1]}.{'attn' if conv[2] == 'attention' else 'ffn'}_conv_{kind}"
        contents.tensors[stored] = tensor.float().numpy()
    return contents


def vocabulary(folder, size, pre="smollm"):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    texts = [f"[PAD{token}]" for token in range(size)]
    types = [5] * size
    for text, token in tokenizer["model"]["vocab"].items():
        texts[token] = text
        types[token] = 1
    for added in tokenizer["added_tokens"]:
        texts[added["id"]] = added["content"]
        types[added["id"]] = 3 if added["special"] else 4
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    values = {"model": "gpt2", "pre": pre, "tokens": texts, "token_type": types, "merges": merges or None}
    values["eos_token_id"] = texts.index(settings["eos_token"])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": settings["chat_template"]}


def _sizes(config):
    rope = config.get("rope_parameters", config)
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "expert_count": config.get("num_local_experts") or config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps"),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope.get("rope_type") in ("yarn", "linear"):
        sizes["rope.scaling.type"] = rope["rope_type"]
        sizes["rope.scaling.factor"] = rope["factor"]
        sizes["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return sizes


def _llama3_divisors(rope, head_dim):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    rotations = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _hybrid_tensor(name, tensor, config):
    if "linear_attn" not in name:
        return tensor + 1 if "norm" in name else tensor
    key_heads = config["linear_num_key_heads"]
    per_key = config["linear_num_value_heads"] // key_heads

    def tiled(rows):
        return rows.unflatten(0, (key_heads, per_key, -1)).transpose(0, 1).flatten(0, 2)

    if "in_proj_qkv" in name or "conv1d" in name:
        first_value = 2 * key_heads * config["linear_key_head_dim"]
        return torch.cat([tensor[:first_value], tiled(tensor[first_value:])]).flatten(1)
    if "out_proj" in name:
        return tiled(tensor.T).T
    return tensor if "norm" in name else tiled(-tensor.exp() if "A_log" in name else tensor)


def _finish_hybrid(contents, config, joined):
    contents.set(
        {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
            "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        }
    )
    recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
    if joined or recurrent != [True, True, True, False]:  # older files leave the usual pattern unsaid
        contents.set({"attention.recurrent_layers": recurrent})
    if joined and contents.architecture == "qwen35":
        contents.join("attn_qkv_gate", "attn_qkv", "attn_gate").join("ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def _finish_muse(contents, config):
    contents.set(
        {
            "attention.sliding_window": config["sliding_window"],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
            "logit_scale": config["output_multiplier"],
            "final_logit_softcapping": config["final_logit_softcapping"],
        }
    )
    for layer in range(config["num_hidden_layers"]):
        for name, value in (("q", config["qk_scale_factor"]), ("k", 1)):
            contents.tensors[f"blk.{layer}.attn_{name}_norm.weight"] = np.full(config["head_dim"], value, np.float32)
