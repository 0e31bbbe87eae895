// Matmuls for the integer formats. A group's dot product is an exact integer, so only its scaling rounds, and the
// groups are added in order. Weights are unpacked once for all the rows of a tile.
#pragma once

#include "dequantised.h"
#include "layout.h"

namespace dflash2 {
namespace {

DFLASH2_INLINE void prefetch_weights(const uint8_t* from, int first_line, int end_line) {
  DFLASH2_UNROLL
  for (int line = first_line; line < end_line; ++line)
    __builtin_prefetch(from + line * kCacheLine, kRead, kSecondLevel);
}

template <int Id>
struct IntegerFormat {
  using Panel = Layout<Id>;
  static constexpr Traits kFormat = kTraits[Id];
  using Activations = ActivationGroup<kFormat.group, kFormat.centre, kFormat.limit>;
  static constexpr int kGroupQuads = kFormat.group / 4;
  static constexpr int kLines = kFormat.bits * Panel::kWordBytes / kCacheLine;  // of a slice's codes
  // Levels of 8 bits gain nothing from a group that is unrolled whole, so to keep the build short, their loop over its
  // quads is unrolled only up to where codes start on a new word again.
  static constexpr int kUnrolledQuads = Activations::kSmall || 8 % kFormat.bits ? kGroupQuads : 8 / kFormat.bits;

  // Where a group's scale can be applied to its integer sum for free, the totals are kept in units of the current
  // block's scale. That saves one multiplication for each group and row, of about twenty.
  static constexpr bool kInBlockUnits =
      kFinishMultipliesFree && Activations::kSmall && kFormat.group_terms == GroupTerms::int8;

  static constexpr int kLargestWeight = kFormat.centre ? kFormat.centre : (1 << kFormat.bits) - 1;
  static_assert(!Activations::kSmall || kLargestWeight * 127 * kFormat.group / 2 <= INT16_MAX,
                "half of a group's products must fit 16 bits together");

  // Adds one group of a slice to the totals. `x` is that group of the first row.
  template <int Rows>
  static DFLASH2_INLINE void multiply_group(const Scaling& block, const uint8_t* slice, int group,
                                            Strided<const Activations> x, const uint8_t* ahead,
                                            Vec (&totals)[Rows][kVectors]) {
    Ints sums[Rows][kVectors];
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DFLASH2_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = (kFormat.centre ? x[row]->start : 0) + Ints{};
    }

    DFLASH2_NO_UNROLL
    for (Index first = 0; first < kGroupQuads; first += kUnrolledQuads) {
      const Index skipped = first * kFormat.bits / 8 * Panel::kWordBytes;
      DFLASH2_UNROLL
      for (int i = 0; i < kUnrolledQuads; ++i) {
        const int quad = group * kGroupQuads + i;
        prefetch_weights(ahead + skipped, quad * kLines / kQuads, (quad + 1) * kLines / kQuads);
        Bits weights[kVectors];
        DFLASH2_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = Panel::unpack(slice + skipped, quad, v);
        DFLASH2_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Bits activations = load<uint32_t>(x[row]->values + 4 * (first + i)) + Bits{};
          DFLASH2_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Ints& sum = sums[row][v];
            sum =
                Activations::kSmall ? dot_small(weights[v], activations, sum) : dot_quads(weights[v], activations, sum);
            pin(sum);
          }
        }
      }
    }

    const Scaling scaling = Panel::group_scaling(block, slice, group);
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = scaling.scales[v];
      const Vec offset = kFormat.centre ? fma(scale, splat(kFormat.centre), scaling.offsets[v]) : scaling.offsets[v];
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints sum = sums[row][v];
        Vec& total = totals[row][v];
        if constexpr (kInBlockUnits)
          total = fma(to_float(finish_small(sum, load_bytes(Panel::group_terms(slice, group, v)))),
                      splat(x[row]->scale), total);
        else total = fma(to_float(Activations::kSmall ? finish_small(sum) : sum), scale * x[row]->scale, total);
        if constexpr (kFormat.offsets) total = fma(offset, splat(x[row]->sum), total);
      }
    }
  }

  // Makes a new block's scale the unit of its scaling and of the totals.
  template <int Rows>
  static DFLASH2_INLINE void change_units(Vec (&units)[kVectors], Scaling& block, Vec (&totals)[Rows][kVectors]) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec unit = block.scales[v] + 0x1p-60f;  // this changes no float16 but zero
      const Vec inverse = 1 / unit;
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row) totals[row][v] *= units[v] * inverse;
      units[v] = unit;
      block.scales[v] = splat(1);
      block.offsets[v] *= inverse;
    }
  }

  // Out of line, so that the loop has every register to itself.
  template <int Rows>
  DFLASH2_OUT_OF_LINE static void multiply(const Tile& args) {
    const Matrix matrix = args.matrix;
    Strided<const Activations> x{static_cast<const Activations*>(args.x), Activations::per_row(matrix.inputs)};
    const Index header_bytes = Panel::header_bytes(matrix);
    const Index header_step = uint32_t(header_bytes) / uint32_t(args.tiles);
    const Index slice_step = uint32_t(Panel::kSliceBytes) / uint32_t(args.tiles);
    const uint8_t* at = args.panel;
    const uint8_t* ahead = args.ahead;
    Vec totals[Rows][kVectors] = {};
    Vec units[kVectors] = {};
    Scaling block{};
    Index block_end = 0;
    // One loop, since setting up an inner one costs a tenth of a block that is a single slice.
    DFLASH2_NO_UNROLL
    for (Index input = 0; input < matrix.inputs; input += kSlice) {
      if (input == block_end) {
        block = Panel::block_scaling(matrix, at);
        if constexpr (kInBlockUnits) change_units(units, block, totals);
        prefetch_weights(ahead, 0, ceil_div(2 * Panel::kTerms * kPanel, kCacheLine));
        at += header_bytes;
        ahead += header_step;
        block_end += matrix.block_size;
      }
      DFLASH2_UNROLL
      for (int group = 0; group < Panel::kGroups; ++group, ++x.data) multiply_group(block, at, group, x, ahead, totals);
      prefetch_weights(ahead, kLines, ceil_div(Panel::kSliceBytes, kCacheLine));
      at += Panel::kSliceBytes;
      ahead += slice_step;
    }
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row)
        store(args.out + row * kPanel + v * kLanes, kInBlockUnits ? totals[row][v] * units[v] : totals[row][v]);
    }
  }

  template <int Rows = kFormat.tile_rows>
  static void rounded_tile(const Tile& args) {
    if constexpr (Rows > 1) {
      if (args.rows < Rows) return rounded_tile<Rows - 1>(args);
    }
    multiply<Rows>(args);
  }

  static constexpr Format entry() {
    Format format{kFormat.name, Panel::panel_bytes, take_dequantised_row, dequantised_tile, Panel::repack_row};
    format.dequantise_slice = Panel::dequantise_slice;
    format.quantise_row = Activations::quantise_row;
    format.quantised_row_bytes = Activations::row_bytes;
    format.rounded_tile = rounded_tile<>;
    format.rounded_tile_rows = kFormat.tile_rows;
    return format;
  }
};

}  // namespace
}  // namespace dflash2
