// A thin vector type. Only this file knows which instruction set it is being compiled for.
#pragma once

#include "../kernels.h"

// The two sets of each width differ only in the byte dot products: `avx512` and `avxvnni` have VNNI.
#if defined(DFLASH2_avx512) || defined(DFLASH2_avx512bw)
#define DFLASH2_ANY_AVX512
#elif defined(DFLASH2_avxvnni) || defined(DFLASH2_avx2)
#define DFLASH2_ANY_AVX2
#endif

#if defined(DFLASH2_ANY_AVX512) || defined(DFLASH2_ANY_AVX2)
#include <immintrin.h>
#elif defined(DFLASH2_neon)
#include <arm_neon.h>
#endif

#define DFLASH2_INLINE inline __attribute__((always_inline))
#define DFLASH2_OUT_OF_LINE __attribute__((noinline))
#define DFLASH2_UNROLL _Pragma("GCC unroll 16")
#define DFLASH2_NO_UNROLL _Pragma("GCC unroll 1")

// Internal linkage, and no standard templates: the linker must never pick one instruction set's
// copy of a function for another.
namespace dflash2 {
namespace {

// A tile of kTileRows x kVectors accumulators fills the register file. Integer tiles need more registers for
// other things: most of all for 8-bit weights, whose products are widened at every step.
#if defined(DFLASH2_ANY_AVX512)
constexpr int kLanes = 16;
constexpr int kVectors = 2;
constexpr int kTileRows = 12;
constexpr int kInt8TileRows = 12;
constexpr int kInt4TileRows = 8;
#elif defined(DFLASH2_ANY_AVX2)
constexpr int kLanes = 8;
constexpr int kVectors = 2;
constexpr int kTileRows = 6;
constexpr int kInt8TileRows = 5;
constexpr int kInt4TileRows = 6;
#elif defined(DFLASH2_neon)
constexpr int kLanes = 4;
constexpr int kVectors = 4;
constexpr int kTileRows = 6;
constexpr int kInt8TileRows = 6;
constexpr int kInt4TileRows = 6;
#else
constexpr int kLanes = 4;
constexpr int kVectors = 4;
constexpr int kTileRows = 3;
constexpr int kInt8TileRows = 2;
constexpr int kInt4TileRows = 2;
#endif
constexpr Index kPanel = kLanes * kVectors;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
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
DFLASH2_INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }

#if defined(DFLASH2_ANY_AVX512)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
DFLASH2_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
DFLASH2_INLINE Vec widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#elif defined(DFLASH2_ANY_AVX2)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
DFLASH2_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
DFLASH2_INLINE Vec widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return _mm256_movemask_ps((Vec)(a > b)); }
#elif defined(DFLASH2_neon)
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
DFLASH2_INLINE Vec larger(Vec a, Vec b) { return select((Bits)(a > b), a, b); }
DFLASH2_INLINE Vec widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
DFLASH2_INLINE bool any_above(Vec a, Vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
#else
DFLASH2_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
DFLASH2_INLINE Vec larger(Vec a, Vec b) { return select((Bits)(a > b), a, b); }
DFLASH2_INLINE Vec widen(Halves h) {
  // Moving the fields into place leaves the exponent short by 127 - 15, subnormals included.
  const Bits bits = __builtin_convertvector(h, Bits);
  const Vec size = (Vec)((bits & 0x7fff) << 13) * 0x1p112f;
  const Bits special = (Bits)(size >= 0x1p16f) & 0x7f800000;
  return (Vec)((Bits)size | special | (bits & 0x8000) << 16);
}
DFLASH2_INLINE bool any_above(Vec a, Vec b) {
  const auto above = a > b;
  return above[0] | above[1] | above[2] | above[3];
}
#endif

DFLASH2_INLINE Vec to_float(Ints v) { return __builtin_convertvector(v, Vec); }

// Byte dot products. A lane holds a quad: four unsigned weights, or four signed activations.
//
// `dot_quads` adds each lane's four products to its sum. It takes any weights, and counts each as its value less
// kDotBias. Two neighbouring products must fit 16 bits together.
//
// `dot_small` is for weights below 128. Without a dot product instruction, it saves a multiplication by keeping two
// 16-bit sums in each lane, of the first two and of the last two products. They may wrap on the way, but must end in
// range. `small_sums` gives a lane whose sums start at two values, and `finish_small` adds the two up.
#if defined(DFLASH2_avx512) || defined(DFLASH2_avxvnni) || defined(DFLASH2_neon)
#if defined(DFLASH2_avx512)
constexpr int kDotBias = 0;
DFLASH2_INLINE Ints dot_small(Bits weights, Bits activations, Ints sums) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)activations);
}
#elif defined(DFLASH2_avxvnni)
constexpr int kDotBias = 0;
DFLASH2_INLINE Ints dot_small(Bits weights, Bits activations, Ints sums) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)activations);
}
#else
constexpr int kDotBias = 128;  // the instruction takes signed weights
DFLASH2_INLINE Ints dot_small(Bits weights, Bits activations, Ints sums) {
  return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)activations);
}
#endif
constexpr int32_t small_sums(int32_t first, int32_t second) { return first + second; }
DFLASH2_INLINE Ints finish_small(Ints sums) { return sums; }
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  return dot_small(weights ^ kDotBias * 0x01010101u, activations, sums);
}
#else
#if defined(DFLASH2_avx512bw)
DFLASH2_INLINE Shorts dot_pairs(Bits w, Bits x) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
DFLASH2_INLINE Ints finish_small(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#elif defined(DFLASH2_avx2)
DFLASH2_INLINE Shorts dot_pairs(Bits w, Bits x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
DFLASH2_INLINE Ints finish_small(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
#else
DFLASH2_INLINE Shorts dot_pairs(Bits w, Bits x) {
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  const Shorts even = (Shorts)((Signed)(x << 8) >> 8);
  const Shorts odd = (Shorts)((Signed)x >> 8);
  return ((Shorts)w & 255) * even + ((Shorts)w >> 8) * odd;
}
DFLASH2_INLINE Ints finish_small(Ints sums) { return (sums >> 16) + ((Ints)((Bits)sums << 16) >> 16); }
#endif
constexpr int kDotBias = 0;
constexpr int32_t small_sums(int32_t first, int32_t second) { return uint16_t(first) | uint32_t(second) << 16; }
DFLASH2_INLINE Ints dot_small(Bits weights, Bits activations, Ints sums) {
  return (Ints)((Shorts)sums + dot_pairs(weights, activations));
}
DFLASH2_INLINE Ints dot_quads(Bits weights, Bits activations, Ints sums) {
  return sums + finish_small((Ints)dot_pairs(weights, activations));
}
#endif

// `finish_small` times a signed byte. On x86 without VNNI, the instruction that adds the two sums multiplies too.
#if defined(DFLASH2_avx512bw)
constexpr bool kFinishMultipliesFree = true;
DFLASH2_INLINE Ints finish_small(Ints sums, Ints factors) {
  const __m512i low_half_twice = _mm512_set4_epi32(0x0d0c0d0c, 0x09080908, 0x05040504, 0x01000100);
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_shuffle_epi8((__m512i)factors, low_half_twice));
}
#elif defined(DFLASH2_avx2)
constexpr bool kFinishMultipliesFree = true;
DFLASH2_INLINE Ints finish_small(Ints sums, Ints factors) {
  return (Ints)_mm256_madd_epi16((__m256i)sums,
                                 _mm256_blend_epi16((__m256i)factors, (__m256i)((Bits)factors << 16), 0xaa));
}
#else
constexpr bool kFinishMultipliesFree = false;
DFLASH2_INLINE Ints finish_small(Ints sums, Ints factors) { return finish_small(sums) * factors; }
#endif

// AVX512_BF16, which only `avx512bf16` runs. They are assembly, so that this set can share the object file of `avx512`.
#if defined(DFLASH2_avx512)
DFLASH2_INLINE Vec dot_bfloat16_pairs(Bits a, Bits b, Vec sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
DFLASH2_INLINE Halves to_bfloat16(Vec v) {
  Halves rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
  return rounded;
}
#endif

// Makes the compiler hold `v` in a register here. It would reorder a long chain of integer sums, and spill them.
DFLASH2_INLINE void pin(Ints& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));
#endif
}

// Replaces each byte, which must be below 16, by that entry of a table. The table repeats every 16 bytes.
DFLASH2_INLINE Bits look_up(Bytes table, Bits indices) {
#if defined(DFLASH2_ANY_AVX512)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(DFLASH2_ANY_AVX2)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(DFLASH2_neon)
  return (Bits)vqtbl1q_u8(table, (uint8x16_t)indices);
#else
  Bytes found = (Bytes)indices;
  DFLASH2_NO_UNROLL
  for (int i = 0; i < 16; ++i) found[i] = table[found[i]];
  return (Bits)found;
#endif
}

// One signed byte for each lane.
DFLASH2_INLINE Ints load_bytes(const uint8_t* from) {
#if defined(DFLASH2_ANY_AVX512)  // the compiler would move them one by one
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(DFLASH2_ANY_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(DFLASH2_neon)
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from)))));
#else
  return (Ints)(load<uint32_t>(from) * Bits{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
}

// One E4M3 float for each lane, divided by 256: its bits are those of a float16 with a shorter exponent.
DFLASH2_INLINE Vec load_e4m3(const uint8_t* from) {
#if defined(DFLASH2_ANY_AVX512)
  const Halves extended = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(DFLASH2_ANY_AVX2)
  const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  const Halves extended = __builtin_convertvector(load_bytes(from), Halves);
#endif
  return widen(extended << 7 & 0xbfff);
}

DFLASH2_INLINE Vec load_bfloat16(const uint8_t* from) {
#if defined(DFLASH2_ANY_AVX512)
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
#elif defined(DFLASH2_ANY_AVX2)
  return (Vec)((Bits)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Vec)(__builtin_convertvector(load<Halves>(from), Bits) << 16);
#endif
}

DFLASH2_INLINE Vec swap_neighbours(Vec v) { return (Vec)((Pairs)v << 32 | (Pairs)v >> 32); }

DFLASH2_INLINE void store_low_bytes(int8_t* to, Bits v) {
#if defined(DFLASH2_ANY_AVX512)  // the compiler would move them one by one
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#elif defined(DFLASH2_ANY_AVX2)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  using LowBytes = uint8_t __attribute__((vector_size(kLanes)));
  const LowBytes bytes = __builtin_convertvector(v, LowBytes);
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
DFLASH2_INLINE void prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(from + i, Purpose);
}

// Folds the upper half of the lanes onto the lower half until four are left.
template <class Combine>
DFLASH2_INLINE Quad fold(Vec v, Combine combine) {
#if defined(DFLASH2_ANY_AVX512)
  const __m256 eight = combine((__m256)_mm512_maskz_extractf64x4_pd(0xff, (__m512d)v, 0),
                               (__m256)_mm512_maskz_extractf64x4_pd(0xff, (__m512d)v, 1));
  return combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
#elif defined(DFLASH2_ANY_AVX2)
  return combine(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
#else
  return v;
#endif
}

template <class Combine>
DFLASH2_INLINE float reduce(Vec v, Combine combine) {
  const Quad four = fold(v, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

DFLASH2_INLINE float sum(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
DFLASH2_INLINE float largest(Vec v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. It is exactly zero below -60, which
// keeps slow subnormal numbers out of later arithmetic.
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

// Near zero it takes a Taylor series, since there 1 - e^-2x loses its digits.
DFLASH2_INLINE Vec tanh(Vec x) {
  const Vec decay = exp(-2.f * magnitude(x));
  const Vec far = (Vec)((Bits)((1.f - decay) / (1.f + decay)) | ((Bits)x & 0x80000000));
  constexpr float kTerms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
  Vec series = splat(62.f / 2835);
  DFLASH2_UNROLL
  for (float term : kTerms) series = fma(series, x * x, splat(term));
  return select((Bits)(magnitude(x) < 0.25f), series * x, far);
}

}  // namespace
}  // namespace dflash2
