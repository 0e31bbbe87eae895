// The functions that gates go through.
#pragma once

#include "vec.h"

namespace dflash2 {
namespace {

DFLASH2_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

DFLASH2_INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

// Each comparison leaves a NaN as it is.
DFLASH2_INLINE Vec at_most(Vec x, float limit) { return select((Bits)(x > limit), splat(limit), x); }
DFLASH2_INLINE Vec at_least(Vec x, float limit) { return select((Bits)(x < limit), splat(limit), x); }

DFLASH2_INLINE Vec activated(int activation, Vec gate) {
  switch (activation) {
    case kSilu:
      return gate / (1.f + exp(-gate));
    case kSigmoid:
      return sigmoid(gate);
    case kGelu:  // (1 + tanh(y)) / 2 is sigmoid(2 y)
      return gate * sigmoid(1.5957691216f * (gate + 0.044715f * gate * gate * gate));
    case kRelu:
      return at_least(gate, 0);
    case kSoftplus:
      for (int i = 0; i < kLanes; ++i) gate[i] = softplus(gate[i]);
      return gate;
    default:
      return at_most(gate, 7) * sigmoid(1.702f * at_most(gate, 7));
  }
}

// What the activated gate multiplies.
DFLASH2_INLINE Vec gated_value(int activation, Vec x) {
  return activation == kClampedSilu ? at_least(at_most(x, 7), -7) + 1 : x;
}

void gate(const Gate& args, Index row) {
  const Index width = args.width;
  const Vec whole_row = args.per_row ? activated(args.activation, splat(args.gates[row])) : Vec{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec open =
        args.per_row ? whole_row : activated(args.activation, load(args.gates + row * width + i, width - i));
    const Vec x = gated_value(args.activation, load(args.x + row * args.stride + i, width - i));
    store(args.out + row * width + i, open * x, width - i);
  }
}

}  // namespace
}  // namespace dflash2
