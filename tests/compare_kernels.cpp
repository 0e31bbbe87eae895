// Runs every NEON kernel beside its portable twin, under an emulator where torch is not to be had.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>

#include "program.h"

using namespace dflash2;
using Floats = std::vector<float>;

constexpr Index kRows = 21;
constexpr Index kHeads = 4;
constexpr Index kHeadDim = 12;
constexpr Index kWidth = kHeads * kHeadDim;
constexpr Index kOutputs = 45;
constexpr Index kBest = 5;

// The outputs of all kernels for the first `rows` rows, one list for each kernel.
std::vector<Floats> run_all(const Kernels& kernels, Index rows) {
  std::mt19937 random(1);
  const auto noise = [&](Index count) {
    Floats values(count);
    for (float& value : values) value = int(random() % 255 - 127) / 128.f;  // exact in every storage type
    return values;
  };
  std::vector<Floats> outputs;
  const auto out = [&](Index width) { return outputs.emplace_back(rows * width).data(); };
  const Floats x = noise(kRows * kWidth);
  const Floats y = noise(kRows * kWidth);
  const Floats weights = noise(kOutputs * kWidth);
  std::vector<int64_t> ids(kRows);
  std::vector<int64_t> indices(kRows * kBest);
  for (int64_t& id : ids) id = random() % kOutputs;

  const Index panel = kernels.panel_width;
  Floats singles((kOutputs + panel) * kWidth);
  std::vector<uint16_t> brains(singles.size());
  std::vector<__fp16> halves(singles.size());
  for (Index i = 0; i < kOutputs * kWidth; ++i) {
    const Index output = i / kWidth;
    const Index at = (output / panel * kWidth + i % kWidth) * panel + output % panel;
    halves[at] = singles[at] = weights[i];
    std::memcpy(&brains[at], reinterpret_cast<const char*>(&weights[i]) + 2, 2);
  }

  Program program(kernels);
  std::deque<std::vector<uint8_t>> buffers;
  // The 45 outputs are 5 experts, of which each row runs 2.
  constexpr Index kExperts = 5;
  constexpr Index kActive = 2;
  constexpr Index kExpertOutputs = kOutputs / kExperts;
  std::vector<int64_t> choices(kRows * kActive);
  std::vector<int64_t> places(kRows * kActive);
  std::vector<ExpertRows> groups(kExperts);
  int64_t group_count;
  const Routes routes{kExperts, kActive, choices.data(), places.data(), groups.data(), &group_count};
  program.add(kernels.top_k, 1, {y.data(), out(kActive), choices.data(), kExperts, kActive});
  program.add(kernels.sort_choices, 1, routes);
  Floats sorted_outputs(kRows * kActive * kExpertOutputs);
  const auto add_experts = [&](const Matrix& matrix, const void* input) {
    const Index bytes = activation_bytes(matrix);
    uint8_t* sorted = buffers.emplace_back(rows * kActive * bytes).data();
    program.add(kernels.dispatch, 1, {routes, static_cast<const uint8_t*>(input), sorted, bytes});
    const Matmul matmul{matrix, sorted, nullptr, nullptr, sorted_outputs.data()};
    for (const int count : {1, 2}) {
      program.add(kernels.expert_matmul, 1, {routes, {matmul, matmul}, count});
      program.add(kernels.combine, 1,
                  {routes, y.data(), matmul.out, x.data(), out(kExpertOutputs), kExpertOutputs});
    }
  };
  const auto add_matmuls = [&](const Matrix& matrix) {
    const void* input = x.data();
    if (rounds_activations(matrix)) {
      void* rounded = buffers.emplace_back(rows * activation_bytes(matrix)).data();
      program.add(kernels.quantise, 1, {matrix, x.data(), rounded});
      input = rounded;
    }
    program.add(kernels.linear, 1, {{{matrix, input, y.data(), y.data(), out(kOutputs)}}, 1});
    program.add(kernels.swiglu, 1, {{matrix, input, nullptr, nullptr, out(kOutputs)}, {matrix, input, y.data()}});
    program.add(kernels.take_rows, 1, {matrix, ids.data(), out(kWidth)});
    add_experts(matrix, input);
  };
  void* const float_panels[] = {singles.data(), brains.data(), halves.data()};
  for (int i = 0; i < 3; ++i)
    add_matmuls({&kernels.formats[i], static_cast<uint8_t*>(float_panels[i]), kOutputs, kWidth});

  // Any bytes will do as codes and as group terms. These scales are small in each of the three types.
  std::vector<uint8_t> codes(kOutputs * kWidth);
  for (uint8_t& code : codes) code = random();
  const std::vector<uint16_t> small_halves(kOutputs * 2, 0x0011);
  const std::vector<uint16_t> small_brains(kOutputs * 4, 0x3588);
  for (Index i = 3; i < kernels.format_count; ++i) {
    Matrix matrix{&kernels.formats[i], nullptr, kOutputs, kWidth, 32, ScaleType(i % 3)};
    matrix.panels = buffers.emplace_back((kOutputs / panel + 1) * matrix.format->panel_bytes(matrix)).data();
    const auto* scales = (const uint8_t*)(matrix.scale_type == ScaleType::float16 ? small_halves : small_brains).data();
    Program repack(kernels);
    repack.add(kernels.repack, 1, {matrix, 0, codes.data(), scales, scales, codes.data(), codes.data()});
    repack.run(kOutputs, 1);
    add_matmuls(matrix);
    matrix.exact = true;
    add_matmuls(matrix);
  }

  std::vector<int64_t> order(kWidth);
  for (int64_t& input : order) input = random() % kWidth;
  program.add(kernels.gather, 1, {x.data(), order.data(), out(kWidth), kWidth});
  program.add(kernels.rms_norm, 1, {x.data(), y.data(), out(kWidth), kWidth, 1e-5f, y.data()});
  program.add(kernels.soft_cap, 1, {x.data(), out(kWidth), kWidth, 3.f, 2.f});
  program.add(kernels.rotation, 1, {ids.data(), y.data(), out(kHeadDim), kHeadDim / 2, 1.f});
  program.add(kernels.rotate, 1, {x.data(), y.data(), out(kWidth), kHeads, kHeadDim / 2});
  program.add(kernels.convolve, 1, {x.data(), weights.data(), y.data(), y.data(), out(kWidth), 7, 2, kWidth, 3});
  program.add(kernels.top_k, 1, {x.data(), out(kBest), indices.data(), kWidth, kBest});

  // A tree after 270 positions of context, in scattered blocks: in both types, whole and split between threads.
  constexpr Index kContext = 270;
  std::vector<Index> parents{-1};
  for (Index row = 1; row < kRows; ++row) parents.push_back(random() % row);
  const Floats context = noise(kContext * kWidth);
  Floats cache(1 << 15);
  Floats scores(1 << 15);
  std::vector<float*> blocks;
  for (Index block = 0; block < 10; ++block) blocks.push_back(&cache[block * 7 % 10 * 3000]);
  const Segment prompt{blocks.data(), nullptr, 0, 0, kContext, nullptr};
  const Segment trees[] = {{blocks.data(), nullptr, kContext, 0, rows, parents.data()},
                           {blocks.data(), scores.data(), kContext, 0, rows, parents.data()}};
  const Batch batches[] = {{&trees[0], 1}, {&trees[1], 1}, {&prompt, 1}};
  for (const bool float16 : {false, true}) {
    const KVShape shape{2, kHeadDim, float16};
    program.add(kernels.store, 1, {&batches[2], context.data(), context.data() + kWidth, 0, shape});
    program.add(kernels.store, 1, {&batches[0], y.data(), weights.data(), 0, shape});
    for (const bool split : {false, true}) {
      float* result = out(kWidth);
      const Index window = split ? 0 : 3;
      for (int stage = 0; stage < Attend::kStages; ++stage)
        program.add(kernels.attend, 1, {&batches[split], x.data(), result, 0, shape, kHeads, window, true, stage});
    }
  }

  // One recurrent layer of 48 channels, whose state starts as noise.
  const DeltaSizes sizes{1, 1, 2, 6, 18, 3};
  Floats state = noise(2 * kWidth + 2 * 6 * 18);
  Floats journal(kRows * 2 * kWidth);
  const Floats rates{-0.1f, -1};
  float* const journal_address = journal.data();
  const Segment recurrent{state.data(), nullptr, 0, 0, rows, parents.data()};
  const Batch states{&recurrent, 1};
  const float* a = x.data();
  const float* b = y.data();
  program.add(kernels.gate, 1, {a, b, out(kWidth), kWidth, true});
  program.add(kernels.gate, 1, {a, b, out(kWidth), kWidth, false, true});
  const float* kernel = weights.data();
  program.add(kernels.recur, 1, {&states, &journal_address, a, b, b, kernel, rates.data(), b, out(36), 0, sizes});
  program.run(rows, 2);
  const int64_t root = 0;
  Program commit(kernels);
  commit.add(kernels.advance, 1, {state.data(), journal_address, &root, sizes});
  commit.run(1, 2);
  outputs.push_back(state);
  return outputs;
}

int main() {
  const Kernels& best = *available_kernels().front();
  const auto expected = run_all(portable, kRows);
  const auto whole = run_all(best, kRows);
  for (Index rows = 1; rows <= kRows; ++rows) {
    const auto part = run_all(best, rows);
    for (size_t kernel = 0; kernel < part.size(); ++kernel) {
      for (size_t i = 0; i < part[kernel].size(); ++i) {
        const float tolerance = 1e-4 * std::fmax(1, std::fabs(expected[kernel][i]));
        if (part[kernel][i] == whole[kernel][i] && std::fabs(part[kernel][i] - expected[kernel][i]) < tolerance) continue;
        std::printf("output %zu differs at %zu with %td rows\n", kernel, i, rows);
        return 1;
      }
    }
  }
  std::printf("%s agrees with portable, and is batch-invariant\n", best.name);
}
