// Activations rounded to int8, for the integer matmuls. Each group of each row has its own scale, so rows stay
// independent, and an outlier coarsens only its own group.
#pragma once

#include "traits.h"

namespace dflash2 {
namespace {

constexpr Index kSlice = 32;  // inputs: rows of weights and of activations are padded to whole slices

template <int Size, int Centre, Limit Within>
struct ActivationGroup {
  // Whether the weights are small enough for `dot_small`.
  static constexpr bool kSmall = Within == Limit::each;

  int8_t values[Size];
  int32_t start;  // of the group's dot product: it subtracts the centre from every weight
  float scale;
  float sum;  // of the rounded activations, which a weight's offset multiplies

  static Index per_row(Index width) { return round_up(width, kSlice) / Size; }
  static Index row_bytes(Index width) { return per_row(width) * sizeof(ActivationGroup); }

  static void quantise_row(const float* x, Index width, void* out) {
    auto* groups = static_cast<ActivationGroup*>(out);
    const Index whole = width / kSlice * kSlice;
    quantise_groups(x, whole / Size, groups);
    if (whole == width) return;
    float padded[kSlice] = {};
    __builtin_memcpy(padded, x + whole, (width - whole) * sizeof(float));
    quantise_groups(padded, kSlice / Size, groups + whole / Size);
  }

  // Two loops, because the processor overlaps more groups when each one's chain of steps is short.
  DFLASH2_OUT_OF_LINE static void quantise_groups(const float* x, Index count, ActivationGroup* groups) {
    for (Index g = 0; g < count; ++g) groups[g].choose_scale(x + g * Size);
    for (Index g = 0; g < count; ++g) groups[g].round(x + g * Size);
  }

  static DFLASH2_INLINE Vec limited(Vec x) {
    if (Within == Limit::each) return magnitude(x);
    return larger(magnitude(x), magnitude(x + swap_neighbours(x)));
  }

  DFLASH2_INLINE void choose_scale(const float* x) {
    Vec peaks{};
    DFLASH2_UNROLL
    for (int i = 0; i < Size; i += kLanes) peaks = larger(limited(load(x + i)), peaks);
    scale = largest(peaks) / 127;
  }

  DFLASH2_INLINE void round(const float* x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Vec totals{};
    DFLASH2_UNROLL
    for (int i = 0; i < Size; i += kLanes) {
      const Vec shifted = load(x + i) * inverse + kRounder;
      store_low_bytes(values + i, (Bits)shifted);
      totals += shifted - kRounder;
    }
    const Quad by_position = fold(totals, [](auto a, auto b) { return a + b; });
    const float first = by_position[0] + by_position[1];
    const float second = by_position[2] + by_position[3];
    sum = (first + second) * scale;
    if (first + second != first + second) {  // a NaN stays a NaN
      scale = sum;
      start = 0;
      return;
    }
    start = kSmall ? small_sums(-Centre * int32_t(first), -Centre * int32_t(second))
                   : (kDotBias - Centre) * int32_t(first + second);
  }
};

}  // namespace
}  // namespace dflash2
