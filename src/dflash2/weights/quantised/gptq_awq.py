"""GPTQ and AWQ: `scales * (code - zero)` for groups of inputs, with every tensor stored as [inputs, outputs].

Both pack `qzeros` along the outputs. GPTQ packs `qweight` along the inputs, and AWQ along the outputs.
"""

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields
from dflash2.weights import formats
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows
from dflash2.weights.quantised.layer import (
    ANOTHER_COPY,
    FLOATS,
    SYMMETRIC_BITS,
    Reader,
    StoredLayer,
    StoredMatrix,
    block_size,
    in_order,
    input_order,
    unpack_bits,
    words_for,
)

_GPTQ_BITS = (2, 4, 8)  # not 3, at which AutoGPTQ and GPTQModel have stored zero points differently


def gptq_reader(settings: Fields) -> Reader:
    layout = _choice(settings, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    usual_bits = settings.positive("bits", int, 4)
    group_size = settings.get("group_size", int, 128)

    def read(layer: StoredLayer) -> StoredMatrix | None:
        if "qweight" not in layer.parts:
            return None
        return _gptq_matrix(layer, usual_bits, group_size, zeros_less_one=layout == "gptq")

    return read


def awq_reader(settings: Fields) -> Reader:
    _choice(settings, ("version", "format"), ("gemm",))
    if (bits := settings.get("bits", int, 4)) != 4:
        settings.fail("bits", f"is {bits}, and AWQ is implemented for 4. {ANOTHER_COPY}", UnsupportedError)
    group_size = settings.get("group_size", int, 128)
    return lambda layer: _awq_matrix(layer, group_size) if "qweight" in layer.parts else None


def _choice(settings: Fields, keys: tuple[str, ...], implemented: tuple[str, ...]) -> str:
    """The packing that the first of `keys` in the config names. The default is the first that is `implemented`."""
    key = next((key for key in keys if key in settings.values), keys[0])
    value = settings.get(key, str, implemented[0]).lower()
    if value not in implemented:
        settings.fail(key, f"is {value!r}, not {' or '.join(implemented)}. {ANOTHER_COPY}", UnsupportedError)
    return value


def _group_size(layer: StoredLayer, inputs: int, groups: int, usual: int) -> int:
    """The config's `usual` size, unless this layer has its own, as GPTQModel's `dynamic` allows."""
    if usual > 0 and -(-inputs // usual) == groups:
        return min(usual, inputs)
    if inputs % groups:
        layer.damaged(f"has {groups} groups of scales, which do not divide its {inputs} inputs")
    return inputs // groups


def _gptq_matrix(layer: StoredLayer, usual_bits: int, usual_group_size: int, *, zeros_less_one: bool) -> StoredMatrix:
    words, outputs = layer.expect_matrix("qweight", ["I32"])
    groups, zero_words = layer.expect_matrix("qzeros", ["I32"])
    layer.expect("scales", FLOATS, (groups, outputs))
    # As with the group size, a layer may have its own bit width.
    bits = next((bits for bits in (usual_bits, *_GPTQ_BITS) if words_for(outputs, bits) == zero_words), None)
    if bits is None or bits not in _GPTQ_BITS:
        layer.unsupported(f"is packed at {bits or round(32 * zero_words / outputs)} bits, and not at 2, 4 or 8")
    inputs = words * 32 // bits
    if "g_idx" in layer.parts:
        layer.expect("g_idx", ["I32", "I64"], (inputs,))
    group_size = _group_size(layer, inputs, groups, usual_group_size)
    format = layer.format(formats.zero_point, bits, block_size(group_size, inputs), layer.float_type("scales"))

    def load() -> QuantisedMatrix:
        packed = layer.read("qweight").T
        scales = layer.read("scales").T
        zeros = _gptq_zeros(layer.read("qzeros"), bits, outputs, less_one=zeros_less_one).T
        order = input_order(layer, "g_idx", group_size)
        # A symmetric checkpoint stores the same zero point throughout. The format without them is smaller and faster.
        symmetric = bits in SYMMETRIC_BITS and bool((zeros == 2 ** (bits - 1)).all())

        def read(start: int, stop: int) -> QuantisedRows:
            codes = unpack_bits(packed[start:stop], bits, inputs)
            offsets = None if symmetric else zeros[start:stop].to(scales.dtype)
            return QuantisedRows(in_order(codes, order), scales[start:stop], offsets)

        loaded = formats.symmetric(bits, format.block_size, format.scale_dtype) if symmetric else format
        return QuantisedMatrix(loaded, (outputs, inputs), read, order)

    return StoredMatrix("GPTQ", format, (outputs, inputs), load)


def _gptq_zeros(packed: Tensor, bits: int, outputs: int, *, less_one: bool) -> Tensor:
    """[groups, outputs]. The first version of the format stores each zero point less one."""
    if less_one:
        # GPTQModel subtracts from whole words, where a zero point of 0 borrows from the next. So add to whole words.
        packed = packed + sum(1 << shift for shift in range(0, 32, bits))
    return unpack_bits(packed, bits, outputs)


def _awq_matrix(layer: StoredLayer, usual_group_size: int) -> StoredMatrix:
    inputs, words = layer.expect_matrix("qweight", ["I32"])
    groups, _ = layer.expect_matrix("scales", FLOATS)
    outputs = 8 * words
    layer.expect("scales", FLOATS, (groups, outputs))
    layer.expect("qzeros", ["I32"], (groups, words))
    group_size = _group_size(layer, inputs, groups, usual_group_size)
    format = layer.format(formats.zero_point, 4, block_size(group_size, inputs), layer.float_type("scales"))

    def load() -> QuantisedMatrix:
        packed = layer.read("qweight")
        zeros = layer.read("qzeros")
        scales = layer.read("scales").T

        def read(start: int, stop: int) -> QuantisedRows:
            offsets = _awq_rows(zeros, start, stop).to(scales.dtype)
            return QuantisedRows(_awq_rows(packed, start, stop), scales[start:stop], offsets)

        return QuantisedMatrix(format, (outputs, inputs), read)

    return StoredMatrix("AWQ", format, (outputs, inputs), load)


def _awq_rows(packed: Tensor, start: int, stop: int) -> Tensor:
    """[stop - start, n] codes, from [n, outputs / 8] words. A word's eight outputs lie in nibbles 0 4 1 5 2 6 3 7."""
    words = packed[:, start // 8 : -(-stop // 8)].T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for output, nibble in enumerate((0, 4, 1, 5, 2, 6, 3, 7)):
        codes[:, output] = (words >> 4 * nibble) & 15
    return codes.flatten(0, 1)[start % 8 :][: stop - start]
