"""FP8, NVFP4 and MXFP4 layers, and the quantisers that store nothing else: `fp8`, `mxfp4` and NVIDIA's ModelOpt."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields, is_kind
from dflash2.weights import formats
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows
from dflash2.weights.quantised.layer import (
    ANOTHER_COPY,
    FLOATS,
    Reader,
    ScaleGrid,
    Shape,
    StoredLayer,
    StoredMatrix,
    unpack_bits,
)

_DEFAULT_BLOCK = 128
_NVFP4_GROUP = 16
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def fp8_reader(settings: Fields) -> Reader:
    """`quant_method: fp8`. Despite its name, `weight_scale_inv` multiplies the weight, as `weight_scale` does."""
    tile = read_tile(settings, "weight_block_size") or (_DEFAULT_BLOCK, _DEFAULT_BLOCK)

    def read(layer: StoredLayer) -> StoredMatrix | None:
        if not has_coded_weight(layer):
            return None
        return fp8_matrix(layer, "weight_scale" if "weight_scale" in layer.parts else "weight_scale_inv", [tile])

    return read


def modelopt_reader(settings: Fields) -> Reader:
    layers = settings.section("quantized_layers")
    described = [settings, *map(layers.section, layers.values)]
    for each in described:
        if (algorithm := each.optional("quant_algo", str)) not in (None, *_MODELOPT_ALGORITHMS):
            each.fail(
                "quant_algo",
                f"is {algorithm!r}, a modelopt format that is not implemented. {ANOTHER_COPY}",
                UnsupportedError,
            )
    blocks = {
        each.positive("group_size", int, _DEFAULT_BLOCK)
        for each in described
        if each.values.get("quant_algo") == "FP8_PB_WO"
    }

    def read(layer: StoredLayer) -> StoredMatrix | None:
        if not has_coded_weight(layer):
            return None
        if layer.stored_type("weight") == "U8":
            return nvfp4_matrix(layer, "weight", "weight_scale_2", divides=False)
        return fp8_matrix(layer, "weight_scale", [(size, size) for size in blocks])

    return read


def mxfp4_reader(_: Fields) -> Reader:
    """`quant_method: mxfp4`, in which gpt-oss is published."""
    return lambda layer: mxfp4_matrix(layer, "blocks", "scales") if "blocks" in layer.parts else None


def has_coded_weight(layer: StoredLayer) -> bool:
    return layer.stored_type("weight") not in (None, *FLOATS)


def read_tile(settings: Fields, key: str) -> Shape | None:
    """The [rows, columns] of a block that shares a scale."""
    sizes = settings.optional(key, list)
    if sizes is None:
        return None
    if len(sizes) != 2 or not all(is_kind(size, int) and size > 0 for size in sizes):
        settings.fail(key, f"must be two whole numbers above zero, not {sizes!r}")
    return sizes[0], sizes[1]


def fp8_matrix(layer: StoredLayer, scale_part: str, tiles: Iterable[Shape]) -> StoredMatrix:
    """`weight` is E4M3 [outputs, inputs]. Its scales are by tensor, by row, or for one of the `tiles`."""
    shape = layer.expect_matrix("weight", ["F8_E4M3"])
    grid = ScaleGrid.of(layer, scale_part, shape, tiles)
    format = layer.format(formats.fp8, grid.block_size, layer.float_type(scale_part))

    def load() -> QuantisedMatrix:
        codes = layer.read("weight").view(torch.uint8)
        scales = layer.read(scale_part)

        def read(start: int, stop: int) -> QuantisedRows:
            _refuse_nan(layer, "weight", codes[start:stop])
            return QuantisedRows(codes[start:stop], grid.rows(scales, start, stop))

        return QuantisedMatrix(format, shape, read)

    return StoredMatrix("FP8", format, shape, load)


def nvfp4_matrix(layer: StoredLayer, codes_part: str, global_part: str, *, divides: bool) -> StoredMatrix:
    """Two E2M1 codes to a byte, an E4M3 `weight_scale` for each 16, and a global scale that multiplies or `divides`."""
    outputs, row_bytes = layer.expect_matrix(codes_part, ["U8"])
    inputs = 2 * row_bytes
    layer.expect("weight_scale", ["F8_E4M3"], (outputs, -(-inputs // _NVFP4_GROUP)))
    if math.prod(layer.expect(global_part, FLOATS)) != 1:
        layer.unsupported(f"has several values in its {global_part}")
    format = formats.nvfp4(inputs)

    def load() -> QuantisedMatrix:
        packed = layer.read(codes_part)
        group_scales = layer.read("weight_scale")
        _refuse_nan(layer, "weight_scale", group_scales.view(torch.uint8))
        global_scale = layer.read(global_part).float().reshape(1, 1)
        multiplier = global_scale.reciprocal() if divides else global_scale

        def read(start: int, stop: int) -> QuantisedRows:
            codes = unpack_bits(packed[start:stop], 4, inputs)
            return QuantisedRows(codes, multiplier.expand(stop - start, 1), group_scales=group_scales[start:stop])

        return QuantisedMatrix(format, (outputs, inputs), read)

    return StoredMatrix("NVFP4", format, (outputs, inputs), load)


def mxfp4_matrix(layer: StoredLayer, codes_part: str, scales_part: str) -> StoredMatrix:
    """Two E2M1 codes to a byte, and a power of two for each 32. Experts have a leading axis."""
    *rows, blocks = layer.expect(scales_part, ["U8"])
    outputs, inputs = math.prod(rows), blocks * formats.MXFP4.block_size
    codes_to_an_item = 8 if layer.stored_type(codes_part) == "U32" else 2
    if math.prod(layer.expect(codes_part, ["U8", "U32"])) * codes_to_an_item != outputs * inputs:
        layer.damaged(f"has a {codes_part} that does not match its {scales_part}")

    def load() -> QuantisedMatrix:
        packed = layer.read(codes_part).view(torch.uint8).view(outputs, -1)
        exponents = layer.read(scales_part).view(outputs, blocks)
        if exponents.max() == 255:
            layer.damaged(f"has NaN in its {scales_part}")

        def read(start: int, stop: int) -> QuantisedRows:
            return QuantisedRows(
                unpack_bits(packed[start:stop], 4, inputs), formats.mxfp4_scales(exponents[start:stop])
            )

        return QuantisedMatrix(formats.MXFP4, (outputs, inputs), read)

    return StoredMatrix("MXFP4", formats.MXFP4, (outputs, inputs), load)


def _refuse_nan(layer: StoredLayer, part: str, e4m3: Tensor) -> None:
    """Our kernels would read NaN as a number. Its codes are the two with all bits set but perhaps the sign."""
    if (e4m3 & 0x7F).max() == 0x7F:
        layer.damaged(f"has NaN in its {part}")
