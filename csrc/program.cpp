#include "program.h"

#include <atomic>
#include <cstdint>
#include <thread>

#if defined(DFLASH2_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dflash2 {
namespace {

struct alignas(128) Counter {
  std::atomic<Index> value{0};
};

// Takes the next of a share's `size` items, or returns -1. The counter only ever grows: values
// from `base` on belong to this step, so no thread has to reset it between steps.
Index claim(Counter& share, Index base, Index size) {
  Index seen = share.value.load(std::memory_order_relaxed);
  while (true) {
    const Index taken = seen > base ? seen - base : 0;
    if (taken >= size) return -1;
    if (share.value.compare_exchange_weak(seen, base + taken + 1, std::memory_order_relaxed)) return taken;
  }
}

// Weights do not depend on the step before, so the time spent waiting for it goes into prefetching them.
void wait_until(const Counter& counter, Index value, const void* weights) {
  constexpr Index kBurstBytes = 1024;
  constexpr Index kMaxBytes = 128 << 10;
  constexpr Index kSpinsBeforeYield = 2000;
  Index fetched = 0;
  Index spins = 0;
  const auto fetch = [&](Index bytes) {
    for (const Index end = fetched + bytes; fetched < end; fetched += kCacheLine)
      __builtin_prefetch(static_cast<const char*>(weights) + fetched, kRead, kSecondLevel);
  };
  if (weights) fetch(kPrefetchDistance);  // a kernel's own prefetches start only after these bytes
  while (counter.value.load(std::memory_order_acquire) < value) {
    if (weights && fetched < kMaxBytes) fetch(kBurstBytes);
    else if (++spins > kSpinsBeforeYield) std::this_thread::yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#endif
  }
}

}  // namespace

// Each thread streams through its own share of a step's items, then helps with the others'. A step
// ends when its items are done, not when every thread arrives, so a thread that the system has
// preempted holds nobody up unless it is in the middle of an item.
void Program::run(Index count, int threads) const {
  if (steps_.size() == 1 && steps_[0].items(count) == 1) return steps_[0].run(count, 0);
  std::vector<Counter> shares(threads);
  Counter arrived;
  Counter finished;
#pragma omp parallel num_threads(threads)
  {
    const int self = arrived.value++;
    Index base = 0;
    for (const Step& step : steps_) {
      const Index items = step.items(count);
      wait_until(finished, base, items ? step.stream(items * self / threads) : nullptr);
      Index done = 0;
      for (int offset = 0; offset < threads; ++offset) {
        const int owner = (self + offset) % threads;
        const Index first = items * owner / threads;
        const Index size = items * (owner + 1) / threads - first;
        for (Index item; (item = claim(shares[owner], base, size)) >= 0; ++done) step.run(count, first + item);
      }
      if (done) finished.value.fetch_add(done, std::memory_order_release);
      base += items;
    }
  }
}

float* scratch(Index count) {
  constexpr uintptr_t kAlignment = 64;
  thread_local std::vector<float> buffer;
  if (buffer.size() < count + kAlignment) buffer.resize(2 * count + kAlignment);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(buffer.data()) + kAlignment - 1) & -kAlignment);
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#if defined(DFLASH2_HAS_avx2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // these imply F16C
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512);
    if (__builtin_cpu_supports("avx512bw")) found.push_back(&avx512bw);
    found.push_back(&avx2);
  }
#elif defined(DFLASH2_HAS_neon)
#if defined(__linux__)  // every Apple processor has byte dot products
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
    found.push_back(&neon);
#endif
  found.push_back(&portable);
  return found;
}

}  // namespace dflash2
