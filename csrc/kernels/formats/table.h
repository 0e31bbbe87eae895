// Every weight format, with its kernels.
#pragma once

#include <utility>

#include "floats.h"
#include "integers.h"

namespace dflash2 {
namespace {

template <class Ids>
struct FormatTable;

template <int... Ids>
struct FormatTable<std::integer_sequence<int, Ids...>> {
  static constexpr Index kCount = 4 + sizeof...(Ids);
  Format entries[kCount + 1] = {
      FloatFormat<Float32>::entry("float32"),
      FloatFormat<BFloat16>::entry("bfloat16"),
      FloatFormat<Float16>::entry("float16"),
      Fp8Format::entry(),
      IntegerFormat<Ids>::entry()...,
#if defined(DFLASH2_avx512)
      BFloat16PairFormat::entry(),  // beyond kCount: only `avx512bf16` lists it
#endif
  };
};

constexpr FormatTable<std::make_integer_sequence<int, sizeof kTraits / sizeof kTraits[0]>> kFormats;

}  // namespace
}  // namespace dflash2
