// Weights that are widened to float32 as they are multiplied: f32, bf16, f16 and FP8.
#pragma once

#include "../tile.h"
#include "scales.h"

namespace dflash2 {
namespace {

// A panel is [inputs, panel width].
template <class Type>
struct FloatFormat {
  using Element = typename Type::Element;

  static Index panel_bytes(const Matrix& matrix) { return matrix.inputs * kPanel * sizeof(Element); }

  static void take_row(const Matrix& matrix, const uint8_t* panel, Index output, float* out) {
    const auto* weights = reinterpret_cast<const Element*>(panel);
    for (Index input = 0; input < matrix.inputs; ++input) out[input] = Type::value(weights[input * kPanel + output]);
  }

  static void float_tile(const Tile& args) {
    const Index inputs = args.matrix.inputs;
    tile<Type>(args.rows, {static_cast<const float*>(args.x), inputs}, reinterpret_cast<const Element*>(args.panel),
               inputs, {args.out, kPanel}, {args.ahead, kPanel * Index(sizeof(Element)) / args.tiles});
  }

  static constexpr Format entry(const char* name) { return {name, panel_bytes, take_row, float_tile}; }
};

// A panel is a run of blocks. Each has its scales, then its codes as [inputs, panel width].
struct Fp8Format {
  struct Codes {
    using Element = uint8_t;
    static DFLASH2_INLINE void order(Vec*) {}
    static DFLASH2_INLINE void read(const Element* from, Vec* to) {
      DFLASH2_UNROLL
      for (int v = 0; v < kVectors; ++v) to[v] = load_e4m3(from + v * kLanes);
    }
  };
  static constexpr float kUnit = 256;  // undoes the division in `load_e4m3`

  static Index header_bytes(const Matrix& matrix) { return kPanel * scale_bytes(matrix.scale_type); }

  static Index panel_bytes(const Matrix& matrix) {
    return ceil_div(matrix.inputs, matrix.block_size) * header_bytes(matrix) + matrix.inputs * kPanel;
  }

  // Calls `function(block, first input, inputs)`.
  template <class Byte, class Function>
  static DFLASH2_INLINE void for_each_block(const Matrix& matrix, Byte* block, Function function) {
    for (Index first = 0; first < matrix.inputs; first += matrix.block_size) {
      function(block, first, least(matrix.block_size, matrix.inputs - first));
      block += header_bytes(matrix) + matrix.block_size * kPanel;
    }
  }

  static void take_row(const Matrix& matrix, const uint8_t* panel, Index output, float* out) {
    for_each_block(matrix, panel, [&](const uint8_t* block, Index first, Index count) {
      Vec scales[kVectors];
      load_scales(block, matrix.scale_type, scales);
      const float scale = scales[output / kLanes][output % kLanes] * kUnit;
      const uint8_t* codes = block + header_bytes(matrix) + output / kLanes * kLanes;
      for (Index i = 0; i < count; ++i) out[first + i] = load_e4m3(codes + i * kPanel)[output % kLanes] * scale;
    });
  }

  static void float_tile(const Tile& args) {
    const Matrix& matrix = args.matrix;
    Vec totals[kTileRows][kVectors];
    __builtin_memset(totals, 0, args.rows * sizeof totals[0]);
    for_each_block(matrix, args.panel, [&](const uint8_t* block, Index first, Index count) {
      const Prefetch prefetch{args.ahead + (block - args.panel) / args.tiles, kPanel / args.tiles};
      tile<Codes>(args.rows, {static_cast<const float*>(args.x) + first, matrix.inputs}, block + header_bytes(matrix),
                  count, {args.out, kPanel}, prefetch);
      Vec scales[kVectors];
      load_scales(block, matrix.scale_type, scales);
      for (Index row = 0; row < args.rows; ++row)
        for (int v = 0; v < kVectors; ++v)
          totals[row][v] = fma(load(args.out + row * kPanel + v * kLanes), scales[v] * kUnit, totals[row][v]);
    });
    __builtin_memcpy(args.out, totals, args.rows * sizeof totals[0]);
  }

  static void repack_row(const Repack& args, Index row) {
    const Matrix& matrix = args.matrix;
    const Index output = (args.first_row + row) % kPanel;
    uint8_t* panel = matrix.panels + (args.first_row + row) / kPanel * panel_bytes(matrix);
    Index scale = row * ceil_div(matrix.inputs, matrix.block_size);
    for_each_block(matrix, panel, [&](uint8_t* block, Index first, Index count) {
      copy_scale(args.scales, scale++, matrix.scale_type, block, output);
      const uint8_t* from = args.codes + row * matrix.inputs + first;
      uint8_t* to = block + header_bytes(matrix) + output;
      for (Index i = 0; i < count; ++i) to[i * kPanel] = from[i];
    });
  }

  static constexpr Format entry() { return {"fp8", panel_bytes, take_row, float_tile, repack_row}; }
};

}  // namespace
}  // namespace dflash2
