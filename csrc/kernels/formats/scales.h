// The scales or offsets of one block of a panel: a float for each output, in the type that the checkpoint had.
#pragma once

#include "../vec.h"

namespace dflash2 {
namespace {

constexpr Index scale_bytes(ScaleType type) { return type == ScaleType::float32 ? 4 : 2; }

DFLASH2_INLINE void load_scales(const uint8_t* from, ScaleType type, Vec* to) {
  DFLASH2_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (__builtin_expect(type == ScaleType::float16, true)) to[v] = widen(load<Halves>(from + v * sizeof(Halves)));
    else if (type == ScaleType::bfloat16) to[v] = load_bfloat16(from + v * sizeof(Halves));
    else to[v] = load(from + v * sizeof(Vec));
  }
}

// Copies `from[index]` to `to[output]`.
DFLASH2_INLINE void copy_scale(const uint8_t* from, Index index, ScaleType type, uint8_t* to, Index output) {
  if (type == ScaleType::float32) __builtin_memcpy(to + 4 * output, from + 4 * index, 4);
  else __builtin_memcpy(to + 2 * output, from + 2 * index, 2);
}

}  // namespace
}  // namespace dflash2
