// What all integer formats do by way of floats, a slice at a time: embedding lookups and `exact` matmuls.
#pragma once

#include "../tile.h"
#include "activations.h"

namespace dflash2 {
namespace {

void take_dequantised_row(const Matrix& matrix, const uint8_t* panel, Index output, float* out) {
  alignas(64) float weights[kSlice][kPanel];
  for (Index first = 0; first < matrix.inputs; first += kSlice) {
    matrix.format->dequantise_slice(matrix, panel, first, weights[0]);
    for (Index i = 0; i < least(kSlice, matrix.inputs - first); ++i) out[first + i] = weights[i][output];
  }
}

void dequantised_tile(const Tile& args) {
  constexpr Index kInputsAtOnce = 4 * kSlice;  // their floats stay in the first-level cache
  const Matrix& matrix = args.matrix;
  const Index prefetch_step = matrix.format->panel_bytes(matrix) / matrix.inputs / args.tiles;
  alignas(64) float weights[kInputsAtOnce][kPanel];
  alignas(64) float sums[kTileRows * kPanel];
  __builtin_memset(args.out, 0, args.rows * kPanel * sizeof(float));
  for (Index first = 0; first < matrix.inputs; first += kInputsAtOnce) {
    const Index count = least(kInputsAtOnce, matrix.inputs - first);
    for (Index i = 0; i < count; i += kSlice)
      matrix.format->dequantise_slice(matrix, args.panel, first + i, weights[i]);
    const Strided<const float> x{static_cast<const float*>(args.x) + first, matrix.inputs};
    tile<Float32>(args.rows, x, weights[0], count, {sums, kPanel}, {args.ahead + first * prefetch_step, prefetch_step});
    for (Index i = 0; i < args.rows * kPanel; i += kLanes) store(args.out + i, load(args.out + i) + load(sums + i));
  }
}

}  // namespace
}  // namespace dflash2
