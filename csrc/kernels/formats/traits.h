// The integer weight formats. dflash2/weights/formats.py says what their values mean, and which files have them.
#pragma once

#include "../vec.h"

namespace dflash2 {
namespace {

// What each group of a two-level format stores: nothing, signed bytes, a scale and an offset in one byte, or a float.
enum class GroupTerms { none, int8, nibbles, e4m3 };

// What the scale of a group of activations keeps within 127. Products with 8-bit weights need a limit on neighbours.
enum class Limit {
  each,       // |a|
  pair_sums,  // |a|, |b| and |a + b|
};

// The level of each code, in units of `step`, or all zeros.
struct Table {
  int8_t levels[16];
  float step = 1;
  constexpr explicit operator bool() const { return levels[0] != levels[1]; }
};

struct Traits {
  const char* name;
  int bits;
  // Inputs whose products are summed as integers. They share a scale, in the weights and in the activations.
  int group;
  // The dot products take unsigned weights, so they are given each level plus `centre`, which is subtracted again
  // from the sums. In a format with offsets, the levels are unsigned already: centring keeps their sums in range.
  int centre;
  Table table;
  GroupTerms group_terms;
  bool offsets;
  Limit limit;
  // Each count of rows up to this is compiled, so rare formats take fewer.
  int tile_rows;
};

constexpr Table kIq4Levels{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr Table kOddLevels{{-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15}};
constexpr Table kTwiceE2m1{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
constexpr Table kIq3Levels{{-31, -26, -22, -18, -14, -10, -6, -2, 2, 6, 10, 14, 18, 22, 26, 31}, 0.5f};
constexpr Table kIq2Levels{{0, -43, -25, -8, 8, 25, 43, 0}, 0.125f};
constexpr Table kIq1Levels{{0, -9, -7, -1, 1, 7, 9, 0}, 0.125f};

constexpr int kFewRows = least(3, kInt4TileRows / 2);
constexpr int kWideRows = least(kInt4TileRows, kInt8TileRows);

// clang-format off
constexpr Traits kTraits[] = {
  // name        bits group centre table       group terms          offsets  limit              tile rows
  {"int8",       8,   32,   128,   {},         GroupTerms::none,    false,   Limit::pair_sums,  kInt8TileRows},
  {"symmetric4", 4,   32,   8,     {},         GroupTerms::none,    false,   Limit::each,       kInt4TileRows},
  {"symmetric5", 5,   32,   16,    {},         GroupTerms::none,    false,   Limit::each,       kInt4TileRows},
  {"symmetric8", 8,   16,   128,   {},         GroupTerms::none,    false,   Limit::pair_sums,  kWideRows},
  {"affine2",    2,   32,   0,     {},         GroupTerms::none,    true,    Limit::each,       kFewRows},
  {"affine3",    3,   32,   0,     {},         GroupTerms::none,    true,    Limit::each,       kFewRows},
  {"affine4",    4,   32,   0,     {},         GroupTerms::none,    true,    Limit::each,       kInt4TileRows},
  {"affine5",    5,   32,   16,    {},         GroupTerms::none,    true,    Limit::each,       kFewRows},
  {"affine6",    6,   16,   32,    {},         GroupTerms::none,    true,    Limit::each,       kFewRows},
  {"affine8",    8,   16,   128,   {},         GroupTerms::none,    true,    Limit::pair_sums,  kFewRows},
  {"q2_k",       2,   16,   0,     {},         GroupTerms::nibbles, true,    Limit::each,       kFewRows},
  {"q3_k",       3,   16,   4,     {},         GroupTerms::int8,    false,   Limit::each,       kFewRows},
  {"q4_k",       4,   32,   0,     {},         GroupTerms::int8,    true,    Limit::each,       kInt4TileRows},
  {"q5_k",       5,   32,   16,    {},         GroupTerms::int8,    true,    Limit::each,       kInt4TileRows},
  {"q6_k",       6,   16,   32,    {},         GroupTerms::int8,    false,   Limit::each,       kInt4TileRows},
  {"iq4_nl",     4,   16,   128,   kIq4Levels, GroupTerms::none,    false,   Limit::pair_sums,  kFewRows},
  {"iq4_xs",     4,   32,   128,   kIq4Levels, GroupTerms::int8,    false,   Limit::pair_sums,  kWideRows},
  {"iq3_s",      4,   32,   16,    kOddLevels, GroupTerms::int8,    false,   Limit::each,       kFewRows},
  {"iq3_xxs",    4,   32,   128,   kIq3Levels, GroupTerms::int8,    false,   Limit::pair_sums,  kFewRows},
  {"iq2",        3,   16,   128,   kIq2Levels, GroupTerms::int8,    false,   Limit::pair_sums,  kFewRows},
  {"iq1",        3,   16,   16,    kIq1Levels, GroupTerms::int8,    false,   Limit::each,       kFewRows},
  {"mxfp4",      4,   32,   16,    kTwiceE2m1, GroupTerms::none,    false,   Limit::each,       kInt4TileRows},
  {"nvfp4",      4,   16,   32,    kTwiceE2m1, GroupTerms::e4m3,    false,   Limit::each,       kWideRows},
};
// clang-format on

}  // namespace
}  // namespace dflash2
