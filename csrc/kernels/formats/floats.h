// Float weights: f32, bf16, f16 and FP8. All but one format widen them to float32 as they are multiplied.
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

#if defined(DFLASH2_avx512)
// bfloat16 weights times activations that are rounded to bfloat16, summed in float32. A panel is [inputs / 2, panel
// width, 2], so the float32 tile runs it, with a pair of numbers in each lane.
struct BFloat16PairFormat {
  struct Pairs : Float32 {
    static DFLASH2_INLINE Vec multiply_add(Vec weights, const float* x, Vec sums) {
      return dot_bfloat16_pairs((Bits)weights, load<uint32_t>(x) + Bits{}, sums);
    }
  };

  static void take_row(const Matrix& matrix, const uint8_t* panel, Index output, float* out) {
    const auto* weights = reinterpret_cast<const uint16_t*>(panel) + 2 * output;
    for (Index i = 0; i < matrix.inputs; ++i) out[i] = BFloat16::value(weights[i / 2 * 2 * kPanel + i % 2]);
  }

  static Index row_bytes(Index width) { return width * sizeof(uint16_t); }

  static void round_row(const float* x, Index width, void* out) {
    for (Index i = 0; i < width; i += kLanes) {
      const Halves rounded = to_bfloat16(load(x + i, width - i));
      void* to = static_cast<uint16_t*>(out) + i;
      if (i + kLanes <= width) __builtin_memcpy(to, &rounded, sizeof rounded);
      else __builtin_memcpy(to, &rounded, row_bytes(width - i));
    }
  }

  static void rounded_tile(const Tile& args) {
    const Index pairs = args.matrix.inputs / 2;
    tile<Pairs>(args.rows, {static_cast<const float*>(args.x), pairs}, reinterpret_cast<const float*>(args.panel),
                pairs, {args.out, kPanel}, {args.ahead, kPanel * Index(sizeof(float)) / args.tiles});
  }

  static constexpr Format entry() {
    Format format{"bfloat16_pairs", FloatFormat<BFloat16>::panel_bytes, take_row, nullptr};
    format.quantise_row = round_row;
    format.quantised_row_bytes = row_bytes;
    format.rounded_tile = rounded_tile;
    format.rounded_tile_rows = kTileRows;
    return format;
  }
};
#endif

// A panel is a run of blocks. Each has its scales, then its codes as [inputs, panel width].
struct Fp8Format {
  struct Codes : Widened {
    using Element = uint8_t;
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

  static void repack_row(const Repack& args, Index row, const uint8_t* codes) {
    const Matrix& matrix = args.matrix;
    const Index output = (args.first_row + row) % kPanel;
    uint8_t* panel = matrix.panels + (args.first_row + row) / kPanel * panel_bytes(matrix);
    Index scale = row * ceil_div(matrix.inputs, matrix.block_size);
    for_each_block(matrix, panel, [&](uint8_t* block, Index first, Index count) {
      copy_scale(args.scales, scale++, matrix.scale_type, block, output);
      const uint8_t* from = codes + first;
      uint8_t* to = block + header_bytes(matrix) + output;
      for (Index i = 0; i < count; ++i) to[i * kPanel] = from[i];
    });
  }

  static constexpr Format entry() { return {"fp8", panel_bytes, take_row, float_tile, repack_row}; }
};

}  // namespace
}  // namespace dflash2
