// The arguments of each kernel, and the table of kernels that each instruction set fills.
//
// Activations are contiguous float32. A kernel splits its work into items that may run on any
// thread in any order. Every output is summed in one fixed order, whatever the number of rows,
// items or threads: that is what makes speculative output equal plain output bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dflash2 {

using Index = std::ptrdiff_t;

// In bytes.
constexpr Index kCacheLine = 64;
constexpr Index kPage = 4096;
constexpr Index kPrefetchDistance = 8192;

// Arguments of __builtin_prefetch. Weights go to the second-level cache, leaving the first to activations.
enum Access { kRead, kWrite };
constexpr int kSecondLevel = 2;

struct Format;

enum class ScaleType { float32, bfloat16, float16 };

// A weight matrix, repacked into panels of outputs in the order in which a matmul reads them.
// kernels/formats/ has each format's layout of a panel.
struct Matrix {
  const Format* format;
  uint8_t* panels;
  Index outputs;
  Index inputs;
  // The rest is for quantised formats.
  Index block_size;  // inputs that share a scale
  ScaleType scale_type;
  bool zero_points;  // an offset is subtracted from the code, instead of added to the weight
  bool exact;        // multiply by float activations, without rounding them
};

struct Matmul {
  Matrix matrix;
  const void* x;           // [rows, inputs] floats, or what `quantise` made of them for this matrix
  const float* bias;       // [outputs], or null
  const float* residual;   // [rows, outputs], or null
  float* out;              // [rows, outputs]
  Index first_output = 0;  // in the panels, where the matrix is one expert of many
};

// Up to three matmuls, in any formats, shared among the threads as one job.
struct Linear {
  static constexpr int kMaxMatmuls = 3;
  Matmul matmuls[kMaxMatmuls];
  int count;
};

// What a gate goes through. `Activation` in dflash2/backends/base.py has the same order, and the formulas.
enum Activation { kSilu, kSigmoid, kGelu, kRelu, kSoftplus, kClampedSilu };

// activation(gate) * up. Only the gate's `out` is written.
struct SwiGlu {
  Matmul gate;
  Matmul up;
  int activation = kSilu;
};

// The choices that fell on one expert, once they are sorted.
struct ExpertRows {
  int64_t expert;
  int64_t first_row;
  int64_t rows;
};

// Which experts each row runs. `sort_choices` fills the last three fields.
struct Routes {
  Index experts;
  Index k;
  const int64_t* choices;  // [rows, k]: the experts, best first
  int64_t* places;         // [rows, k]: each choice's row in the sorted order
  ExpertRows* groups;      // one for each expert that was chosen
  int64_t* group_count;
};

// Picks each row's experts by the router's logits, and weighs them. `Routing` in Python explains the fields.
struct Route {
  const float* logits;  // [rows, experts]
  const float* bias;    // [experts], or null
  const float* scales;  // [experts], or null
  int64_t* choices;     // [rows, k]
  float* weights;       // [rows, k]
  Index experts;
  Index k;
  bool sigmoid;
  bool normalise;
};

// Copies each row, of floats or of rounded activations, to the place of each of its choices.
struct Dispatch {
  Routes routes;
  const uint8_t* x;
  uint8_t* out;
  Index row_bytes;
};

// One matmul, or the gate and the up matmul of a SwiGLU, of each sorted row with its own expert.
struct ExpertMatmul {
  Routes routes;
  Matmul matmuls[2];  // each matrix holds the outputs of one expert after another
  int count;
  int activation = kSilu;
};

// The weighted sum of each row's experts.
struct Combine {
  Routes routes;
  const float* weights;   // [rows, k]
  const float* x;         // [rows * k, width], sorted
  const float* residual;  // or null
  float* out;
  Index width;
};

// Rounds activations to int8 or bfloat16, in the form in which a matmul with this matrix reads them.
struct Quantise {
  Matrix matrix;
  const float* x;
  void* out;
};

// out[row][i] = x[row][order[i]].
struct Gather {
  const float* x;
  const int64_t* order;
  float* out;
  Index width;
};

struct TakeRows {
  Matrix matrix;
  const int64_t* ids;
  float* out;
};

// Where a file keeps the codes of a block. dflash2/weights/packing.py explains the fields.
struct BitField {
  Index offset;
  Index size;
  int width;
  Index span;
};

struct Packing {
  Index block_bytes;  // 0 if the codes are unpacked already
  BitField low;
  BitField high;
};

// Writes rows of a quantised matrix, from `first_row` on. dflash2/weights/matrix.py describes the tensors.
struct Repack {
  Matrix matrix;
  Index first_row;
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* offsets;
  const uint8_t* group_scales;
  const uint8_t* group_offsets;
  Packing packing = {};
};

// A few rows of activations times one panel.
struct Tile {
  const Matrix& matrix;
  const uint8_t* panel;
  const void* x;  // the first of the rows
  Index rows;
  float* out;  // [rows, panel width]
  // While it runs, the tile prefetches 1 / `tiles` of a panel's bytes, starting at `ahead`.
  const uint8_t* ahead;
  Index tiles;
};

// What the kernels can do with one weight format.
struct Format {
  const char* name;
  Index (*panel_bytes)(const Matrix&);
  void (*take_row)(const Matrix&, const uint8_t* panel, Index output, float* out);
  void (*float_tile)(const Tile&);
  // Null for floats, which torch repacks.
  void (*repack_row)(const Repack&, Index row, const uint8_t* codes) = nullptr;
  void (*dequantise_slice)(const Matrix&, const uint8_t* panel, Index input, float* out) = nullptr;
  // The rest is for the formats that round activations. Those with the same `quantise_row` can share them.
  void (*quantise_row)(const float* x, Index width, void* out) = nullptr;
  Index (*quantised_row_bytes)(Index width) = nullptr;
  void (*rounded_tile)(const Tile&) = nullptr;
  Index rounded_tile_rows = 0;
};

static inline bool rounds_activations(const Matrix& matrix) { return matrix.format->rounded_tile && !matrix.exact; }

// Of one row of a matmul's `x`.
static inline Index activation_bytes(const Matrix& matrix) {
  return rounds_activations(matrix) ? matrix.format->quantised_row_bytes(matrix.inputs) : matrix.inputs * sizeof(float);
}

struct RmsNorm {
  const float* x;
  const float* weight;
  float* out;
  Index width;
  float eps;
  const float* residual;  // added after the norm, or null
  Index groups = 1;       // so many rows in turn have weights of their own
};

// cap * tanh(x * scale / cap), or x * scale if the cap is 0.
struct SoftCap {
  const float* x;
  float* out;
  Index width;
  float scale;
  float cap;
};

// RoPE's cosines, then sines, of each row's position times each frequency.
struct Rotation {
  const int64_t* positions;
  const float* frequencies;
  float* out;
  Index pairs;
  float scale;
};

// Applies RoPE to [rows, heads, head_dim].
struct Rotate {
  const float* x;
  const float* rotation;
  float* out;
  Index heads;
  Index pairs;
  Index head_dim = 2 * pairs;  // channels beyond the pairs are copied
};

// The drafter's causal convolution within each block of rows.
struct Convolve {
  const float* x;
  const float* base;      // [taps, width]
  const float* dynamic;   // [rows, 2 sides, taps, groups], offset to the side in use
  const float* residual;  // or null
  float* out;
  Index block_size;
  Index taps;
  Index width;
  Index groups;
};

struct TopK {
  const float* x;
  float* values;
  int64_t* indices;
  Index width;
  Index k;
};

// The selector's score for each candidate of a draft position, after each candidate of the position before.
struct PairScores {
  const float* gates;            // [rows, rank]
  const int64_t* anchors;        // [rows / drafts]
  const int64_t* candidates;     // [rows, k]
  const uint16_t* predecessors;  // [entries, rank], bfloat16
  const uint16_t* successors;    // the same
  float* out;                    // [rows, k before, k]
  Index drafts;
  Index k;
  Index rank;
};

// One request's rows in a pass.
struct Segment {
  const void* cache;  // the address of each of its KV blocks, in position order; or its recurrent state
  float* scores;      // [rows * heads, 1 + blocks, kBlock] if threads are to share its context, or null
  Index start;        // the position of its first row
  Index first_row;
  Index rows;
  const Index* parents;  // each row's parent within the segment; null for a chain
};

struct Batch {
  const Segment* segments;
  Index count;
  Index threads = 1;  // attention makes at least so many items, where it can
};

constexpr Index kBlock = 32;  // the positions in a block of the KV cache; BLOCK_SIZE in Python

// Of one layer's KV cache. kernels/kv_cache.h has the layout.
struct KVShape {
  Index heads;
  Index head_dim;
  bool float16;
};

// Writes a pass's keys and values to the KV cache, after the committed ones.
struct Store {
  const Batch* batch;
  const float* keys;
  const float* values;
  Index layer;
  KVShape shape;
};

// Moves the accepted rows of a draft tree next to each other. A row of this kernel is one KV head of one layer.
struct Keep {
  const void* blocks;
  const int64_t* path;
  Index count;
  Index start;
  KVShape shape;
};

// One stage of a layer's attention. It takes a call for each, in this order.
struct Attend {
  enum { kScores, kSoftmax, kValues, kStages };
  const Batch* batch;
  const float* queries;
  float* out;
  Index layer;
  KVShape shape;
  Index num_heads;
  Index window;  // 0 for none
  bool causal;
  int stage;
  const float* sinks = nullptr;  // [heads]: a score that joins each softmax, and has no value
};

// activation(gates) * x.
struct Gate {
  const float* x;
  const float* gates;
  float* out;
  Index width;
  Index stride;  // between the rows of x
  int activation;
  bool per_row;  // one gate for each row
};

// The shape of a model's Gated DeltaNet or Mamba-2 layers.
struct DeltaSizes {
  Index layers;
  Index key_heads;
  Index value_heads;
  Index key_dim;
  Index value_dim;
  Index kernel_size;
  bool mamba = false;
};

// One recurrent layer. Here a segment's cache is its recurrent state.
struct Recur {
  const Batch* batch;
  float* const* journal;
  const float* x;        // [rows, channels]: queries, keys and values before the convolution
  const float* dt;       // [rows, value heads], before the bias and the softplus
  const float* beta;     // [rows, value heads], before the sigmoid
  const float* conv;     // [kernel_size, channels]
  const float* A;        // [value heads]: -exp(A_log)
  const float* dt_bias;  // [value heads]
  float* out;
  Index layer;
  DeltaSizes sizes;
  const float* conv_bias = nullptr;  // [channels]
  const float* D = nullptr;          // [value heads], in Mamba-2
};

// Applies the journal's updates for the accepted rows to a recurrent state.
struct Advance {
  float* state;
  float* journal;
  const int64_t* path;
  DeltaSizes sizes;
};

// Measures one of the machine's two limits. A row reads kSize bytes, or does as many int8 multiply-adds.
struct Probe {
  static constexpr Index kSize = 1 << 20;
  const uint8_t* memory;  // null for the arithmetic
  float* out;             // [rows], so that the work has a result
};

template <class Args>
struct Kernel {
  Index (*items)(const Args&, Index rows);
  void (*run)(const Args&, Index rows, Index item);
  // Where an item starts streaming weights, for a waiting thread to prefetch. May be left out.
  const void* (*stream)(const Args&, Index item) = nullptr;
};

struct Kernels {
  const char* name;
  Index panel_width;
  const Format* formats;
  Index format_count;
  Kernel<Linear> linear;
  Kernel<SwiGlu> swiglu;
  Kernel<Route> route;
  Kernel<Routes> sort_choices;
  Kernel<Dispatch> dispatch;
  Kernel<ExpertMatmul> expert_matmul;
  Kernel<Combine> combine;
  Kernel<Quantise> quantise;
  Kernel<Gather> gather;
  Kernel<TakeRows> take_rows;
  Kernel<Matrix> touch;
  Kernel<Repack> repack;
  Kernel<RmsNorm> rms_norm;
  Kernel<SoftCap> soft_cap;
  Kernel<Rotation> rotation;
  Kernel<Rotate> rotate;
  Kernel<Convolve> convolve;
  Kernel<TopK> top_k;
  Kernel<PairScores> pair_scores;
  Kernel<Store> store;
  Kernel<Keep> keep;
  Kernel<Attend> attend;
  Kernel<Gate> gate;
  Kernel<Recur> recur;
  Kernel<Advance> advance;
  Kernel<Probe> probe;
};

extern const Kernels avx512bf16, avx512, avx512bw, avxvnni, avx2, neon, portable;

// At least `count` floats that belong to the calling thread until its next call.
float* scratch(Index count);

}  // namespace dflash2
