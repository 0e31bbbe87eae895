// Products with packed weights, and reading rows back out of them.
#pragma once

#include "bytes.h"
#include "tile.h"

namespace dflash2 {
namespace {

Index panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, kPanel); }

Index panel_bytes(const Matrix& matrix) {
  if (matrix.storage == Storage::int8) return ceil_div(matrix.inputs, kGroup) * kGroupBytes;
  return matrix.inputs * kPanel * (matrix.storage == Storage::float32 ? 4 : 2);
}

const void* panel_at(const Matrix& matrix, Index panel) {
  return static_cast<const char*>(matrix.panels) + panel * panel_bytes(matrix);
}

// One panel of outputs for a few rows. The rows of a pass are cut evenly into `tiles` such blocks.
struct Block {
  Index panel, tile, tiles, first_row, rows;
  Index width;  // outputs in this panel: only the last can fall short
  Index stride;

  Index at(Index row) const { return (first_row + row) * stride + panel * kPanel; }
};

using Sums = float[kTileRows][kPanel];

template <class Function>
DFLASH2_INLINE void for_each_block(const Product& product, Index panel, Index rows, Function function) {
  const Index outputs = product.matrix.outputs;
  const Index tiles = product.matrix.storage == Storage::int8 ? ceil_div(rows, kByteTileRows) : ceil_div(rows, kTileRows);
  for (Index t = 0, first = 0; t < tiles; ++t) {
    const Index count = tiles == 1 ? rows : ceil_div(rows - first, tiles - t);
    const Block block{panel, t, tiles, first, count, least(kPanel, outputs - panel * kPanel), outputs};
    // Another core may hold these lines. Ask for them now, and they arrive while the sums are made.
    for (Index row = 0; row < count; ++row) {
      request<kWrite>(product.out + block.at(row), block.width);
      if (product.residual) request<kRead>(product.residual + block.at(row), block.width);
    }
    function(block);
    first += count;
  }
}

// Several tiles reread their panel from the cache, and between them fetch the next at an even pace.
Prefetch pace(const Matrix& matrix, const Block& block, Index step) {
  const auto* panel = static_cast<const char*>(panel_at(matrix, block.panel));
  if (block.tiles == 1) return {panel + kPrefetchDistance, step};
  return {panel + panel_bytes(matrix) * (block.tiles + block.tile) / block.tiles, step / block.tiles};
}

// The block's products plus the bias, in output order.
void multiply(const void* x, const Product& product, const Block& block, Sums& sums) {
  const Matrix& matrix = product.matrix;
  const void* panel = panel_at(matrix, block.panel);
  if (matrix.storage == Storage::int8) {
    const Index groups = ceil_div(matrix.inputs, kGroup);
    byte_tile(block.rows, {static_cast<const ByteGroup*>(x) + block.first_row * groups, groups},
              static_cast<const uint8_t*>(panel), groups, {sums[0], kPanel}, pace(matrix, block, 4 * kPanel));
  }
  with_format(matrix.storage, [&](auto format) {
    using Element = typename decltype(format)::Element;
    const Index inputs = matrix.inputs;
    tile<decltype(format)>(block.rows, {static_cast<const float*>(x) + block.first_row * inputs, inputs},
                           static_cast<const Element*>(panel), inputs, {sums[0], kPanel},
                           pace(matrix, block, kPanel * sizeof(Element)));
  });
  if (!product.bias) return;
  for (Index row = 0; row < block.rows; ++row)
    for (Index i = 0; i < block.width; ++i) sums[row][i] += product.bias[block.panel * kPanel + i];
}

// An item is one panel.
Index linear_items(const Linear& args, Index) {
  Index panels = 0;
  for (int i = 0; i < args.count; ++i) panels += panel_count(args.products[i].matrix);
  return panels;
}

// The product that an item belongs to. The item becomes a panel of that product.
const Product* locate(const Linear& args, Index& item) {
  const Product* product = args.products;
  for (; item >= panel_count(product->matrix); ++product) item -= panel_count(product->matrix);
  return product;
}

const void* linear_stream(const Linear& args, Index panel) {
  const Product* product = locate(args, panel);
  return panel_at(product->matrix, panel);
}

void linear(const Linear& args, Index rows, Index panel) {
  const Product* product = locate(args, panel);
  for_each_block(*product, panel, rows, [&](const Block& block) {
    alignas(64) Sums sums;
    multiply(args.x, *product, block, sums);
    for (Index row = 0; row < block.rows; ++row) {
      for (Index i = 0; i < block.width; i += kLanes) {
        Vec value = load(sums[row] + i);
        if (product->residual) value += load(product->residual + block.at(row) + i, block.width - i);
        store(product->out + block.at(row) + i, value, block.width - i);
      }
    }
  });
}

Index swiglu_items(const SwiGlu& args, Index) { return panel_count(args.gate.matrix); }

const void* swiglu_stream(const SwiGlu& args, Index panel) { return panel_at(args.gate.matrix, panel); }

void swiglu(const SwiGlu& args, Index rows, Index panel) {
  for_each_block(args.gate, panel, rows, [&](const Block& block) {
    alignas(64) Sums gates, ups;
    multiply(args.x, args.gate, block, gates);
    multiply(args.x, args.up, block, ups);
    for (Index row = 0; row < block.rows; ++row) {
      for (Index i = 0; i < block.width; i += kLanes) {
        const Vec gate = load(gates[row] + i);
        store(args.gate.out + block.at(row) + i, gate / (1.f + exp(-gate)) * load(ups[row] + i), block.width - i);
      }
    }
  });
}

// An id outside the table gives a row of NaNs, never a read outside it.
void take_row(const TakeRows& args, Index row) {
  const Index inputs = args.matrix.inputs, id = args.ids[row];
  float* out = args.out + row * inputs;
  if (id < 0 || id >= args.matrix.outputs) {
    for (Index input = 0; input < inputs; ++input) out[input] = __builtin_nanf("");
    return;
  }
  if (args.matrix.storage == Storage::int8) {
    const auto* panel = static_cast<const uint8_t*>(panel_at(args.matrix, id / kPanel));
    for (Index input = 0; input < inputs; ++input) out[input] = byte_weight(panel, id % kPanel, input);
  }
  with_format(args.matrix.storage, [&](auto format) {
    using Format = decltype(format);
    const auto* panel = static_cast<const typename Format::Element*>(panel_at(args.matrix, id / kPanel));
    for (Index input = 0; input < inputs; ++input) out[input] = Format::value(panel[input * kPanel + id % kPanel]);
  });
}

}  // namespace
}  // namespace dflash2
