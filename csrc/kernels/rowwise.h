// Kernels that make one row of output at a time.
#pragma once

#include "vec.h"

namespace dflash2 {
namespace {

void rms_norm(const RmsNorm& args, Index row) {
  const Index width = args.width;
  const float* x = args.x + row * width;
  const float* weight = args.weight + row % args.groups * width;
  prefetch<kRead>(x, width);
  prefetch<kWrite>(args.out + row * width, width);
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec value = load(x + i, width - i);
    squares = fma(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum(squares) / width + args.eps);
  for (Index i = 0; i < width; i += kLanes) {
    Vec value = load(x + i, width - i) * scale * load(weight + i, width - i);
    if (args.residual) value += load(args.residual + row * width + i, width - i);
    store(args.out + row * width + i, value, width - i);
  }
}

constexpr Index kSoftCapValues = 4096;  // in an item, so that threads share even one row of logits

Index soft_cap_items(const SoftCap& args, Index rows) { return ceil_div(rows * args.width, kSoftCapValues); }

void soft_cap(const SoftCap& args, Index rows, Index item) {
  const Index end = least(rows * args.width, (item + 1) * kSoftCapValues);
  const float scale = args.cap ? args.scale / args.cap : args.scale;
  for (Index i = item * kSoftCapValues; i < end; i += kLanes) {
    const Vec value = load(args.x + i, end - i) * scale;
    store(args.out + i, args.cap ? tanh(value) * args.cap : value, end - i);
  }
}

void gather(const Gather& args, Index row) {
  const float* x = args.x + row * args.width;
  for (Index i = 0; i < args.width; ++i) args.out[row * args.width + i] = x[args.order[i]];
}

void rotation(const Rotation& args, Index row) {
  float* out = args.out + row * 2 * args.pairs;
  for (Index i = 0; i < args.pairs; ++i) {
    const float angle = float(args.positions[row]) * args.frequencies[i];
    out[i] = __builtin_cosf(angle) * args.scale;
    out[args.pairs + i] = __builtin_sinf(angle) * args.scale;
  }
}

void rotate(const Rotate& args, Index row) {
  const Index pairs = args.pairs;
  const float* cosines = args.rotation + row * 2 * pairs;
  for (Index head = row * args.heads; head < (row + 1) * args.heads; ++head) {
    const float* x = args.x + head * args.head_dim;
    float* out = args.out + head * args.head_dim;
    for (Index i = 2 * pairs; i < args.head_dim; ++i) out[i] = x[i];
    for (Index i = 0; i < pairs; i += kLanes) {
      const Index left = pairs - i;
      const Vec cos = load(cosines + i, left);
      const Vec sin = load(cosines + pairs + i, left);
      const Vec first = load(x + i, left);
      const Vec second = load(x + pairs + i, left);
      store(out + i, first * cos - second * sin, left);
      store(out + pairs + i, second * cos + first * sin, left);
    }
  }
}

void convolve(const Convolve& args, Index row) {
  const Index width = args.width;
  const Index group_size = width / args.groups;
  const Index taps = least(args.taps, row % args.block_size + 1);  // nothing lies before a block's anchor
  const float* dynamic = args.dynamic + row * 2 * args.taps * args.groups;
  for (Index group = 0; group < args.groups; ++group) {
    const Index end = (group + 1) * group_size;
    for (Index i = group * group_size; i < end; i += kLanes) {
      Vec total = args.residual ? load(args.residual + row * width + i, end - i) : Vec{};
      for (Index tap = 0; tap < taps; ++tap) {
        const Vec weight = load(args.base + tap * width + i, end - i) + dynamic[tap * args.groups + group];
        total = fma(weight, load(args.x + (row - tap) * width + i, end - i), total);
      }
      store(args.out + row * width + i, total, end - i);
    }
  }
}

// Largest first; of equal values, the lowest index first. Few vectors beat the current k-th value,
// so nearly all are passed over with one comparison.
void top_k(const TopK& args, Index row) {
  const Index k = args.k;
  const float* x = args.x + row * args.width;
  float* values = args.values + row * k;
  int64_t* indices = args.indices + row * k;
  const auto insert = [&](Index index, Index slot) {
    for (; slot > 0 && x[index] > values[slot - 1]; --slot) {
      values[slot] = values[slot - 1];
      indices[slot] = indices[slot - 1];
    }
    values[slot] = x[index];
    indices[slot] = index;
  };
  for (Index i = 0; i < k; ++i) insert(i, i);
  for (Index start = k; start < args.width; start += kLanes) {
    if (!any_above(load(x + start, args.width - start), splat(values[k - 1]))) continue;
    for (Index i = start; i < least(start + kLanes, args.width); ++i)
      if (x[i] > values[k - 1]) insert(i, k - 1);
  }
}

void pair_scores(const PairScores& args, Index row) {
  const Index k = args.k;
  const Index rank = args.rank;
  float* codes = scratch(2 * k * rank);
  const auto widen_code = [&](const uint16_t* table, int64_t entry, float* to) {
    for (Index i = 0; i < rank; ++i) {
      const uint32_t bits = uint32_t(table[entry * rank + i]) << 16;
      __builtin_memcpy(to + i, &bits, sizeof bits);
    }
  };
  for (Index j = 0; j < k; ++j) {
    const int64_t before = row % args.drafts ? args.candidates[(row - 1) * k + j] : args.anchors[row / args.drafts];
    widen_code(args.predecessors, before, codes + j * rank);
    widen_code(args.successors, args.candidates[row * k + j], codes + (k + j) * rank);
    for (Index i = 0; i < rank; ++i) codes[j * rank + i] *= args.gates[row * rank + i];
  }
  for (Index pair = 0; pair < k * k; ++pair) {
    const float* before = codes + pair / k * rank;
    const float* after = codes + (k + pair % k) * rank;
    Vec total{};
    for (Index i = 0; i < rank; i += kLanes) total = fma(load(before + i, rank - i), load(after + i, rank - i), total);
    args.out[row * k * k + pair] = sum(total);
  }
}

// Turns a function of one row into a kernel. An item is `Rows` rows: enough to be worth a thread.
template <class Args, void (*Function)(const Args&, Index), Index Rows>
constexpr Kernel<Args> by_rows() {
  return {[](const Args&, Index rows) { return ceil_div(rows, Rows); },
          [](const Args& args, Index rows, Index item) {
            for (Index row = item * Rows; row < least(rows, (item + 1) * Rows); ++row) Function(args, row);
          }};
}

// The same for rows of `args.width` values, which may be one head's or a whole layer's.
template <class Args, void (*Function)(const Args&, Index)>
constexpr Kernel<Args> by_width() {
  constexpr Index kValues = 2048;  // in an item
  return {[](const Args& args, Index rows) { return ceil_div(rows, most(1, kValues / args.width)); },
          [](const Args& args, Index rows, Index item) {
            const Index size = most(1, kValues / args.width);
            for (Index row = item * size; row < least(rows, (item + 1) * size); ++row) Function(args, row);
          }};
}

}  // namespace
}  // namespace dflash2
