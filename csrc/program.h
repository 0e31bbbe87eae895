// A list of kernel calls that a pool of threads runs from start to end, with no Python between them.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace dflash2 {

// The instruction sets that this build has and this processor can run, best first.
std::vector<const Kernels*> available_kernels();

class Program {
 public:
  explicit Program(const Kernels& kernels) : kernels(kernels) {}

  // The call will cover `rows_each` rows for each unit of the count given to `run`.
  template <class Args>
  void add(Kernel<Args> kernel, Index rows_each, const Args& args) {
    steps_.push_back({[=](Index count) { return kernel.items(args, count * rows_each); },
                      [=](Index count, Index item) { kernel.run(args, count * rows_each, item); }, nullptr});
    if (kernel.stream) steps_.back().stream = [=](Index item) { return kernel.stream(args, item); };
  }

  void run(Index count, int threads) const;

  // Runs on one thread, and returns the seconds of each item of each step.
  std::vector<std::vector<double>> time_items(Index count) const;

  const Kernels& kernels;

 private:
  struct Step {
    std::function<Index(Index count)> items;
    std::function<void(Index count, Index item)> run;
    std::function<const void*(Index item)> stream;
  };
  // Where a thread's share of a step starts streaming weights, or null.
  const void* first_weights(size_t step, Index count, int thread, int threads) const;

  std::vector<Step> steps_;
};

}  // namespace dflash2
