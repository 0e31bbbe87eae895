// Matmuls for the integer formats. A group's dot product is an exact integer, so only its scaling rounds, and the
// groups are added in order. Weights are unpacked once for all the rows of a tile.
#pragma once

#include "../tile.h"
#include "layout.h"

namespace dflash2 {
namespace {

template <int Id>
struct IntegerFormat {
  using Panel = Layout<Id>;
  static constexpr Traits kFormat = kTraits[Id];
  using Activations = ActivationGroup<kFormat.group, kFormat.centre, kFormat.limit>;
  static constexpr int kGroupQuads = kFormat.group / 4;
  // The loop over a group's quads is unrolled only as far as it must be, to keep the build short: up to where codes
  // start on a new word again. Sums that start from zero are unrolled whole, which saves their first addition.
  static constexpr int kUnrolledQuads = kFormat.centre && 8 % kFormat.bits == 0 ? 8 / kFormat.bits : kGroupQuads;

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
    for (int row = 0; row < Rows; ++row)
      for (Ints& sum : sums[row]) sum = (kFormat.centre ? x[row]->start : 0) + Ints{};

    DFLASH2_NO_UNROLL
    for (Index first = 0; first < kGroupQuads; first += kUnrolledQuads) {
      const Index skipped = first * kFormat.bits / 8 * Panel::kWordBytes;
      DFLASH2_UNROLL
      for (int i = 0; i < kUnrolledQuads; ++i) {
        const int quad = group * kGroupQuads + i;
        constexpr int kLines = kFormat.bits * Panel::kWordBytes / kCacheLine;
        for (int line = quad * kLines / kQuads; line < (quad + 1) * kLines / kQuads; ++line)
          __builtin_prefetch(ahead + skipped + line * kCacheLine, kRead, kSecondLevel);
        Bits weights[kVectors];
        DFLASH2_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = Panel::unpack(slice + skipped, quad, v);
        DFLASH2_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Bits activations = load<uint32_t>(x[row]->values + 4 * (first + i)) + Bits{};
          DFLASH2_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Ints& sum = sums[row][v];
            sum = Activations::kSmall ? dot_small(weights[v], activations, sum) : dot_quads(weights[v], activations, sum);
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
        const Ints sum = Activations::kSmall ? finish_small(sums[row][v]) : sums[row][v];
        Vec& total = totals[row][v];
        total = fma(to_float(sum), scale * x[row]->scale, total);
        if (kFormat.offsets) total = fma(offset, splat(x[row]->sum), total);
      }
    }
  }

  // Out of line, so that the loop has every register to itself.
  template <int Rows>
  __attribute__((noinline)) static void multiply(const Tile& args) {
    const Matrix matrix = args.matrix;
    Strided<const Activations> x{static_cast<const Activations*>(args.x), Activations::per_row(matrix.inputs)};
    const uint8_t* ahead = args.ahead;
    const Index header_step = uint32_t(Panel::header_bytes(matrix)) / uint32_t(args.tiles);
    const Index slice_step = uint32_t(Panel::kSliceBytes) / uint32_t(args.tiles);
    Vec totals[Rows][kVectors] = {};
    Scaling block;
    Panel::walk(
        matrix, args.panel,
        [&](const uint8_t* header) DFLASH2_INLINE_LAMBDA {
          block = Panel::block_scaling(matrix, header);
          for (Index line = 0; line < 2 * Panel::kTerms * kPanel; line += kCacheLine)
            __builtin_prefetch(ahead + line, kRead, kSecondLevel);
          ahead += header_step;
        },
        [&](const uint8_t* slice, Index) DFLASH2_INLINE_LAMBDA {
          DFLASH2_UNROLL
          for (int group = 0; group < Panel::kGroups; ++group, ++x.data)
            multiply_group(block, slice, group, x, ahead, totals);
          for (Index line = Panel::kBits * Panel::kWordBytes; line < Panel::kSliceBytes; line += kCacheLine)
            __builtin_prefetch(ahead + line, kRead, kSecondLevel);
          ahead += slice_step;
        });
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row)
      for (int v = 0; v < kVectors; ++v) store(args.out + row * kPanel + v * kLanes, totals[row][v]);
  }

  template <int Rows = kFormat.tile_rows>
  static void integer_tile(const Tile& args) {
    if constexpr (Rows > 1) {
      if (args.rows < Rows) return integer_tile<Rows - 1>(args);
    }
    multiply<Rows>(args);
  }

  // For activations that must not be rounded: dequantises a few slices at a time, and multiplies them as floats.
  static void float_tile(const Tile& args) {
    constexpr Index kInputsAtOnce = 4 * kSlice;
    const Matrix& matrix = args.matrix;
    const Index step = Panel::panel_bytes(matrix) / matrix.inputs / args.tiles;
    alignas(64) float weights[kInputsAtOnce][kPanel];
    alignas(64) float sums[kTileRows * kPanel];
    __builtin_memset(args.out, 0, args.rows * kPanel * sizeof(float));
    Scaling block;
    Panel::walk(
        matrix, args.panel, [&](const uint8_t* header) { block = Panel::block_scaling(matrix, header); },
        [&](const uint8_t* slice, Index input) {
          Panel::dequantise(block, slice, weights[input % kInputsAtOnce]);
          const Index first = input - input % kInputsAtOnce;
          const Index end = least(first + kInputsAtOnce, matrix.inputs);
          if (input + kSlice < end) return;
          tile<Float32>(args.rows, {static_cast<const float*>(args.x) + first, matrix.inputs}, weights[0], end - first,
                        {sums, kPanel}, {args.ahead + first * step, step});
          DFLASH2_NO_UNROLL
          for (Index i = 0; i < args.rows * kPanel; i += kLanes) store(args.out + i, load(args.out + i) + load(sums + i));
        });
  }

  static constexpr Format entry() {
    return {kFormat.name,           Panel::panel_bytes, Panel::take_row,  float_tile, Panel::repack_row,
            Activations::quantise_row, Activations::row_bytes, integer_tile<>, kFormat.tile_rows};
  }
};

}  // namespace
}  // namespace dflash2
