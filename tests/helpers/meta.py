"""Models at their real sizes on meta tensors, which have shapes and take no memory."""

from dataclasses import replace

import torch

from dflash2.weights import formats
from dflash2.weights.matrix import QuantisedMatrix
from dflash2.weights.packed import PackedMatrix
from helpers.quantised import random_rows

META = torch.device("meta")


class _OneChunk(QuantisedMatrix):
    def chunks(self, device=None):
        """Nothing is stored, so the first row may stand for all."""
        yield 0, self.read(0, 1)

    def __getitem__(self, rows):
        return replace(self, shape=(len(torch.arange(len(self))[rows]), self.shape[1]))


def meta_matrix(format, outputs, inputs):
    row = random_rows(format, 1, inputs).apply(lambda tensor: tensor.to(META))
    return _OneChunk(format, (outputs, inputs), lambda start, stop: row)


def loaded(model, *, quantised):
    """In bfloat16, or in the formats that llama.cpp's Q4_K_M gives each matrix."""
    shapes = model.shapes()
    depth = 1 + max(map(_layer, shapes))

    def read(name):
        if not quantised or len(shapes[name]) != 2 or name.endswith("codebook"):
            return torch.empty(shapes[name], dtype=torch.bfloat16, device=META)
        layer = _layer(name)
        favoured = not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2
        sensitive = name.endswith(("v_proj.weight", "in_proj_qkv.weight", "down_proj.weight"))
        more_bits = name == "lm_head.weight" or (favoured and sensitive)
        return meta_matrix(formats.Q6_K if more_bits else formats.Q4_K, *shapes[name])

    model.load(read)
    return model


def _layer(name):
    return int(name.partition("layers.")[2].partition(".")[0] or 0)


def held_bytes(model):
    packed = [module.weight for module in model.modules() if isinstance(getattr(module, "weight", None), PackedMatrix)]
    return sum(weight.nbytes for weight in [*packed, *model.parameters()])
