// A mixture of experts. The rows' choices are sorted by expert, so that each expert is one ordinary matmul on
// neighbouring rows, and its weights are read once. Each row then sums its own experts, in the order of its choices.
#pragma once

#include "matmul.h"
#include "rowwise.h"

namespace dflash2 {
namespace {

void route(const Route& args, Index row) {
  const Index experts = args.experts;
  const float* logits = args.logits + row * experts;
  int64_t* choices = args.choices + row * args.k;
  float* weights = args.weights + row * args.k;
  float* scores = scratch(2 * experts);  // sigmoids, or the softmax before it is divided by its total
  float* biased = scores + experts;
  for (Index i = 0; args.sigmoid && i < experts; i += kLanes) {
    const Vec score = sigmoid(load(logits + i, experts - i));
    store(scores + i, score, experts - i);
    store(biased + i, args.bias ? score + load(args.bias + i, experts - i) : score, experts - i);
  }
  top_k({args.sigmoid ? biased : logits, weights, choices, experts, args.k}, 0);
  for (Index i = 0; !args.sigmoid && i < experts; i += kLanes)
    store(scores + i, exp(load(logits + i, experts - i) - logits[choices[0]]), experts - i);

  float total = args.sigmoid && !args.normalise ? 1 : 1e-20f;
  for (Index j = 0; args.normalise && j < args.k; ++j) total += scores[choices[j]];
  for (Index i = 0; !args.normalise && !args.sigmoid && i < experts; ++i) total += scores[i];
  for (Index j = 0; j < args.k; ++j)
    weights[j] = scores[choices[j]] / total * (args.scales ? args.scales[choices[j]] : 1);
}

Index one_item(const Routes&, Index rows) { return least(rows, 1); }

// A counting sort.
void sort_choices(const Routes& routes, Index rows, Index) {
  const Index choices = rows * routes.k;
  int32_t* next = reinterpret_cast<int32_t*>(scratch(routes.experts));  // each expert's count, then its next place
  __builtin_memset(next, 0, routes.experts * sizeof *next);
  for (Index i = 0; i < choices; ++i) ++next[routes.choices[i]];
  Index count = 0;
  Index first = 0;
  for (Index expert = 0; expert < routes.experts; ++expert) {
    const Index size = next[expert];
    if (size) routes.groups[count++] = {expert, first, size};
    next[expert] = first;
    first += size;
  }
  *routes.group_count = count;
  for (Index i = 0; i < choices; ++i) routes.places[i] = next[routes.choices[i]]++;
}

void dispatch(const Dispatch& args, Index row) {
  const Routes& routes = args.routes;
  for (Index i = row * routes.k; i < (row + 1) * routes.k; ++i)
    __builtin_memcpy(args.out + routes.places[i] * args.row_bytes, args.x + row * args.row_bytes, args.row_bytes);
}

// The part of a matmul with stacked experts that belongs to one of them.
Matmul of_expert(Matmul matmul, const Routes& routes, const ExpertRows& group) {
  matmul.matrix.outputs /= routes.experts;
  matmul.first_output = group.expert * matmul.matrix.outputs;
  if (matmul.bias) matmul.bias += matmul.first_output;
  matmul.x = static_cast<const char*>(matmul.x) + group.first_row * activation_bytes(matmul.matrix);
  matmul.out += group.first_row * matmul.matrix.outputs;
  return matmul;
}

// At most. An expert that starts inside a panel may reach into one more.
Index panels_per_expert(const ExpertMatmul& args) {
  const Index outputs = args.matmuls[0].matrix.outputs / args.routes.experts;
  return ceil_div(outputs, kPanel) + (outputs % kPanel != 0);
}

// Items are counted before the router has run, so there is one for each panel that the rows could need.
Index expert_items(const ExpertMatmul& args, Index rows) {
  return least(rows * args.routes.k, args.routes.experts) * panels_per_expert(args);
}

void expert_matmul(const ExpertMatmul& args, Index rows, Index item) {
  const Routes& routes = args.routes;
  const Index panels = panels_per_expert(args);
  // The panels that are needed are spread evenly over the items, so that each thread gets an equal run of them.
  const Index needed = *routes.group_count * panels;
  const Index items = expert_items(args, rows);
  const Index index = item * needed / items;
  if (index == (item + 1) * needed / items) return;

  const ExpertRows& group = routes.groups[index / panels];
  const Index panel = index % panels;
  const Matmul first = of_expert(args.matmuls[0], routes, group);
  if (panel >= panel_count(first)) return;
  if (args.count == 1) linear_panel(first, group.rows, panel);
  else swiglu({first, of_expert(args.matmuls[1], routes, group), args.activation}, group.rows, panel);
}

void combine(const Combine& args, Index row) {
  const Routes& routes = args.routes;
  const Index width = args.width;
  const int64_t* places = routes.places + row * routes.k;
  const float* weights = args.weights + row * routes.k;
  for (Index j = 0; j < routes.k; ++j) prefetch<kRead>(args.x + places[j] * width, width);
  for (Index i = 0; i < width; i += kLanes) {
    Vec value{};
    for (Index j = 0; j < routes.k; ++j)
      value = fma(load(args.x + places[j] * width + i, width - i), splat(weights[j]), value);
    if (args.residual) value += load(args.residual + row * width + i, width - i);
    store(args.out + row * width + i, value, width - i);
  }
}

}  // namespace
}  // namespace dflash2
