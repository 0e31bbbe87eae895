// Attention over the KV cache, for chains and trees of new rows.
//
// A query's result depends only on the keys that it sees, taken in position order. Where they sit in
// memory and which other queries share the tile change nothing: a masked key adds an exact zero.
#pragma once

#include "tile.h"

namespace dflash2 {
namespace {

// The KV cache of one head of one layer of one request. Both halves are laid out as the panels of a matmul: the keys
// with positions as outputs, then the values with channels as outputs.
struct HeadCache {
  float* keys;
  float* values;
  Index capacity;
  Index head_dim;

  HeadCache(float* cache, Index index, Index capacity, Index head_dim) : capacity(capacity), head_dim(head_dim) {
    keys = cache + index * capacity * (head_dim + round_up(head_dim, kPanel));
    values = keys + capacity * head_dim;
  }
  template <class Args>
  HeadCache(const Args& args, const Segment& segment, Index head)
      : HeadCache(segment.cache, args.layer * args.num_kv_heads + head, segment.capacity, args.head_dim) {}
  // The first key channel at a position; the others follow a panel's width apart.
  float* key(Index at) const { return keys + at / kPanel * kPanel * head_dim + at % kPanel; }
  // A panel's width of value channels at a position.
  float* value(Index at, Index channel) const { return values + channel * capacity + at * kPanel; }
};

// An item is one KV head of one segment.
Index store_items(const Store& args, Index) { return args.batch->count * args.num_kv_heads; }

void store_rows(const Store& args, Index, Index item) {
  const Segment& segment = args.batch->segments[item / args.num_kv_heads];
  const Index head = item % args.num_kv_heads;
  const Index head_dim = args.head_dim;
  const HeadCache cache(args, segment, head);
  for (Index row = 0; row < segment.rows; ++row) {
    const Index from = ((segment.first_row + row) * args.num_kv_heads + head) * head_dim;
    const Index at = segment.length + row;
    float* key = cache.key(at);
    for (Index i = 0; i < head_dim; ++i) key[i * kPanel] = args.keys[from + i];
    for (Index i = 0; i < head_dim; i += kLanes)
      store(cache.value(at, i - i % kPanel) + i % kPanel, load(args.values + from + i, head_dim - i));
  }
}

void keep_path(const Keep& args, Index index) {
  const HeadCache cache(args.cache, index, args.capacity, args.head_dim);
  for (Index depth = 0; depth < args.count; ++depth) {
    const Index from = args.length + args.path[depth];
    const Index to = args.length + depth;
    if (from == to) continue;
    for (Index i = 0; i < args.head_dim; ++i) cache.key(to)[i * kPanel] = cache.key(from)[i * kPanel];
    for (Index i = 0; i < args.head_dim; i += kPanel)
      __builtin_memcpy(cache.value(to, i), cache.value(from, i), kPanel * sizeof(float));
  }
}

struct Range {
  Index begin;
  Index end;
};

Index depth_of(const Segment& segment, Index row) {
  if (!segment.parents) return row;
  Index depth = 0;
  while ((row = segment.parents[row]) >= 0) ++depth;
  return depth;
}

Range visible_positions(const Attend& args, const Segment& segment, Index row) {
  const Index position = segment.length + depth_of(segment, row);
  const Index end = args.causal ? position + 1 : segment.length + segment.rows;
  if (!args.window) return {0, end};
  return {most(0, position + 1 - args.window), least(end, position + args.window)};
}

// Moves the scores of a node's ancestors from their rows to their depths.
void to_position_order(float* scores, const Index* parents, Index row, Index depth) {
  if (row == depth) return;  // from here up, the path has no gaps
  to_position_order(scores, parents, parents[row], depth - 1);
  scores[depth] = scores[row];
}

// The reverse, with zero for the rows that are not on the path.
void to_row_order(float* weights, const Index* parents, Index node, Index depth, Index rows) {
  for (Index row = rows - 1; row > depth; --row) {
    const bool on_path = row == node;
    weights[row] = on_path ? weights[depth--] : 0;
    if (on_path) node = parents[node];
  }
}

// Turns the visible scores into unnormalised weights and the rest of `all` into zeros, and returns
// their sum. `all` starts on a vector boundary, so a position always falls in the same lane.
float exponentiate(float* scores, Range all, Range visible) {
  for (Index i = all.begin; i < visible.begin; ++i) scores[i] = -kInfinity;
  for (Index i = visible.end; i < round_up(all.end, kLanes); ++i) scores[i] = -kInfinity;
  Vec peaks = splat(-kInfinity);
  for (Index i = all.begin; i < all.end; i += kLanes) peaks = larger(load(scores + i), peaks);
  const float peak = largest(peaks);
  Vec total{};
  for (Index i = all.begin; i < all.end; i += kLanes) {
    const Vec weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum(total);
}

// The queries that share a KV head, row by row, are cut into tiles. An item is one tile.
Index tiles_per_head(const Attend& args, const Segment& segment) {
  return ceil_div(segment.rows * (args.num_heads / args.num_kv_heads), kTileRows);
}

Index attend_items(const Attend& args, Index) {
  Index tiles = 0;
  for (Index i = 0; i < args.batch->count; ++i) tiles += tiles_per_head(args, args.batch->segments[i]);
  return tiles * args.num_kv_heads;
}

void attend_tile(const Attend& args, const Segment& segment, Index head, Range tile_queries) {
  const Index group = args.num_heads / args.num_kv_heads;
  const Index head_dim = args.head_dim;
  const Index count = tile_queries.end - tile_queries.begin;
  const HeadCache cache(args, segment, head);

  Index rows[kTileRows];
  Index offsets[kTileRows];  // of each query, and of its output
  Range visible[kTileRows];
  // The positions that the tile covers. A tree's scores are reordered among its rows, so all of those are included,
  // even behind a sliding window.
  Range all{segment.parents ? segment.length / kPanel * kPanel : segment.capacity, 0};
  for (Index i = 0; i < count; ++i) {
    const Index query = tile_queries.begin + i;
    rows[i] = query / group;
    offsets[i] = ((segment.first_row + rows[i]) * args.num_heads + head * group + query % group) * head_dim;
    visible[i] = visible_positions(args, segment, rows[i]);
    all.begin = least(all.begin, visible[i].begin / kPanel * kPanel);
    all.end = most(all.end, most(visible[i].end, segment.length + rows[i] + 1));
  }

  const Index prefetched = least(kPrefetchDistance / sizeof(float), (all.end - all.begin) * kPanel);
  prefetch<kRead>(cache.key(all.begin), prefetched);

  // An odd number of cache lines between rows keeps them out of each other's cache sets.
  const Index stride = round_up(all.end, 32) + 16;
  const Strided<float> scores{scratch(count * (stride + head_dim)), stride};
  const Strided<float> queries{scores[count], head_dim};
  const float scale = 1 / __builtin_sqrtf(head_dim);
  for (Index i = 0; i < count; ++i)
    for (Index c = 0; c < head_dim; ++c) queries[i][c] = args.queries[offsets[i] + c] * scale;
  for (Index at = all.begin; at < all.end; at += kPanel)
    tile<Float32>(count, {queries[0], head_dim}, cache.key(at), head_dim, {scores[0] + at, stride},
                  just_ahead(cache.key(at)));

  for (Index channel = 0; channel < head_dim; channel += kPanel)
    prefetch<kRead>(cache.value(all.begin, channel), prefetched);
  float totals[kTileRows];
  for (Index i = 0; i < count; ++i) {
    float* new_scores = scores[i] + segment.length;
    const Index depth = depth_of(segment, rows[i]);
    to_position_order(new_scores, segment.parents, rows[i], depth);
    totals[i] = exponentiate(scores[i], all, visible[i]);
    if (depth != rows[i]) to_row_order(new_scores, segment.parents, rows[i], depth, rows[i] + 1);
  }

  for (Index channel = 0; channel < head_dim; channel += kPanel) {
    float sums[kTileRows][kPanel];
    const float* values = cache.value(all.begin, channel);
    tile<Float32>(count, {scores[0] + all.begin, stride}, values, all.end - all.begin, {sums[0], kPanel},
                  just_ahead(values));
    const Index width = least(kPanel, head_dim - channel);
    for (Index i = 0; i < count; ++i)
      for (Index c = 0; c < width; c += kLanes)
        store(args.out + offsets[i] + channel + c, load(sums[i] + c) / totals[i], width - c);
  }
}

void attend(const Attend& args, Index, Index item) {
  const Segment* segment = args.batch->segments;
  for (; item >= tiles_per_head(args, *segment) * args.num_kv_heads; ++segment)
    item -= tiles_per_head(args, *segment) * args.num_kv_heads;
  const Index tiles = tiles_per_head(args, *segment);
  const Index t = item % tiles;
  const Index queries = segment->rows * (args.num_heads / args.num_kv_heads);
  attend_tile(args, *segment, item / tiles, {queries * t / tiles, queries * (t + 1) / tiles});
}

}  // namespace
}  // namespace dflash2
