// The inner loop of every float matmul: a few rows of activations times one panel.
#pragma once

#include "vec.h"

namespace dflash2 {
namespace {

// What the storage types that are widened to float32 have in common.
struct Widened {
  static DFLASH2_INLINE void order(Vec*) {}  // puts the lanes of the sums in the order of the outputs
  static DFLASH2_INLINE Vec multiply_add(Vec weights, const float* x, Vec sums) {
    return fma(weights, splat(*x), sums);
  }
};

struct Float32 : Widened {
  using Element = float;
  static DFLASH2_INLINE float value(Element stored) { return stored; }
  static DFLASH2_INLINE void read(const Element* from, Vec* to) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) to[v] = load(from + v * kLanes);
  }
};

struct Float16 : Widened {
  using Element = uint16_t;
  static DFLASH2_INLINE float value(Element stored) { return widen(Halves{stored})[0]; }
  static DFLASH2_INLINE void read(const Element* from, Vec* to) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) to[v] = widen(load<Halves>(from + v * kLanes));
  }
};

// A shift widens the even outputs and a mask the odd ones, so they come out in separate vectors.
struct BFloat16 : Widened {
  using Element = uint16_t;
  static DFLASH2_INLINE float value(Element stored) { return ((Vec)(Bits{stored} << 16))[0]; }
  static DFLASH2_INLINE void order(Vec* vectors) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; v += 2) interleave(vectors[v], vectors[v + 1]);
  }
  static DFLASH2_INLINE void read(const Element* from, Vec* to) {
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Bits pairs = load<Bits>(from + v * kLanes);
      to[v] = (Vec)(pairs << 16);
      to[v + 1] = (Vec)(pairs & 0xffff0000);
    }
  }
};

template <class T>
struct Strided {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
};

// Memory to request while a tile runs: `step` bytes further for each input.
struct Prefetch {
  const uint8_t* from;
  Index step;
};

// For a panel that is read once, straight from memory.
template <class Element>
DFLASH2_INLINE Prefetch just_ahead(const Element* panel) {
  return {reinterpret_cast<const uint8_t*>(panel) + kPrefetchDistance, kPanel * sizeof(Element)};
}

// out[row][output] = sum over inputs, in order, of x[row][input] * panel[input][output].
// Out of line, so that the loop has every register to itself.
template <class Type, int Rows>
DFLASH2_OUT_OF_LINE void tile(Strided<const float> x, const typename Type::Element* panel, Index inputs,
                              Strided<float> out, Prefetch prefetch) {
  Vec sums[Rows][kVectors] = {};
  for (Index input = 0; input < inputs; ++input, panel += kPanel, prefetch.from += prefetch.step) {
    for (Index line = 0; line < kPanel * Index(sizeof *panel); line += kCacheLine)
      __builtin_prefetch(prefetch.from + line, kRead, kSecondLevel);
    Vec weights[kVectors];
    Type::read(panel, weights);
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DFLASH2_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Type::multiply_add(weights[v], x[row] + input, sums[row][v]);
    }
  }
  DFLASH2_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Type::order(sums[row]);
    DFLASH2_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out[row] + v * kLanes, sums[row][v]);
  }
}

template <class Type, int Rows = kTileRows>
DFLASH2_INLINE void tile(Index rows, Strided<const float> x, const typename Type::Element* panel, Index inputs,
                         Strided<float> out, Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return tile<Type, Rows - 1>(rows, x, panel, inputs, out, prefetch);
  }
  tile<Type, Rows>(x, panel, inputs, out, prefetch);
}

}  // namespace
}  // namespace dflash2
