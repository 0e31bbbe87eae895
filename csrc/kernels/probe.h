// Loops that do nothing but read memory, or nothing but multiply bytes: the two limits of a pass.
#pragma once

#include "vec.h"

namespace dflash2 {
namespace {

Ints read_memory(const uint8_t* from) {
  Ints total{};
  for (Index line = 0; line < Probe::kSize; line += kCacheLine) {
    __builtin_prefetch(from + line + kPrefetchDistance, kRead, kSecondLevel);
    total += load<Ints>(from + line);
  }
  return total;
}

Ints multiply_bytes(Ints bytes) {
  constexpr int kChains = kPanel == 32 ? 16 : 12;  // independent sums, to hide the instruction's latency
  Ints sums[kChains] = {};
  for (Index done = 0; done < Probe::kSize; done += kChains * sizeof(Bits)) {
    DFLASH2_UNROLL
    for (Ints& sum : sums) {
      pin(bytes);
      sum = dot_small((Bits)bytes, (Bits)bytes, sum);
      pin(sum);
    }
  }
  Ints total{};
  DFLASH2_UNROLL
  for (const Ints& sum : sums) total += sum;
  return total;
}

void probe(const Probe& args, Index row) {
  const Ints total = args.memory ? read_memory(args.memory + row * Probe::kSize) : multiply_bytes(Ints{} + 0x01010101);
  args.out[row] = sum(to_float(finish_small(total)));
}

}  // namespace
}  // namespace dflash2
