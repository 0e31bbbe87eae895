// The gated delta rule of Gated DeltaNet layers, and Mamba-2's simpler rule, for chains and trees of new rows.
//
// A pass leaves a request's state alone, and writes each row's update to a journal. A commit applies the updates of
// the accepted rows with the same arithmetic, so a state depends only on the tokens that it has processed.
#pragma once

#include "activation.h"

namespace dflash2 {
namespace {

// Sizes and offsets, in floats. dflash2/backends/recurrent.py describes the state and the journal.
struct DeltaLayout : DeltaSizes {
  Index group = value_heads / key_heads;
  Index channels = 2 * key_heads * key_dim + value_heads * value_dim;
  // A layer's state.
  Index conv_state = (kernel_size - 1) * channels;
  Index head_state = key_dim * value_dim;
  Index layer_state = conv_state + value_heads * head_state;
  // An entry of the journal, which starts with the row's inputs to the convolution.
  Index keys = channels;
  Index deltas = keys + key_heads * key_dim;
  Index decays = deltas + value_heads * value_dim;
  Index entry = decays + value_heads;
};

// One row's update of one head: state = decay * state + key x delta.
struct Update {
  const float* key;
  float* delta;
  float decay;

  Update(const DeltaLayout& at, float* entry, Index head)
      : key(entry + at.keys + head / at.group * at.key_dim),
        delta(entry + at.deltas + head * at.value_dim),
        decay(exp(splat(entry[at.decays + head]))[0]) {}
  Vec applied(Vec state, Index i, Vec change) const { return fma(splat(key[i]), change, state * decay); }
};

// The delta rule for `Vectors` vectors of a head's columns. `update.delta` holds the row's value, and becomes
// beta * (value - decay * key . state). The state goes from `from` to `to`, and the output is query . new state.
// Mamba-2 leaves out the key's product with the state, and adds `skip` times the value to the output.
template <int Vectors>
void delta_rule(const DeltaLayout& at, const Update& update, float beta, float skip, const float* query,
                const float* from, float* to, float* out, Index column) {
  const Index left = Vectors > 1 ? kLanes : at.value_dim - column;
  Vec recalled[Vectors]{};
  Vec delta[Vectors];
  Vec output[Vectors]{};
  for (Index i = 0; i < (at.mamba ? 0 : at.key_dim); ++i) {
    DFLASH2_UNROLL
    for (int v = 0; v < Vectors; ++v)
      recalled[v] = fma(splat(update.key[i]), load(from + i * at.value_dim + column + v * kLanes, left), recalled[v]);
  }
  DFLASH2_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    float* slot = update.delta + column + v * kLanes;
    if (at.mamba) output[v] = load(slot, left) * skip;
    delta[v] = (load(slot, left) - recalled[v] * update.decay) * beta;
    store(slot, delta[v], left);
  }
  for (Index i = 0; i < at.key_dim; ++i) {
    DFLASH2_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Index cell = i * at.value_dim + column + v * kLanes;
      const Vec state = update.applied(load(from + cell, left), i, delta[v]);
      store(to + cell, state, left);
      output[v] = fma(splat(query[i]), state, output[v]);
    }
  }
  DFLASH2_UNROLL
  for (int v = 0; v < Vectors; ++v) store(out + column + v * kLanes, output[v], left);
}

// Scales `x` to an L2 norm of `length`.
void l2_normalise(float* x, Index width, float length) {
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) squares = fma(load(x + i, width - i), load(x + i, width - i), squares);
  const float scale = length / __builtin_sqrtf(sum(squares) + 1e-6f);
  for (Index i = 0; i < width; i += kLanes) store(x + i, load(x + i, width - i) * scale, width - i);
}

// One segment's rows in one layer.
struct DeltaRows {
  const Recur& args;
  const Segment& segment;
  const DeltaLayout at{args.sizes};
  const float* state = static_cast<const float*>(segment.cache) + args.layer * at.layer_state;

  Index parent(Index row) const { return segment.parents && row >= 0 ? segment.parents[row] : row - 1; }
  float* entry(Index row) const {
    return *args.journal + ((segment.first_row + row) * at.layers + args.layer) * at.entry;
  }
  // Negative rows are the committed ones before the pass.
  const float* input(Index row) const {
    return row >= 0 ? args.x + (segment.first_row + row) * at.channels : state + at.conv_state + row * at.channels;
  }

  void write_inputs(Index row, Index first, Index width) const {
    __builtin_memcpy(entry(row) + first, input(row) + first, width * sizeof(float));
  }

  // The convolution of `width` channels over the row and its ancestors, through SiLU.
  void causal_conv(Index row, Index first, Index width, float* out) const {
    for (Index i = 0; i < width; i += kLanes) {
      Vec total = args.conv_bias ? load(args.conv_bias + first + i, width - i) : Vec{};
      for (Index tap = at.kernel_size - 1, source = row; tap >= 0; --tap, source = parent(source)) {
        const Vec weight = load(args.conv + tap * at.channels + first + i, width - i);
        total = fma(weight, load(input(source) + first + i, width - i), total);
      }
      store(out + i, total * sigmoid(total), width - i);
    }
  }

  // The row's key follows its `query`.
  void step(Index row, Index head, const float* query, const float* from, float* to) const {
    const Index own = (segment.first_row + row) * at.value_heads + head;
    const float dt = softplus(args.dt[own] + args.dt_bias[head]);
    entry(row)[at.decays + head] = args.A[head] * dt;
    Update update(at, entry(row), head);
    update.key = query + at.key_dim;  // another thread may not have written it to the journal yet
    const Index first = 2 * at.key_heads * at.key_dim + head * at.value_dim;
    write_inputs(row, first, at.value_dim);
    causal_conv(row, first, at.value_dim, update.delta);
    const float beta = at.mamba ? dt : sigmoid(splat(args.beta[own]))[0];
    const float skip = at.mamba ? args.D[head] : 0;
    float* out = args.out + own * at.value_dim;
    Index column = 0;
    for (; column + 4 * kLanes <= at.value_dim; column += 4 * kLanes)
      delta_rule<4>(at, update, beta, skip, query, from, to, out, column);
    for (; column < at.value_dim; column += kLanes) delta_rule<1>(at, update, beta, skip, query, from, to, out, column);
  }

  // Depth first. A row's last child takes over its state, and the others use the scratch memory after it.
  void descend(Index row, Index head, const float* queries, const float* from, float* own) const {
    for (Index last; row >= 0; row = last, from = own) {
      step(row, head, queries + 2 * row * at.key_dim, from, own);
      last = -1;
      for (Index child = row + 1; child < (segment.parents ? segment.rows : least(segment.rows, row + 2)); ++child) {
        if (parent(child) != row) continue;
        if (last >= 0) descend(last, head, queries, own, own + at.head_state);
        last = child;
      }
    }
  }
};

// An item is one value head of one segment. Heads that share a key head each compute its query and key, and the first
// of them writes the journal.
Index recur_items(const Recur& args, Index) { return args.batch->count * args.sizes.value_heads; }

void recur(const Recur& args, Index, Index item) {
  const DeltaRows rows{args, args.batch->segments[item / args.sizes.value_heads]};
  const DeltaLayout& at = rows.at;
  const Index head = item % at.value_heads;
  const Index first_query = head / at.group * at.key_dim;
  const Index first_key = at.key_heads * at.key_dim + first_query;
  const Index count = rows.segment.rows;
  const Index states_size = (rows.segment.parents ? count / 2 + 1 : 1) * at.head_state;
  float* states = scratch(states_size + 2 * count * at.key_dim);
  float* queries = states + states_size;
  for (Index row = 0; row < count; ++row) {
    float* query = queries + 2 * row * at.key_dim;
    float* key = query + at.key_dim;
    rows.causal_conv(row, first_query, at.key_dim, query);
    rows.causal_conv(row, first_key, at.key_dim, key);
    if (!at.mamba) {
      l2_normalise(query, at.key_dim, 1 / __builtin_sqrtf(at.key_dim));
      l2_normalise(key, at.key_dim, 1);
    }
    if (head % at.group) continue;
    rows.write_inputs(row, first_query, at.key_dim);
    rows.write_inputs(row, first_key, at.key_dim);
    __builtin_memcpy(rows.entry(row) + at.keys + first_query, key, at.key_dim * sizeof(float));
  }
  rows.descend(0, head, queries, rows.state + at.conv_state + head * at.head_state, states);
}

// An item is one value head of one layer.
Index advance_items(const Advance& args, Index) { return args.sizes.layers * args.sizes.value_heads; }

void advance(const Advance& args, Index rows, Index item) {
  const DeltaLayout at{args.sizes};
  const Index layer = item / at.value_heads;
  const Index head = item % at.value_heads;
  float* state = args.state + layer * at.layer_state + at.conv_state + head * at.head_state;
  for (Index row = 0; row < rows; ++row) {
    const Update update(at, args.journal + (args.path[row] * at.layers + layer) * at.entry, head);
    for (Index i = 0; i < at.key_dim; ++i) {
      for (Index column = 0; column < at.value_dim; column += kLanes) {
        float* cell = state + i * at.value_dim + column;
        const Index left = at.value_dim - column;
        store(cell, update.applied(load(cell, left), i, load(update.delta + column, left)), left);
      }
    }
  }
}

}  // namespace
}  // namespace dflash2
