"""GGML's codebook types, in which an index picks the sizes of four or eight weights at once.

Each function takes the fields of blocks, [rows, blocks, bytes], and gives every weight a code in its format's table.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from dflash2.weights.matrix import QuantisedRows
from dflash2.weights.packing import Bytes, unpack_runs

Numbers = NDArray[np.integer]

# Seven stored sign bits, with an eighth that makes the number of negative weights even.
_WITH_PARITY = np.array([signs | (signs.bit_count() & 1) << 7 for signs in range(128)], np.uint8)


@cache
def _codebook(name: str) -> NDArray[np.unsignedinteger]:
    """Each entry as one integer, whose bytes are its weights' ranks among the type's sizes."""
    from gguf import quants  # which takes a moment to import

    kind = getattr(quants, name)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    return ranks.view(f"<u{ranks.shape[1]}")[:, 0]


def _ranks(name: str, indices: Numbers) -> Bytes:
    return _codebook(name).take(indices).view(np.uint8)


def _fields(words: Numbers, width: int, count: int) -> Numbers:
    """The lowest `count` fields of each word, one after another."""
    fields = words[..., None] >> np.arange(0, width * count, width, dtype=words.dtype) & 2**width - 1
    return fields.reshape(*words.shape[:2], -1)


def _signed(ranks: Bytes, signs: Bytes, bits: int) -> Bytes:
    codes = (ranks + 2 ** (bits - 1)) ^ unpack_runs(signs, 1, 1) * (2**bits - 1)
    return codes.astype(np.uint8, copy=False)


def _rows(codes: Bytes, d: NDArray[np.unsignedinteger], scales: Numbers, groups: int) -> QuantisedRows:
    """A block has `groups` in the format. It may store fewer `scales`, each of which then serves two."""
    odd = (2 * scales + 1).astype(np.int8).repeat(groups // scales.shape[-1], -1)
    blocks, of_groups = (torch.from_numpy(each.copy()).flatten(1) for each in (d.view(np.float16), odd))
    return QuantisedRows(torch.from_numpy(codes).flatten(1), blocks, group_scales=of_groups)


def iq3_s(d: Bytes, index_low: Bytes, index_high: Bytes, signs: Bytes, scales: Bytes) -> QuantisedRows:
    ranks = _ranks("IQ3_S", index_low | unpack_runs(index_high, 1, 1).astype(np.uint16) << 8)
    return _rows(_signed(ranks, signs, 4), d, unpack_runs(scales, 4, 1), 8)


def iq3_xxs(d: Bytes, indices: Bytes, signs_and_scales: Bytes) -> QuantisedRows:
    words = signs_and_scales.view("<u4")
    return _rows(_signed(_ranks("IQ3_XXS", indices), _WITH_PARITY[_fields(words, 7, 4)], 4), d, words >> 28, 8)


def iq2_xxs(d: Bytes, groups: Bytes) -> QuantisedRows:
    """Each 32 weights have a word of four indices, and a word of signs and a scale."""
    indices, words = groups.view("<u4")[..., ::2], groups.view("<u4")[..., 1::2]
    ranks = _ranks("IQ2_XXS", _fields(indices, 8, 4))
    return _rows(_signed(ranks, _WITH_PARITY[_fields(words, 7, 4)], 3), d, words >> 28, 16)


def iq2_xs(d: Bytes, indices_and_signs: Bytes, scales: Bytes) -> QuantisedRows:
    words = indices_and_signs.view("<u2")
    return _rows(_signed(_ranks("IQ2_XS", words & 511), _WITH_PARITY[words >> 9], 3), d, unpack_runs(scales, 4, 1), 16)


def iq2_s(d: Bytes, index_low: Bytes, signs: Bytes, index_high: Bytes, scales: Bytes) -> QuantisedRows:
    ranks = _ranks("IQ2_S", index_low | unpack_runs(index_high, 2, 1).astype(np.uint16) << 8)
    return _rows(_signed(ranks, signs, 3), d, unpack_runs(scales, 4, 1), 16)


def _shifted_ternary(indices: Numbers, lowered: Numbers) -> Bytes:
    """A weight is -1, 0 or 1, plus an eighth, or minus one where it is `lowered`."""
    return 2 * _ranks("IQ1_S", indices) + 2 - lowered.astype(np.uint8).repeat(256 // lowered.shape[-1], -1)


def iq1_s(d: Bytes, index_low: Bytes, rest: Bytes) -> QuantisedRows:
    words = rest.view("<u2")
    return _rows(_shifted_ternary(index_low | _fields(words, 3, 4) << 8, words >> 15), d, words >> 12 & 7, 16)


def iq1_m(index_low: Bytes, index_high: Bytes, scales: Bytes) -> QuantisedRows:
    """The block's own scale is spread over the top nibbles of the four words of group scales."""
    words = scales.view("<u2")
    d = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(-1, np.uint16, keepdims=True)
    nibbles = unpack_runs(index_high, 4, 1).astype(np.uint16)
    return _rows(_shifted_ternary(index_low | (nibbles & 7) << 8, nibbles >> 3), d, _fields(words, 3, 4), 16)
