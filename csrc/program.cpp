#include "program.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(DFLASH2_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Apple's Clang has no omp.h. These two come from the runtime that torch has loaded.
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();

namespace dflash2 {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr Index kSpinsBeforeYield = 2000;
constexpr auto kContendedYield = 20us;  // a yield that takes this long has let another thread run
constexpr auto kFirstSleep = 200us;     // each further sleep in a run is four times as long
constexpr auto kLongestSleep = 50ms;
constexpr Index kPrefetchBurst = 1024;  // bytes, in place of one spin
constexpr Index kMostPrefetched = 128 << 10;

struct alignas(128) Counter {
  std::atomic<Index> value{0};
};

// What the threads of one run share. The counters only ever grow, so no thread has to reset them between steps.
struct Team {
  std::vector<Counter> shares;  // each thread's: the step's first item number, plus the items taken from the share
  Counter finished{};
  std::atomic<int> sleepers{0};
  std::mutex mutex{};
  std::condition_variable run_ended{};
  std::atomic<bool> ended{false};

  bool has_finished(Index items) const { return finished.value.load(std::memory_order_acquire) >= items; }

  // Takes the next of a share's `size` items, or returns -1. The step's items are numbered from `base`.
  Index claim(Index owner, Index base, Index size) {
    std::atomic<Index>& share = shares[owner].value;
    Index seen = share.load(std::memory_order_relaxed);
    while (true) {
      const Index taken = seen > base ? seen - base : 0;
      if (taken >= size) return -1;
      if (share.compare_exchange_weak(seen, base + taken + 1, std::memory_order_relaxed)) return taken;
    }
  }

  // Sleeps if another thread wanted this core, unless a teammate has just gone to sleep or none would stay awake.
  void yield(Clock::duration& sleep) {
    int asleep = sleepers;
    const auto before = Clock::now();
    std::this_thread::yield();
    if (Clock::now() - before < kContendedYield || asleep + 1 >= omp_get_num_threads()) return;
    if (!sleepers.compare_exchange_strong(asleep, asleep + 1)) return;
    std::unique_lock lock(mutex);
    run_ended.wait_for(lock, sleep, [&] { return ended.load(); });
    --sleepers;
    sleep = std::min<Clock::duration>(4 * sleep, kLongestSleep);
  }

  void end() {
    ended = true;
    if (!sleepers) return;
    const std::lock_guard lock(mutex);
    run_ended.notify_all();
  }
};

// Returns where it ended.
Index prefetch(const void* weights, Index from, Index bytes) {
  for (Index at = from; at < from + bytes; at += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(weights) + at, kRead, kSecondLevel);
  return from + bytes;
}

void spin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Each thread streams through its own share of a step's items, and then helps its neighbours, the nearest first. A step
// ends when its items are done, not when every thread arrives, so a thread that sleeps or has been preempted holds
// nobody up unless it is in the middle of an item.
void Program::run(Index count, int threads) const {
  if (steps_.size() == 1 && steps_[0].items(count) == 1) return steps_[0].run(count, 0);
  Team team{std::vector<Counter>(threads)};
#pragma omp parallel num_threads(threads)
  {
    const int self =
        omp_get_thread_num();  // the same in every run, so a thread reads the weights that it touched first
    Clock::duration sleep = kFirstSleep;
    Index base = 0;
    for (size_t index = 0; index < steps_.size(); ++index) {
      const Step& step = steps_[index];
      const Index items = step.items(count);
      const auto work_on_share = [&](Index owner) {
        const Index first = items * owner / threads;
        const Index size = items * (owner + 1) / threads - first;
        Index done = 0;
        for (Index item; size && (item = team.claim(owner, base, size)) >= 0; ++done) step.run(count, first + item);
        if (done) team.finished.value.fetch_add(done, std::memory_order_release);
        return done > 0;
      };
      work_on_share(self);
      Index distance = 1;
      const auto help = [&] {
        while (distance < threads && work_on_share((self + distance++) % threads)) continue;
      };
      help();

      // Weights do not depend on the step before, so the time spent waiting for it goes into prefetching them.
      const void* weights = first_weights(index + 1, count, self, threads);
      Index fetched = weights ? prefetch(weights, 0, kPrefetchDistance) : 0;  // a kernel's own prefetches start there
      for (Index spins = 0; !team.has_finished(base + items); ++spins) {
        // Reading a share's counter slows its owner, so a thread looks farther only when it has waited longer.
        if (distance < threads && spins >= distance * distance) help();
        else if (weights && fetched < kMostPrefetched) fetched = prefetch(weights, fetched, kPrefetchBurst);
        else if (spins > kSpinsBeforeYield && distance == threads) team.yield(sleep);
        else spin();
      }
      base += items;
    }
    team.end();
  }
}

const void* Program::first_weights(size_t index, Index count, int thread, int threads) const {
  if (index == steps_.size() || !steps_[index].stream) return nullptr;
  const Index items = steps_[index].items(count);
  return items ? steps_[index].stream(items * thread / threads) : nullptr;
}

std::vector<std::vector<double>> Program::time_items(Index count) const {
  std::vector<std::vector<double>> seconds;
  for (const Step& step : steps_) {
    std::vector<double>& own = seconds.emplace_back(step.items(count));
    auto started = Clock::now();
    for (size_t item = 0; item < own.size(); ++item) {
      step.run(count, item);
      const auto now = Clock::now();
      own[item] = std::chrono::duration<double>(now - started).count();
      started = now;
    }
  }
  return seconds;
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
  [[maybe_unused]] constexpr unsigned kAvxVnniBit = 1 << 4;
  constexpr unsigned kAvx512Bf16Bit = 1 << 5;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // these imply F16C
    unsigned newer = 0;  // feature bits that older compilers have no name for
    unsigned unused;
    __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
    if (__builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512);
      // AMD's bfloat16 dot product does twice the work of a float32 FMA in the same time. Intel's gains nothing.
      if (newer & kAvx512Bf16Bit) found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512bf16);
    }
    if (__builtin_cpu_supports("avx512bw")) found.push_back(&avx512bw);
#if defined(DFLASH2_HAS_avxvnni)
    if (newer & kAvxVnniBit) found.push_back(&avxvnni);
#endif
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
