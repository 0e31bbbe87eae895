"""Tiny random models and drafters, saved as real ones are."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dflash2.backends.eager.ops import EagerOps
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.fields import Fields

try:
    from dflash2.backends.cpu.ops import instruction_sets
except ImportError as error:
    raise SystemExit("The tests need the native kernels. Install a C++ compiler, delete .venv, and rerun.") from error

# The set that rounds activations for bfloat16 weights is `avx512` in all else, and has tests of its own.
NATIVE = [name for name in instruction_sets() if name != "avx512bf16"]
BEST = next(iter(instruction_sets()))
KERNELS = [*NATIVE, "torch"]

VOCAB = 260
HIDDEN = 48
LAYERS = 4
END = 257
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 72,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
_ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 5000.0, "factor": 4.0}
_HYBRID = {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24}
BUILTIN_FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL},
    ),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "smollm3": ("smollm3", {}),
    "smollm3-windowed": ("smollm3", {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": 6}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn"} | _ORIGINAL}),
    "qwen3-windowed": ("qwen3", {"head_dim": 16} | _WINDOWED),
    "hybrid": ("qwen3_5_text", _HYBRID),
    "hybrid-unusual": (
        "qwen3_5_text",
        _HYBRID
        | {"linear_key_head_dim": 20, "linear_value_head_dim": 74, "linear_num_value_heads": 6, "attention_bias": True}
        | {"linear_conv_kernel_dim": 2, "layer_types": ["full_attention", "linear_attention"] * 2}
        | {"rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.5} | _ORIGINAL},
    ),
}
_SLIDING = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _SLIDING | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 9.0}
_NEMOTRON = {"head_dim": 16, "mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 12}
_NEMOTRON_EXPERTS = {"n_routed_experts": 6, "moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 24}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
# The other families that DFlash's authors name.
NAMED_FAMILIES = {
    "gemma3": ("gemma3_text", _SLIDING | {"query_pre_attn_scalar": 16, "rope_parameters": {"full_attention": _LINEAR}}),
    "gemma4": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4),
    "gemma4-e": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "gpt-oss": ("gpt_oss", _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "laguna": (
        "laguna",
        _SLIDING
        | _EXPERTS
        | {"layer_types": ["full_attention", *["sliding_attention"] * 3], "num_attention_heads_per_layer": [4, 6, 6, 6]}
        | {"shared_expert_intermediate_size": 24, "moe_routed_scaling_factor": 2.5},
    ),
    "nemotron": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron-experts": (
        "nemotron_h",
        _NEMOTRON | _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5},
    ),
}
EXPERT_FAMILIES = {
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen3-moe-unusual": (
        "qwen3_moe",
        _EXPERTS | _WINDOWED | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True},
    ),
    "hybrid-experts": ("qwen3_5_moe_text", _HYBRID_EXPERTS),
}
OTHER_FAMILIES = {
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 6}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3": ("phi3", {"sliding_window": 6}),
    "llama-dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
# As they are published: a language model beside a vision tower.
WITH_VISION = {
    "qwen3.5": (
        "qwen3_5",
        _HYBRID | {"tie_word_embeddings": True},
        {"vision_config": _VISION | {"out_hidden_size": HIDDEN}},
    ),
    "qwen3.5-experts": ("qwen3_5_moe", _HYBRID_EXPERTS, {"vision_config": _VISION | {"out_hidden_size": HIDDEN}}),
    "gemma3-vision": ("gemma3", _SLIDING | {"tie_word_embeddings": True}, {"vision_config": _VISION}),
    "muse": (
        "muse_glimmer",
        {"head_dim": 16, "sliding_window": 6, "output_multiplier": 0.7, "final_logit_softcapping": 4.0},
        {"vision_config": _VISION, "out_hidden_size": 64, "projector_hidden_size": 16},
    ),
}
_FAMILIES = BUILTIN_FAMILIES | NAMED_FAMILIES | EXPERT_FAMILIES | OTHER_FAMILIES | WITH_VISION


def random_model(family, seed=0, **overrides):
    """Weights large enough that every token of the context moves the logits."""
    model_type, settings, *vision = _FAMILIES.get(family, (family, {}))
    settings = SIZES | {"eos_token_id": END, "bos_token_id": None, "pad_token_id": None} | settings | overrides
    if vision:
        tied = settings.get("tie_word_embeddings", False)
        settings = {"text_config": settings, "tie_word_embeddings": tied} | copy.deepcopy(vision[0])
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    model = kind.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
        if name.endswith("A_log"):  # from recurrent states that last a token to ones that last hundreds
            parameter.copy_(torch.linspace(1, -6, len(parameter)))
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "correction_bias")):
            buffer.add_(torch.randn_like(buffer) * 0.15)
    model.get_output_embeddings().weight[END] *= 0.01  # so that greedy replies run to their limit
    return model


def save_tokenizer(folder, *, reverse=False, template=TEMPLATE, special=(), added=()):
    """A token for each byte, so that most characters beyond ASCII span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<start>", "<end>", *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template}))


def save_model(folder, model, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def drafter_config(*, second=True, own=None, **overrides):
    """`own` changes dflash_config, and `overrides` the top level."""
    extras = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 16} if second else {}
    return (
        SIZES
        | {
            "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "head_dim": 16,
            "num_target_layers": LAYERS,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
            "dflash_config": {"block_size": 5, "mask_token_id": 259, "target_layer_ids": [0, 2]} | extras | (own or {}),
        }
        | overrides
    )


def save_drafter(folder, config=None):
    """A random drafter in the authors' layout."""
    config = config or drafter_config()
    drafter = Drafter(EagerOps(), DrafterConfig.parse(Fields(config, "test")))
    shapes = {drafter.head.stored_names.get(name, name): shape for name, shape in drafter.shapes().items()}
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: (torch.randn(shape, generator=generator) * 0.2 + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def make_compact(folder):
    """Give a DFlash 2 drafter random projections in place of its codebooks."""

    def to_compact(tensors):
        for side in ("predecessor", "successor"):
            del tensors[f"candidate_selector.{side}_codebook"]
            tensors[f"candidate_selector.{side}_projection"] = torch.randn(12, HIDDEN)
        tensors["frequent_tokens"] = torch.randperm(VOCAB, dtype=torch.int32)[:60]

    edit_tensors(folder / "model.safetensors", to_compact)
    (folder / "model.safetensors").rename(folder / "compact.safetensors")
    return folder


def expand(compact, embedding, folder):
    """Write a compact drafter in the authors' layout, straight from the format's definition."""
    tensors = load_file(compact / "compact.safetensors")
    if json.loads((compact / "config.json").read_text()).get("dflash2", {}).get("shared_layers"):
        tensors |= load_file(compact.parent / "shared.safetensors")
    for name in [name.removesuffix(".row_scale") for name in tensors if name.endswith(".row_scale")]:
        rows, columns = (tensors.pop(f"{name}.{axis}_scale") for axis in ("row", "column"))
        tensors[name] = (tensors[name] * rows[:, None] * columns).bfloat16()
    tensors.pop("frequent_tokens", None)
    for side in ("predecessor", "successor"):
        projection = tensors.pop(f"candidate_selector.{side}_projection").float()
        tensors[f"candidate_selector.{side}_codebook"] = (embedding - embedding.mean(0)) @ projection.T
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text((compact / "config.json").read_text())
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
