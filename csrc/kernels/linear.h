// Products with packed weights, and reading rows back out of them.
#pragma once

#include "tile.h"

namespace dflash2 {
namespace {

Index panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, kPanel); }

template <class Format>
const typename Format::Element* panel_at(const Matrix& matrix, Index panel) {
  return static_cast<const typename Format::Element*>(matrix.panels) + panel * matrix.inputs * kPanel;
}

// Puts one row of a tile's sums in output order, and adds the bias and the residual.
template <class Format>
DFLASH2_INLINE void finish(const Product& product, const float* sums, Index row, Index first_output) {
  float ordered[kPanel];
  _Pragma("GCC unroll 32")
  for (int output = 0; output < kPanel; ++output) ordered[output] = sums[Format::lane(output)];
  const Index count = least(kPanel, product.matrix.outputs - first_output);
  const Index at = row * product.matrix.outputs + first_output;
  for (Index i = 0; i < count; i += kLanes) {
    Vec value = load(ordered + i);
    if (product.bias) value += load(product.bias + first_output + i, count - i);
    if (product.residual) value += load(product.residual + at + i, count - i);
    store(product.out + at + i, value, count - i);
  }
}

template <class Format>
void multiply_panel(const float* x, Index rows, const Product& product, Index index) {
  const Index inputs = product.matrix.inputs;
  const auto* panel = panel_at<Format>(product.matrix, index);
  const Index tiles = ceil_div(rows, kTileRows);
  // Several tiles reread this panel from the cache, and between them fetch the next at an even pace.
  const Index step = kPanel * sizeof *panel / tiles;
  const char* next = reinterpret_cast<const char*>(panel + inputs * kPanel);
  for (Index t = 0; t < tiles; ++t) {
    const Index first = rows * t / tiles, count = rows * (t + 1) / tiles - first;
    const Prefetch prefetch = tiles == 1 ? just_ahead(panel) : Prefetch{next + t * inputs * step, step};
    float sums[kTileRows][kPanel];
    tile<Format>(count, {x + first * inputs, inputs}, panel, inputs, {sums[0], kPanel}, prefetch);
    for (Index row = 0; row < count; ++row) finish<Format>(product, sums[row], first + row, index * kPanel);
  }
}

// An item is one panel.
Index linear_items(const Linear& args, Index) {
  Index panels = 0;
  for (int i = 0; i < args.count; ++i) panels += panel_count(args.products[i].matrix);
  return panels;
}

void linear(const Linear& args, Index rows, Index panel) {
  const Product* product = args.products;
  for (; panel >= panel_count(product->matrix); ++product) panel -= panel_count(product->matrix);
  with_format(product->matrix.storage,
              [&](auto format) { multiply_panel<decltype(format)>(args.x, rows, *product, panel); });
}

// An id outside the table gives a row of NaNs, never a read outside it.
void take_row(const TakeRows& args, Index row) {
  const Index inputs = args.matrix.inputs, id = args.ids[row];
  float* out = args.out + row * inputs;
  if (id < 0 || id >= args.matrix.outputs) {
    for (Index input = 0; input < inputs; ++input) out[input] = __builtin_nanf("");
    return;
  }
  with_format(args.matrix.storage, [&](auto format) {
    using Format = decltype(format);
    const auto* panel = panel_at<Format>(args.matrix, id / kPanel);
    const int lane = Format::lane(id % kPanel);
    for (Index input = 0; input < inputs; ++input) {
      Vec weights[kVectors];
      Format::read(panel + input * kPanel, weights);
      out[input] = weights[lane / kLanes][lane % kLanes];
    }
  });
}

}  // namespace
}  // namespace dflash2
