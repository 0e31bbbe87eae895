"""Qwen3.8-27B and its drafter on meta tensors, with the shapes and the mix of types of their published GGUF files."""

import math
from collections import Counter

import torch

from dflash2.loader.drafter import LoadedDrafter
from dflash2.models.decoder import LanguageModel
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.fields import Fields
from dflash2.weights import formats
from dflash2.weights.base import StoredWeights
from helpers import published
from helpers.meta import META, meta_matrix

CONFIG = Fields(published.TARGETS["Qwen3.8-27B"] | {"max_position_embeddings": 262144}, "Qwen3.8-27B")
# Of the weights in Unsloth's UD-Q4_K_M, which picks a type for each tensor.
UD_SHARES = {"IQ4_XS": 0.35, "Q5_K": 0.27, "Q4_K": 0.24, "Q6_K": 0.07, "Q3_K": 0.027, "IQ4_NL": 0.03, "IQ3_S": 0.01}
UD_SHARES["Q8_0"] = 0.003


def unsloth(shapes):
    """Each matrix takes the type that is furthest below its share."""
    types = {"model.embed_tokens.weight": "Q4_K", "lm_head.weight": "Q6_K"}
    total = sum(map(math.prod, shapes.values()))
    counts = Counter({kind: math.prod(shapes[name]) for name, kind in types.items()})
    for name in sorted(shapes.keys() - types.keys()):
        types[name] = min(UD_SHARES, key=lambda kind: counts[kind] / total / UD_SHARES[kind])
        counts[types[name]] += math.prod(shapes[name])
    return types


def ggml_org(shapes):
    """Its Q4_K_M has Q8_0 in the mixers, and Q6_K in the LM head."""
    return {name: "Q8_0" if "_attn." in name else "Q6_K" if "lm_head" in name else "Q4_K" for name in shapes}


def drafter_q4_k_m(shapes):
    favoured = [f"layers.{i}.{part}.weight" for i in (2, 4) for part in ("self_attn.v_proj", "mlp.down_proj")]
    return {name: "Q6_K" if name in favoured else "Q4_K" for name in shapes if "codebook" not in name}


class MetaWeights(StoredWeights):
    quantisation = "GGUF"

    def __init__(self, shapes, recipe):
        self._shapes = shapes
        types = recipe({name: shape for name, shape in shapes.items() if len(shape) == 2})
        self._formats = {name: getattr(formats, kind) for name, kind in types.items()}
        self.size = self.size_of(shapes)

    @property
    def names(self):
        return self._shapes.keys()

    def shape(self, name):
        return self._shapes[name]

    def dtype(self, name):
        return torch.bfloat16

    def size_of(self, names):
        bits = {name: self._formats[name].bits_per_weight if name in self._formats else 16 for name in names}
        return sum(math.prod(self._shapes[name]) * each for name, each in bits.items()) // 8

    def read(self, name):
        if name in self._formats:
            return meta_matrix(self._formats[name], *self._shapes[name])
        return torch.empty(self._shapes[name], dtype=torch.bfloat16, device=META)

    def _mismatch(self, faults):
        return faults


def target_weights(ops, recipe):
    shapes = LanguageModel(ops, published.target("Qwen3.8-27B"), tied=False).shapes()
    for name in [name for name in shapes if name.endswith("self_attn.gate_proj.weight")]:
        rows, columns = shapes.pop(name)
        shapes[name.replace("gate_proj", "q_proj")] = 2 * rows, columns
    return MetaWeights(shapes, recipe)


def target(ops, recipe):
    return BuiltinTarget(CONFIG, target_weights(ops, recipe), ops)


class DrafterInFourBits:
    """In place of `DrafterFiles`."""

    config = published.parse(published.NATIVE["Qwen3.8-27B-DFlash2"][0])
    compact = reduced_vocabulary = False
    quantised = True

    def __init__(self, ops):
        weights = MetaWeights(Drafter(ops, self.config).shapes(), drafter_q4_k_m)
        self.read, self.check, self.size = weights.read, weights.check, weights.size

    def check_target(self, sizes):
        pass

    def frequent_tokens(self):
        return None

    def own_head(self):
        return None


def drafter(target):
    return LoadedDrafter(DrafterInFourBits(target.ops), target)
