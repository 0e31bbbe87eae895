// Products in 8-bit integers. Weights and activations each have a scale for every group of inputs.
//
// A group of a panel is [quads of inputs, panel width, 4] weights, each plus 128, and then a
// float16 scale for each output. A group's sum is an exact integer, so only the scaling rounds.
#pragma once

#include "tile.h"

namespace dflash2 {
namespace {

constexpr Index kGroupWeights = kGroup * kPanel, kGroupBytes = kGroupWeights + 2 * kPanel;

// The scale keeps each pair of neighbours within 128 together, which `dot_quads` needs.
void quantise(const Quantise& args, Index row) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Index groups = ceil_div(args.width, kGroup);
  for (Index g = 0; g < groups; ++g) {
    Vec values[kGroup / kLanes], peaks{}, total{};
    DFLASH2_UNROLL
    for (Index v = 0; v < kGroup / kLanes; ++v) {
      const Index at = g * kGroup + v * kLanes;
      values[v] = load(args.x + row * args.width + at, most(0, args.width - at));
      const Bits sizes = (Bits)values[v] & 0x7fffffff;
      peaks = larger((Vec)sizes + (Vec)swap_neighbours(sizes), peaks);
    }
    ByteGroup& out = args.out[row * groups + g];
    out.scale = largest(peaks) / 127;
    const float inverse = out.scale > 1e-30f ? 1 / out.scale : 0;
    DFLASH2_UNROLL
    for (Index v = 0; v < kGroup / kLanes; ++v) {
      const Vec shifted = values[v] * inverse + kRounder;
      store_low_bytes(out.values + v * kLanes, (Bits)shifted);
      total += shifted - kRounder;
    }
    const float rounded = sum(total);
    if (rounded == rounded) out.start = -kDotOffset * int32_t(rounded);
    else out.start = 0, out.scale = rounded;  // a NaN stays a NaN
  }
}

// As `tile`, for quantised rows and a panel of bytes. The prefetch moves on with each quad.
template <int Rows>
__attribute__((noinline)) void byte_tile(Strided<const ByteGroup> x, const uint8_t* panel, Index groups,
                                         Strided<float> out, Prefetch prefetch) {
  Vec totals[Rows][kVectors] = {};
  for (Index g = 0; g < groups; ++g, panel += 2 * kPanel) {
    Ints sums[Rows][kVectors];
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row)
      for (Ints& each : sums[row]) each = x[row][g].start + Ints{};
    _Pragma("GCC unroll 1")  // unrolled, the sums are reordered and no longer fit the registers
    for (Index quad = 0; quad < kGroup; quad += 4, panel += 4 * kPanel, prefetch.from += prefetch.step) {
      for (Index line = 0; line < 4 * kPanel; line += kCacheLine)
        __builtin_prefetch(prefetch.from + line, kRead, kSecondLevel);
      Bits weights[kVectors];
      DFLASH2_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = load<Bits>(panel + v * sizeof(Bits));
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Bits activations = load<uint32_t>(x[row][g].values + quad) + Bits{};
        DFLASH2_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = dot_quads(weights[v], activations, sums[row][v]);
      }
    }
    __builtin_prefetch(prefetch.from, kRead, kSecondLevel);
    prefetch.from += prefetch.step / 2;  // past the scales
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scales = widen(load<Halves>(panel + v * sizeof(Halves)));
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row)
        totals[row][v] = fma(__builtin_convertvector(sums[row][v], Vec), scales * x[row][g].scale, totals[row][v]);
    }
  }
  for (int row = 0; row < Rows; ++row)
    for (int v = 0; v < kVectors; ++v) store(out[row] + v * kLanes, totals[row][v]);
}

template <int Rows = kByteTileRows>
DFLASH2_INLINE void byte_tile(Index rows, Strided<const ByteGroup> x, const uint8_t* panel, Index groups,
                              Strided<float> out, Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return byte_tile<Rows - 1>(rows, x, panel, groups, out, prefetch);
  }
  byte_tile<Rows>(x, panel, groups, out, prefetch);
}

float byte_weight(const uint8_t* panel, Index output, Index input) {
  const uint8_t* group = panel + input / kGroup * kGroupBytes;
  const float scale = Float16::value(load<uint16_t>(group + kGroupWeights + 2 * output));
  return scale * (group[(input % kGroup / 4 * kPanel + output) * 4 + input % 4] - 128);
}

}  // namespace
}  // namespace dflash2
