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

  // Where the block and the slice of an input start in their panel.
  static Index block_at(const Matrix& matrix, Index input) {
    const Index block = uint32_t(input) / uint32_t(matrix.block_size);
    return block * (header_bytes(matrix) + matrix.block_size / kSlice * kSliceBytes);
  }

  static Index slice_at(const Matrix& matrix, Index input) {
    const Index block = uint32_t(input) / uint32_t(matrix.block_size);
    return (block + 1) * header_bytes(matrix) + input / kSlice * kSliceBytes;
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
      if (kFormat.table.step != 1) block.scales[v] *= kFormat.table.step;
    }
    return block;
  }

  static DFLASH2_INLINE const uint8_t* group_terms(const uint8_t* slice, int group, int v) {
    return slice + group * kGroupBytes + v * kLanes;
  }

  static DFLASH2_INLINE Scaling group_scaling(Scaling block, const uint8_t* slice, int group) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const uint8_t* terms = group_terms(slice, group, v);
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

  // The weights of the slice that starts at `input`, as [inputs, panel width].
  static void dequantise_slice(const Matrix& matrix, const uint8_t* panel, Index input, float* out) {
    constexpr int kZero = kFormat.offsets ? 0 : kFormat.centre;
    const Scaling block = block_scaling(matrix, panel + block_at(matrix, input));
    const uint8_t* slice = panel + slice_at(matrix, input);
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

  static void repack_row(const Repack& args, Index row, const uint8_t* codes) {
    const Matrix& matrix = args.matrix;
    const Index inputs = matrix.inputs;
    const Index output = (args.first_row + row) % kPanel;
    const Index groups = ceil_div(inputs, kFormat.group);
    uint8_t last_codes[kSlice] = {};  // of a slice that falls short
    __builtin_memcpy(last_codes, codes + inputs - inputs % kSlice, inputs % kSlice);
    uint8_t* panel = matrix.panels + (args.first_row + row) / kPanel * panel_bytes(matrix);
    Index block = row * ceil_div(inputs, matrix.block_size);
    for (Index first = 0; first < inputs; first += matrix.block_size, ++block) {
      uint8_t* header = panel + block_at(matrix, first);
      copy_scale(args.scales, block, matrix.scale_type, header, output);
      if (kFormat.offsets) copy_scale(args.offsets, block, matrix.scale_type, header, kPanel + output);

      uint8_t* slice = header + header_bytes(matrix);
      const Index end = least(first + matrix.block_size, inputs);
      for (Index input = first; input < end; input += kSlice, slice += kSliceBytes) {
        const Index group = input / kFormat.group;
        for (int g = 0; kGroupBytes > 0 && g < kGroups && group + g < groups; ++g)
          pack_group_terms(args, row * groups + group + g, slice + g * kGroupBytes + output);
        const bool whole = input + kSlice <= inputs;
        pack_codes(whole ? codes + input : last_codes, slice, output);
      }
    }
  }
};

}  // namespace
}  // namespace dflash2
