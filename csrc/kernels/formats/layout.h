// Where the integer formats keep their codes and scales in a panel: writing them, and reading them back.
//
//   panel = block, block, ...
//   block = scales, offsets, slice, slice, ...            a float for each output
//   slice = group scales, group offsets, code words       32 inputs; a byte for each group and output
//
// A format leaves out the terms that it does not have. A slice has as many code words as a code has bits, and a word
// is [panel width, 4] bytes. Byte i of an output, through all the words, is a little-endian stream of eight codes:
// those of inputs i, i + 4, ..., i + 28. So a shift and a mask turn a word into a quad of inputs for every output.
#pragma once

#include "activations.h"
#include "scales.h"

namespace dflash2 {
namespace {

constexpr int kQuads = kSlice / 4;

constexpr uint32_t low_bits_of_each_byte(int count) { return ((1u << count) - 1) * 0x01010101u; }

// A weight is `scale * level + offset`, for each output of a panel.
struct Scaling {
  Vec scales[kVectors];
  Vec offsets[kVectors];
};

template <int Id>
struct Layout {
  static constexpr Traits kFormat = kTraits[Id];
  static constexpr int kBits = kFormat.bits;
  static constexpr int kGroups = kSlice / kFormat.group;  // in a slice
  static constexpr int kTerms = kFormat.offsets ? 2 : 1;
  static constexpr int kGroupBytes = kFormat.group_terms == GroupTerms::none   ? 0
                                     : kFormat.group_terms == GroupTerms::int8 ? kTerms * kPanel
                                                                               : kPanel;
  static constexpr Index kCodesAt = kGroups * kGroupBytes;
  static constexpr Index kWordBytes = 4 * kPanel;
  static constexpr Index kSliceBytes = kCodesAt + kBits * kWordBytes;

  static Index header_bytes(const Matrix& matrix) { return kTerms * kPanel * scale_bytes(matrix.scale_type); }

  static Index panel_bytes(const Matrix& matrix) {
    const Index blocks = ceil_div(matrix.inputs, matrix.block_size);
    return blocks * header_bytes(matrix) + ceil_div(matrix.inputs, kSlice) * kSliceBytes;
  }

  // Calls `on_block(header)` for each block, then `on_slice(slice, first input)` for each of its slices.
  template <class Byte, class OnBlock, class OnSlice>
  static DFLASH2_INLINE void walk(const Matrix& matrix, Byte* at, OnBlock on_block, OnSlice on_slice) {
    const Index inputs = matrix.inputs;
    const Index block_size = matrix.block_size;
    const Index header = header_bytes(matrix);
    for (Index input = 0; input < inputs;) {
      on_block(at);
      at += header;
      const Index end = least(input + block_size, inputs);
      DFLASH2_NO_UNROLL
      do {
        on_slice(at, input);
        at += kSliceBytes;
        input += kSlice;
      } while (input < end);
    }
  }

  static DFLASH2_INLINE Scaling block_scaling(const Matrix& matrix, const uint8_t* header) {
    Scaling block{};
    load_scales(header, matrix.scale_type, block.scales);
    if (kFormat.offsets) load_scales(header + header_bytes(matrix) / 2, matrix.scale_type, block.offsets);
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kFormat.offsets && kGroupBytes == 0 && matrix.zero_points) block.offsets[v] *= -block.scales[v];
      // `load_e4m3` divides by 256, and the table holds twice the levels.
      if (kFormat.group_terms == GroupTerms::e4m3) block.scales[v] *= 128;
    }
    return block;
  }

  static DFLASH2_INLINE Scaling group_scaling(Scaling block, const uint8_t* slice, int group) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const uint8_t* terms = slice + group * kGroupBytes + v * kLanes;
      if constexpr (kFormat.group_terms == GroupTerms::int8) {
        block.scales[v] *= to_float(load_bytes(terms));
        if (kFormat.offsets) block.offsets[v] *= to_float(load_bytes(terms + kPanel));
      } else if constexpr (kFormat.group_terms == GroupTerms::nibbles) {
        block.scales[v] *= to_float(load_bytes(terms) & 15);
        block.offsets[v] *= to_float(load_bytes(terms) >> 4 & 15);
      } else if constexpr (kFormat.group_terms == GroupTerms::e4m3) {
        block.scales[v] *= load_e4m3(terms);
      }
    }
    return block;
  }

  // The table as `look_up` takes it, with the centre added.
  struct UnsignedTable {
    uint8_t entries[sizeof(Bytes)] = {};
    constexpr UnsignedTable() {
      for (size_t i = 0; i < sizeof entries; ++i) entries[i] = kFormat.table.levels[i % 16] + kFormat.centre;
    }
  };
  static constexpr UnsignedTable kTable{};

  // The unsigned weights of a quad of inputs, for one vector of outputs.
  static DFLASH2_INLINE Bits unpack(const uint8_t* slice, int quad, int v) {
    const uint8_t* word = slice + kCodesAt + quad * kBits / 8 * kWordBytes + v * sizeof(Bits);
    const int shift = quad * kBits % 8;
    const int here = least(kBits, 8 - shift);  // the other bits are in the next word
    Bits codes = load<Bits>(word) >> shift & low_bits_of_each_byte(here);
    if (here < kBits)
      codes |= load<Bits>(word + kWordBytes) << here & (low_bits_of_each_byte(kBits) - low_bits_of_each_byte(here));
    return kFormat.table ? look_up(load<Bytes>(kTable.entries), codes) : codes;
  }

  // A slice's weights, as [inputs, panel width].
  __attribute__((noinline)) static void dequantise(const Scaling& block, const uint8_t* slice, float* out) {
    constexpr int kZero = kFormat.offsets ? 0 : kFormat.centre;
    DFLASH2_NO_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Scaling group = group_scaling(block, slice, quad * kGroups / kQuads);
      DFLASH2_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bits levels = unpack(slice, quad, v);
        DFLASH2_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Vec scaled = to_float((Ints)(levels >> 8 * i & 255) - kZero) * group.scales[v];
          store(out + (4 * quad + i) * kPanel + v * kLanes, kFormat.offsets ? scaled + group.offsets[v] : scaled);
        }
      }
    }
  }

  static void take_row(const Matrix& matrix, const uint8_t* panel, Index output, float* out) {
    Scaling block;
    walk(
        matrix, panel, [&](const uint8_t* header) { block = block_scaling(matrix, header); },
        [&](const uint8_t* slice, Index first) {
          alignas(64) float weights[kSlice][kPanel];
          dequantise(block, slice, weights[0]);
          const Index count = least(kSlice, matrix.inputs - first);
          DFLASH2_NO_UNROLL
          for (Index i = 0; i < count; ++i) out[first + i] = weights[i][output];
        });
  }

  // `codes` are one output's 32, a byte each.
  static DFLASH2_INLINE void pack_codes(const uint8_t* codes, uint8_t* slice, Index output) {
    uint32_t words[kBits + 1] = {};
    DFLASH2_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const uint32_t four = load<uint32_t>(codes + 4 * quad);
      const int shift = quad * kBits % 8;
      const int here = least(kBits, 8 - shift);
      words[quad * kBits / 8] |= (four & low_bits_of_each_byte(here)) << shift;
      words[quad * kBits / 8 + 1] |= four >> here & low_bits_of_each_byte(kBits - here);
    }
    DFLASH2_UNROLL
    for (int word = 0; word < kBits; ++word)
      __builtin_memcpy(slice + kCodesAt + word * kWordBytes + 4 * output, &words[word], 4);
  }

  static DFLASH2_INLINE void pack_group_terms(const Repack& args, Index index, uint8_t* to) {
    to[0] = args.group_scales[index];
    if (kFormat.group_terms == GroupTerms::nibbles) to[0] |= args.group_offsets[index] << 4;
    else if (kFormat.offsets) to[kPanel] = args.group_offsets[index];
  }

  static void repack_row(const Repack& args, Index row) {
    const Matrix& matrix = args.matrix;
    const Index inputs = matrix.inputs;
    const Index output = (args.first_row + row) % kPanel;
    const Index groups = ceil_div(inputs, kFormat.group);
    const uint8_t* codes = args.codes + row * inputs;
    Index block = row * ceil_div(inputs, matrix.block_size);
    walk(
        matrix, matrix.panels + (args.first_row + row) / kPanel * panel_bytes(matrix),
        [&](uint8_t* header) {
          copy_scale(args.scales, block, matrix.scale_type, header, output);
          if (kFormat.offsets) copy_scale(args.offsets, block, matrix.scale_type, header, kPanel + output);
          ++block;
        },
        [&](uint8_t* slice, Index first) {
          const Index group = first / kFormat.group;
          for (int g = 0; kGroupBytes > 0 && g < kGroups && group + g < groups; ++g)
            pack_group_terms(args, row * groups + group + g, slice + g * kGroupBytes + output);
          if (first + kSlice <= inputs) return pack_codes(codes + first, slice, output);
          uint8_t padded[kSlice] = {};
          __builtin_memcpy(padded, codes + first, inputs - first);
          pack_codes(padded, slice, output);
        });
  }
};

}  // namespace
}  // namespace dflash2
