// A thin vector type. Only this file knows which instruction set it is being compiled for.
#pragma once

#include "../kernels.h"

// The two AVX-512 sets differ only in `dot_quads`.
#if defined(DFLASH2_avx512) || defined(DFLASH2_avx512bw)
#define DFLASH2_ANY_AVX512
#endif

#if defined(DFLASH2_ANY_AVX512) || defined(DFLASH2_avx2)
#include <immintrin.h>
#elif defined(DFLASH2_neon)
#include <arm_neon.h>
#endif

#define DFLASH2_INLINE inline __attribute__((always_inline))
#define DFLASH2_UNROLL _Pragma("GCC unroll 16")

// Internal linkage, and no standard templates: the linker must never pick one instruction set's
// copy of a function for another.
namespace dflash2 {
namespace {

// A tile of kTileRows x kVectors accumulators fills the register file.
#if defined(DFLASH2_ANY_AVX512)
constexpr int kLanes = 16, kVectors = 2, kTileRows = 12, kByteTileRows = 12;
#elif defined(DFLASH2_avx2)
constexpr int kLanes = 8, kVectors = 2, kTileRows = 6, kByteTileRows = 5;
#elif defined(DFLASH2_neon)
constexpr int kLanes = 4, kVectors = 4, kTileRows = 6, kByteTileRows = 6;
#else
constexpr int kLanes = 4, kVectors = 4, kTileRows = 3, kByteTileRows = 2;
#endif
constexpr Index kPanel = kLanes * kVectors;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class V = Vec>
DFLASH2_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

DFLASH2_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// These two touch only the first `count` lanes; the others load as zero.
DFLASH2_INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  Vec v{};
  __builtin_memcpy(&v, from, count * sizeof(float));
  return v;
}

DFLASH2_INLINE void store(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  __builtin_memcpy(to, &v, count * sizeof(float));
}

DFLASH2_INLINE Vec splat(float x) { return x - Vec{}; }
DFLASH2_INLINE Vec select(Bits mask, Vec a, Vec b) { return (Vec)((mask & (Bits)a) | (~mask & (Bits)b)); }
DFLASH2_INLINE Vec larger(Vec a, Vec b) { return select((Bits)(a > b), a, b); }

#if defined(DFLASH2_ANY_AVX512)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
DFLASH2_INLINE Vec widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#elif defined(DFLASH2_avx2)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
DFLASH2_INLINE Vec widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return _mm256_movemask_ps((Vec)(a > b)); }
#elif defined(DFLASH2_neon)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
DFLASH2_INLINE Vec widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
#else
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
DFLASH2_INLINE Vec widen(Halves h) {
  // Moving the fields into place leaves the exponent short by 127 - 15, subnormals included.
  const Bits bits = __builtin_convertvector(h, Bits);
  const Vec magnitude = (Vec)((bits & 0x7fff) << 13) * 0x1p112f;
  const Bits special = (Bits)(magnitude >= 0x1p16f) & 0x7f800000;
  return (Vec)((Bits)magnitude | special | (bits & 0x8000) << 16);
}
DFLASH2_INLINE bool any_above(Vec a, Vec b) {
  const auto above = a > b;
  return above[0] | above[1] | above[2] | above[3];
}
#endif

// Adds to each lane the dot product of its four weights, stored plus 128, and its four signed activations.
// The weights count as their true value plus kDotOffset. Two neighbouring products must fit 16 bits.
#if defined(DFLASH2_avx512)
constexpr int kDotOffset = 128;
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)activations);
}
#elif defined(DFLASH2_avx512bw)
constexpr int kDotOffset = 128;
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)activations);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
#elif defined(DFLASH2_avx2)
constexpr int kDotOffset = 128;
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#elif defined(DFLASH2_neon)
constexpr int kDotOffset = 0;
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  return vdotq_s32(sums, (int8x16_t)(weights ^ 0x80808080), (int8x16_t)activations);
}
#else
constexpr int kDotOffset = 128;
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  const Shorts w = (Shorts)weights, even = (Shorts)(activations << 8) >> 8, odd = (Shorts)activations >> 8;
  const Bits pairs = (Bits)((w & 255) * even + (w >> 8 & 255) * odd);
  return sums + ((Ints)pairs >> 16) + ((Ints)(pairs << 16) >> 16);
}
#endif

DFLASH2_INLINE Bits swap_neighbours(Bits v) { return (Bits)((Pairs)v << 32 | (Pairs)v >> 32); }

DFLASH2_INLINE void store_low_bytes(int8_t* to, Bits v) {
#if defined(DFLASH2_avx2)  // the compiler would move them one by one
  const __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(v, Bytes);
#endif
  __builtin_memcpy(to, &bytes, kLanes);
}

// a0 a1 a2 a3 and b0 b1 b2 b3 become a0 b0 a1 b1 and a2 b2 a3 b3.
DFLASH2_INLINE void interleave(Vec& a, Vec& b) {
#if defined(__clang__)  // it has no shuffle by a computed mask, and finds the instruction from the loop
  const Vec both[] = {a, b};
  DFLASH2_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    a[lane] = both[lane % 2][lane / 2];
    b[lane] = both[lane % 2][(kLanes + lane) / 2];
  }
#else
  Bits from{};
  DFLASH2_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) from[lane] = lane % 2 * kLanes + lane / 2;
  const Vec low = __builtin_shuffle(a, b, from);
  b = __builtin_shuffle(a, b, from + kLanes / 2);
  a = low;
#endif
}

// Starts bringing `count` floats into this core's cache.
template <Access Purpose>
DFLASH2_INLINE void request(const float* from, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(from + i, Purpose);
}

// Folds the upper half of the lanes onto the lower half until one is left.
template <class Combine>
DFLASH2_INLINE float reduce(Vec v, Combine combine) {
  DFLASH2_UNROLL
  for (int half = kLanes / 2; half; half /= 2) {
    DFLASH2_UNROLL
    for (int lane = 0; lane < half; ++lane) v[lane] = combine(v[lane], v[lane + half]);
  }
  return v[0];
}

DFLASH2_INLINE float sum(Vec v) { return reduce(v, [](float a, float b) { return a + b; }); }
DFLASH2_INLINE float largest(Vec v) { return reduce(v, [](float a, float b) { return a > b ? a : b; }); }

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. It is exactly zero below -60, which
// keeps slow subnormal numbers out of later products.
DFLASH2_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Bits negligible = (Bits)(x < -60.f);
  x = select((Bits)(x > 87.f), splat(87.f), select(negligible, Vec{}, x));
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Vec series = splat(1.f / 5040);
  DFLASH2_UNROLL
  for (float term : kTerms) series = fma(series, r, splat(term));
  return select(negligible, Vec{}, series * (Vec)(((Bits)shifted + 127) << 23));
}

}  // namespace
}  // namespace dflash2
