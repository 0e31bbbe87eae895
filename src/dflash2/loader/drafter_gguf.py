"""A DFlash or DFlash 2 drafter, as llama.cpp's converter writes it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from dflash2.config.training import ARCHITECTURES
from dflash2.models.gguf.layout import MAX_HEADS, MAX_LAYERS, GgufLayout, layer_types
from dflash2.models.spec import ModelConfig
from dflash2.util.fields import is_kind, quoted
from dflash2.weights.matrix import Weight


class DrafterGguf(GgufLayout):
    architecture = "dflash"
    model_type = "qwen3"  # whatever the target's family
    implements = (
        "attention.causal",
        "attention.sliding_window",
        "embedding_scale",
        "final_logit_softcapping",
        "logit_scale",
    )
    layer_prefix = "layers"
    names: ClassVar = {
        "fc": "fc",
        "enc.output_norm": "hidden_norm",
        "output_norm": "norm",
        "selector_hidden": "candidate_selector.hidden_projection",
        "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
        "selector_successor.weight": "candidate_selector.successor_codebook",
    }
    layer_names: ClassVar = GgufLayout.layer_names | {
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
    }

    def config(self) -> dict[str, Any]:
        """In the authors' layout, but for `num_target_layers`, which the file does not have."""
        files = self.files
        states = files.metadata.get("dflash.target_layers", list)
        if not 1 <= len(states) <= MAX_LAYERS or not all(is_kind(state, int) and state > 0 for state in states):
            files.metadata.fail("dflash.target_layers", f"must list layers counted from 1, not {quoted(states)}")
        own = {
            "block_size": self.optional("block_size", int),
            "mask_token_id": files.metadata.get("tokenizer.ggml.mask_token_id", int),
            "target_layer_ids": [state - 1 for state in states],
            "output_multiplier": self.optional("logit_scale", float),
            "final_logit_softcapping": self.optional("final_logit_softcapping", float),
            "input_embedding_scale": self.optional("embedding_scale", float),
        }
        has_selector = "selector_hidden.weight" in files.tensors
        if has_selector:
            names = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
            own |= {name: self.size(name, MAX_HEADS) for name in names}
        config = super().config() | {
            "architectures": [ARCHITECTURES["dflash2" if has_selector else "dflash"]],
            "dflash_config": {key: value for key, value in own.items() if value is not None},
            "is_causal": self.optional("attention.causal", bool),
        }
        if window := self.optional("attention.sliding_window", int):
            sliding = self.optional("attention.sliding_window_pattern", list) or [True] * self.depth
            config |= {
                "use_sliding_window": True,
                "sliding_window": window,
                "layer_types": layer_types(sliding, "sliding_attention"),
            }
        return config

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        if name.endswith("_codebook") and not isinstance(weight, Tensor):
            return weight.dequantise(torch.bfloat16)  # the type that the selector's kernel reads
        return weight
