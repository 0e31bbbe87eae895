"""compressed-tensors, which llm-compressor writes: packed or plain integers, FP8, NVFP4 and MXFP4.

A layer's format is told from its tensors. So the config's `targets`, which are patterns over the module names of
whichever class loaded the model, need no matching; the config gives only the bit widths and tiles that may occur.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields
from dflash2.weights import formats
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows
from dflash2.weights.quantised.floats import fp8_matrix, has_coded_weight, mxfp4_matrix, nvfp4_matrix, read_tile
from dflash2.weights.quantised.layer import (
    ANOTHER_COPY,
    FLOATS,
    SYMMETRIC_BITS,
    Reader,
    ScaleGrid,
    Shape,
    StoredLayer,
    StoredMatrix,
    in_order,
    input_order,
    unpack_bits,
    words_for,
)

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_INTEGERS = ("I32", "I64")


def compressed_tensors_reader(settings: Fields) -> Reader:
    groups = settings.section("config_groups")
    schemes = [scheme for scheme in map(groups.section, groups.values) if "weights" in scheme.values]
    _check_implemented(settings, schemes)
    weights = [scheme.section("weights") for scheme in schemes]
    integer_weights = [each for each in weights if each.get("type", str, "int") == "int"]
    bit_widths = {each.positive("num_bits", int, 8) for each in integer_weights}
    tiles = {tile for each in weights if (tile := _tile(each))}
    all_asymmetric = not any(each.get("symmetric", bool, True) for each in integer_weights)

    def read(layer: StoredLayer) -> StoredMatrix | None:
        if layer.stored_type("weight_packed") == layer.stored_type("weight_scale") == "U8":
            return mxfp4_matrix(layer, "weight_packed", "weight_scale")
        if layer.stored_type("weight_packed") == "U8":
            return nvfp4_matrix(layer, "weight_packed", "weight_global_scale", divides=True)
        packed = "weight_packed" in layer.parts
        if packed or layer.stored_type("weight") == "I8":
            if integer_weights and all_asymmetric and "weight_zero_point" not in layer.parts:
                layer.damaged("has no weight_zero_point")
            return _packed_matrix(layer, bit_widths, tiles) if packed else _int8_matrix(layer, tiles)
        return fp8_matrix(layer, "weight_scale", tiles) if has_coded_weight(layer) else None

    return read


def _check_implemented(settings: Fields, schemes: list[Fields]) -> None:
    def refuse(fields: Fields, key: str, what: str) -> None:
        fields.fail(key, f"{what}, which is not implemented. {ANOTHER_COPY}", UnsupportedError)

    if schemes:  # without any, only activations or the KV cache were quantised
        for each in (settings, *schemes):
            if (format := each.optional("format", str)) not in (None, *_FORMATS):
                refuse(each, "format", f"is {format!r}")
    if (sparsity := settings.section("sparsity_config").get("format", str, "dense")) != "dense":
        refuse(settings, "sparsity_config", f"has the format {sparsity!r}")
    if settings.values.get("transform_config"):
        refuse(settings, "transform_config", "asks for rotated weights")


def _tile(weights: Fields) -> Shape | None:
    group_size = weights.get("group_size", int, -1)
    return (1, group_size) if group_size > 0 else read_tile(weights, "block_structure")


def _packed_matrix(layer: StoredLayer, bit_widths: Collection[int], tiles: Collection[Shape]) -> StoredMatrix:
    """`weight_packed` is [outputs, words] of unsigned codes."""
    outputs, words = layer.expect_matrix("weight_packed", ["I32"])
    layer.expect("weight_shape", _INTEGERS, (2,))
    stated_outputs, inputs = layer.read("weight_shape").tolist()
    fitting = [bits for bits in bit_widths if words_for(inputs, bits) == words]
    if stated_outputs != outputs or len(fitting) != 1:
        layer.damaged(
            f"has a weight_packed of shape {[outputs, words]}, which the config's num_bits do not explain "
            f"for {[stated_outputs, inputs]}"
        )
    (bits,) = fitting
    return _integer_matrix(
        layer, "weight_packed", (outputs, inputs), bits, tiles, lambda rows: unpack_bits(rows, bits, inputs)
    )


def _int8_matrix(layer: StoredLayer, tiles: Collection[Shape]) -> StoredMatrix:
    """`weight` is [outputs, inputs] of signed bytes. Flipping the top bit adds 128, which makes them unsigned."""
    shape = layer.expect_matrix("weight", ["I8"])
    return _integer_matrix(layer, "weight", shape, 8, tiles, lambda rows: rows.view(torch.uint8) ^ 0x80)


def _integer_matrix(
    layer: StoredLayer, part: str, shape: Shape, bits: int, tiles: Collection[Shape], unpack: Callable[[Tensor], Tensor]
) -> StoredMatrix:
    """`weight_scale * (code - weight_zero_point)`. Without a zero point, the middle code is zero."""
    grid = ScaleGrid.of(layer, "weight_scale", shape, tiles)
    dtype = layer.float_type("weight_scale")
    middle = 2 ** (bits - 1)
    packed_zeros = layer.stored_type("weight_zero_point") == "I32"  # packed along the outputs
    if packed_zeros:
        layer.expect("weight_zero_point", ["I32"], (words_for(grid.counts[0], bits), grid.counts[1]))
    elif "weight_zero_point" in layer.parts:
        layer.expect("weight_zero_point", ["I8"], layer.expect("weight_scale", FLOATS))
    if "weight_g_idx" in layer.parts:
        layer.expect("weight_g_idx", _INTEGERS, shape[1:])
    symmetric = "weight_zero_point" not in layer.parts and bits in SYMMETRIC_BITS
    format = layer.format(formats.symmetric if symmetric else formats.zero_point, bits, grid.block_size, dtype)

    def read_zeros() -> Tensor:
        if packed_zeros:
            return unpack_bits(layer.read("weight_zero_point").T, bits, grid.counts[0]).T.to(dtype)
        if "weight_zero_point" in layer.parts:
            return layer.read("weight_zero_point").to(dtype) + middle
        return torch.full(grid.counts, middle, dtype=dtype)

    def load() -> QuantisedMatrix:
        stored = layer.read(part)
        scales = layer.read("weight_scale")
        zeros = None if symmetric else read_zeros()
        order = input_order(layer, "weight_g_idx", grid.tile[1])

        def read(start: int, stop: int) -> QuantisedRows:
            codes = unpack(stored[start:stop])
            return QuantisedRows(
                in_order(codes, order),
                grid.rows(scales, start, stop),
                None if zeros is None else grid.rows(zeros, start, stop),
            )

        return QuantisedMatrix(format, shape, read, order)

    return StoredMatrix(f"INT{bits}", format, shape, load)
