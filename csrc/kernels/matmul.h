// Matmuls with repacked weights of any format, and the kernels that move rows in and out of such weights.
#pragma once

#include "activation.h"
#include "formats/table.h"

namespace dflash2 {
namespace {

Index panel_count(const Matmul& matmul) {
  return ceil_div(matmul.first_output % kPanel + matmul.matrix.outputs, kPanel);
}

const uint8_t* panel_at(const Matrix& matrix, Index panel) {
  return matrix.panels + panel * matrix.format->panel_bytes(matrix);
}

// The rows of a pass are cut evenly into `count` tiles. This is one of them.
struct RowTile {
  Index index;
  Index count;
  Index first_row;
  Index rows;
};

using Sums = float[kTileRows][kPanel];

// One panel of a matmul's outputs.
struct PanelMatmul {
  const Matmul& matmul;
  const Index panel;
  const Matrix& matrix = matmul.matrix;
  const Format& format = *matrix.format;
  const bool rounded = rounds_activations(matrix);
  const Index tile_rows = rounded ? format.rounded_tile_rows : kTileRows;
  const Index row_bytes = activation_bytes(matrix);
  const Index bytes = format.panel_bytes(matrix);
  const uint8_t* const weights = matrix.panels + (matmul.first_output / kPanel + panel) * bytes;
  // An expert's first panel may begin with another expert's outputs, and any last panel may fall short.
  const Index skipped = panel ? 0 : matmul.first_output % kPanel;
  const Index first = panel ? panel * kPanel - matmul.first_output % kPanel : 0;
  const Index width = least(kPanel - skipped, matrix.outputs - first);

  // Where a row's outputs start, in `out` and in `residual`.
  Index at(Index row) const { return row * matrix.outputs + first; }

  // A vector of a row's sums, from output `i` of this panel on.
  Vec read(const float* sums, Index i) const { return load(sums + skipped + i, width - i); }

  // Another core may hold these lines. Ask for them first, and they arrive while the sums are made.
  void prefetch_outputs(const RowTile& tile) const {
    for (Index row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      prefetch<kWrite>(matmul.out + at(row), width);
      if (matmul.residual) prefetch<kRead>(matmul.residual + at(row), width);
    }
  }

  // The tile's sums plus the bias. A single tile streams the panel from memory, and prefetches just ahead of itself.
  // Several tiles reread it from the cache, and each prefetches its share of the next panel.
  void multiply(const RowTile& tile, Sums& sums) const {
    const Index ahead = tile.count == 1 ? kPrefetchDistance : bytes + bytes * tile.index / tile.count;
    const void* x = static_cast<const char*>(matmul.x) + tile.first_row * row_bytes;
    const Tile args{matrix, weights, x, tile.rows, sums[0], weights + ahead, tile.count};
    rounded ? format.rounded_tile(args) : format.float_tile(args);
    if (!matmul.bias) return;
    for (Index row = 0; row < tile.rows; ++row)
      for (Index i = 0; i < width; ++i) sums[row][skipped + i] += matmul.bias[first + i];
  }
};

template <class Function>
DFLASH2_INLINE void for_each_tile(Index rows, Index tile_rows, Function function) {
  if (rows <= tile_rows) return function(RowTile{0, 1, 0, rows});
  const Index count = ceil_div(rows, tile_rows);
  for (RowTile tile{0, count, 0, 0}; tile.index < count; ++tile.index, tile.first_row += tile.rows) {
    tile.rows = ceil_div(rows - tile.first_row, count - tile.index);
    function(tile);
  }
}

// An item is one panel.
Index linear_items(const Linear& args, Index) {
  Index panels = 0;
  for (int i = 0; i < args.count; ++i) panels += panel_count(args.matmuls[i]);
  return panels;
}

// The matmul that an item belongs to. The item becomes a panel of that matmul.
const Matmul& locate(const Linear& args, Index& item) {
  const Matmul* matmul = args.matmuls;
  for (; item >= panel_count(*matmul); ++matmul) item -= panel_count(*matmul);
  return *matmul;
}

const void* linear_stream(const Linear& args, Index item) {
  const Matmul& matmul = locate(args, item);
  return panel_at(matmul.matrix, item);
}

void linear_panel(const Matmul& matmul, Index rows, Index index) {
  const PanelMatmul panel{matmul, index};
  for_each_tile(rows, panel.tile_rows, [&](const RowTile& tile) {
    alignas(64) Sums sums;
    panel.prefetch_outputs(tile);
    panel.multiply(tile, sums);
    for (Index row = 0; row < tile.rows; ++row) {
      const Index at = panel.at(tile.first_row + row);
      for (Index i = 0; i < panel.width; i += kLanes) {
        Vec value = panel.read(sums[row], i);
        if (matmul.residual) value += load(matmul.residual + at + i, panel.width - i);
        store(matmul.out + at + i, value, panel.width - i);
      }
    }
  });
}

void linear(const Linear& args, Index rows, Index item) {
  const Matmul& matmul = locate(args, item);
  linear_panel(matmul, rows, item);
}

Index swiglu_items(const SwiGlu& args, Index) { return panel_count(args.gate); }

const void* swiglu_stream(const SwiGlu& args, Index panel) { return panel_at(args.gate.matrix, panel); }

void swiglu(const SwiGlu& args, Index rows, Index panel) {
  const PanelMatmul gate{args.gate, panel};
  const PanelMatmul up{args.up, panel};
  for_each_tile(rows, least(gate.tile_rows, up.tile_rows), [&](const RowTile& tile) {
    alignas(64) Sums gates;
    alignas(64) Sums ups;
    gate.prefetch_outputs(tile);
    gate.multiply(tile, gates);
    up.multiply(tile, ups);
    for (Index row = 0; row < tile.rows; ++row) {
      float* out = args.gate.out + gate.at(tile.first_row + row);
      for (Index i = 0; i < gate.width; i += kLanes) {
        const Vec open = activated(args.activation, gate.read(gates[row], i));
        store(out + i, open * gated_value(args.activation, up.read(ups[row], i)), gate.width - i);
      }
    }
  });
}

// An item is part of a row, or a few short rows.
constexpr Index kQuantisedInputs = 2048;

Index quantise_parts(const Quantise& args) { return ceil_div(args.matrix.inputs, kQuantisedInputs); }
Index quantise_rows(const Quantise& args) { return most(1, kQuantisedInputs / args.matrix.inputs); }
Index quantise_items(const Quantise& args, Index rows) {
  return ceil_div(rows, quantise_rows(args)) * quantise_parts(args);
}

void quantise(const Quantise& args, Index rows, Index item) {
  const Matrix& matrix = args.matrix;
  const Format& format = *matrix.format;
  const Index first_row = item / quantise_parts(args) * quantise_rows(args);
  const Index first = item % quantise_parts(args) * kQuantisedInputs;
  for (Index row = first_row; row < least(rows, first_row + quantise_rows(args)); ++row) {
    void* out = static_cast<char*>(args.out) + row * activation_bytes(matrix) + format.quantised_row_bytes(first);
    format.quantise_row(args.x + row * matrix.inputs + first, least(kQuantisedInputs, matrix.inputs - first), out);
  }
}

// A page lies in the memory of the socket that writes to it first. A row of this kernel is a panel, as in a matmul.
void touch_panel(const Matrix& matrix, Index panel) {
  const Index bytes = matrix.format->panel_bytes(matrix);
  for (Index at = 0; at < bytes; at += kPage) matrix.panels[panel * bytes + at] = 0;
}

// Adds one field of a block to its codes, as their bits from `shift` on.
void unpack_field(const BitField& field, const uint8_t* block, int shift, uint8_t* __restrict codes) {
  const Index span = field.span;
  const uint8_t mask = (1 << field.width) - 1;
  for (const uint8_t* run = block + field.offset; run < block + field.offset + field.size; run += span) {
    for (int bit = 0; bit < 8; bit += field.width, codes += span) {
      Index i = 0;
      for (; i + 16 <= span; i += 16) {
        using Words = uint32_t __attribute__((vector_size(16)));
        const Words joined = load<Words>(codes + i) | (load<Words>(run + i) >> bit & mask * 0x01010101u) << shift;
        __builtin_memcpy(codes + i, &joined, sizeof joined);
      }
      for (; i < span; ++i) codes[i] |= (run[i] >> bit & mask) << shift;
    }
  }
}

void repack(const Repack& args, Index row) {
  const Matrix& matrix = args.matrix;
  const Packing& packing = args.packing;
  if (!packing.block_bytes) return matrix.format->repack_row(args, row, args.codes + row * matrix.inputs);
  auto* codes = reinterpret_cast<uint8_t*>(scratch(ceil_div(matrix.inputs, sizeof(float))));
  __builtin_memset(codes, 0, matrix.inputs);
  const uint8_t* block = args.codes + row * (matrix.inputs / matrix.block_size) * packing.block_bytes;
  for (Index first = 0; first < matrix.inputs; first += matrix.block_size, block += packing.block_bytes) {
    unpack_field(packing.low, block, 0, codes + first);
    unpack_field(packing.high, block, packing.low.width, codes + first);
  }
  matrix.format->repack_row(args, row, codes);
}

// An id outside the table gives a row of NaNs, never a read outside it.
void take_row(const TakeRows& args, Index row) {
  const Matrix& matrix = args.matrix;
  const Index id = args.ids[row];
  float* out = args.out + row * matrix.inputs;
  if (0 <= id && id < matrix.outputs)
    return matrix.format->take_row(matrix, panel_at(matrix, id / kPanel), id % kPanel, out);
  for (Index input = 0; input < matrix.inputs; ++input) out[input] = __builtin_nanf("");
}

}  // namespace
}  // namespace dflash2
