"""Random matrices in every quantised format."""

import torch

from dflash2.weights import formats
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows

_GGUF = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ3_S"]
_GGUF += ["IQ3_XXS", "IQ2", "IQ1", "MXFP4"]
FORMATS = {name: getattr(formats, name) for name in [*_GGUF, "INT8"]} | {
    "symmetric4-bf16": formats.symmetric(4, 128, torch.bfloat16),
    "symmetric8-f32": formats.symmetric(8, 1024, torch.float32),
    "affine2": formats.affine(2, 64),
    "affine3": formats.affine(3, 64, torch.bfloat16),
    "affine6": formats.affine(6, 64, torch.float32),
    "affine8": formats.affine(8, 64),
    "zero-point4": formats.zero_point(4, 128),
    "zero-point8": formats.zero_point(8, 32, torch.bfloat16),
    "fp8": formats.fp8(128),
    "fp8-bf16": formats.fp8(1024, torch.bfloat16),
    "nvfp4": formats.nvfp4(1024),
}
_UNSIGNED_GROUP_TERMS = {"q2_k": 16, "q4_k": 64, "q5_k": 64}


def random_rows(format, outputs, inputs):
    """Codes and group terms over their whole range, with weights of about 1 / sqrt(inputs)."""
    codes = torch.randint(2**format.bits, (outputs, inputs), dtype=torch.uint8)
    if format.kernel == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    size = max(map(abs, format.table)) if format.table else 2**format.bits
    group_scales = group_offsets = None
    if format.group_size:
        shape = (2, outputs, -(-inputs // format.group_size))
        if format.group_dtype != torch.int8:
            terms = torch.randint(127, shape, dtype=torch.uint8).view(format.group_dtype)
        elif format.kernel in _UNSIGNED_GROUP_TERMS:
            terms = torch.randint(_UNSIGNED_GROUP_TERMS[format.kernel], shape, dtype=torch.int8)
        else:
            terms = torch.randint(-128, 128, shape, dtype=torch.int8)
        size *= max(1, float(terms.float().abs().max()) / 2)
        group_scales = terms[0]
        group_offsets = terms[1] if format.offsets else None

    scales = torch.randn(outputs, -(-inputs // format.block_size)) * 3 / size / inputs**0.5
    offsets = None
    if format.offsets == "added":
        offsets = (-scales * 2**format.bits * torch.rand_like(scales)).to(format.scale_dtype)
    elif format.offsets:
        offsets = torch.randint(2**format.bits + 1, scales.shape).to(format.scale_dtype)
    return QuantisedRows(codes, scales.to(format.scale_dtype), offsets, group_scales, group_offsets)


def random_matrix(format, outputs, inputs, input_order=None):
    return from_rows(format, random_rows(format, outputs, inputs), input_order)


def from_rows(format, rows, input_order=None):
    """A matrix whose rows are already unpacked."""
    return QuantisedMatrix(format, tuple(rows.codes.shape), lambda a, b: rows.apply(lambda x: x[a:b]), input_order)
