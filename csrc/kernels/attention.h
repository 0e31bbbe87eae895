// Attention over the paged KV cache, for chains and trees of new rows.
//
// A query's result depends only on the keys that it sees, taken in position order: a masked key adds an exact zero, and
// sums carry on from one block to the next. There are three stages, and none is ever cut along an axis that it sums
// over. So the block table, the other queries and the number of threads change no bit.
#pragma once

#include "kv_cache.h"

namespace dflash2 {
namespace {

constexpr Index kMaxQueries = 48;      // that share one reading of the keys and values
constexpr Index kCachedContext = 512;  // up to this many positions, rereading them from the CPU cache is cheap
constexpr Index kSplitBlocks = 8;      // the keys in an item, where a context is split between threads
constexpr Index kPagesAhead = 4;       // blocks are scattered, so a page is first touched this many blocks early

struct Range {
  Index begin;
  Index end;
  Index size() const { return end - begin; }
  // Cut evenly into `count` parts.
  Range part(Index index, Index count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

// out[row][column] (+)= sum over inputs, in order, of x[row][input] * matrix[input][column], for kBlock columns.
template <bool Accumulate, int Rows, class Element>
DFLASH2_OUT_OF_LINE void block_tile(Strided<const float> x, const Element* matrix, Index inputs, float* out,
                                    Prefetch prefetch) {
  // Few rows take all the columns at once, or else each multiply-add would wait for the one before.
  constexpr int kWidth = 2 * Rows <= kTileRows ? kBlock : kPanel;
  constexpr int kSums = kWidth / kLanes;
  for (Index column = 0; column < kBlock; column += kWidth) {
    Vec sums[Rows][kSums];
    const Strided<float> stored{out + column, kBlock};
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DFLASH2_UNROLL
      for (int v = 0; v < kSums; ++v) sums[row][v] = Accumulate ? load(stored[row] + v * kLanes) : Vec{};
    }
    const Element* from = matrix + column;
    Index input = 0;
    do {  // a loop that might not run would make the compiler pass the sums through the stack
      for (Index line = 0; line < kWidth * Index(sizeof *from); line += kCacheLine)
        __builtin_prefetch(prefetch.from + line, kRead, kSecondLevel);
      Vec cached[kSums];
      DFLASH2_UNROLL
      for (int v = 0; v < kSums; ++v) cached[v] = read_cached(from + v * kLanes);
      DFLASH2_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec factor = splat(x[row][input]);
        DFLASH2_UNROLL
        for (int v = 0; v < kSums; ++v) sums[row][v] = fma(cached[v], factor, sums[row][v]);
      }
      from += kBlock;
      prefetch.from += prefetch.step * kWidth / kBlock;
    } while (++input < inputs);
    DFLASH2_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DFLASH2_UNROLL
      for (int v = 0; v < kSums; ++v) store(stored[row] + v * kLanes, sums[row][v]);
    }
  }
}

// The same for any number of rows. The first tile brings `matrix` into the CPU cache for the others, and each of them
// prefetches its share of `next`, a matrix of the same size.
template <bool Accumulate, int Rows = kTileRows, class Element>
DFLASH2_INLINE void multiply_block(Index rows, Strided<const float> x, const Element* matrix, Index inputs, float* out,
                                   Prefetch next) {
  for (; rows >= Rows; rows -= Rows, x.data += Rows * x.stride, out += Rows * kBlock, next.from += inputs * next.step)
    block_tile<Accumulate, Rows>(x, matrix, inputs, out, next);
  if constexpr (Rows > 1) {
    if (rows) multiply_block<Accumulate, Rows - 1>(rows, x, matrix, inputs, out, next);
  }
}

Index depth_of(const Segment& segment, Index row) {
  if (!segment.parents) return row;
  Index depth = 0;
  while ((row = segment.parents[row]) >= 0) ++depth;
  return depth;
}

// The queries that share a KV head are taken row by row, and cut into groups. This is one group.
template <class Element>
struct QueryGroup {
  const Attend& args;
  const Segment& segment;
  const HeadCache<Element> cache;
  const Index head;
  const Range queries;
  const Index count = queries.size();
  const Index head_dim = cache.head_dim;
  const Index sharing = args.num_heads / args.shape.heads;
  const Index tiles = ceil_div(count, kTileRows);
  // The positions that any of its queries needs. A tree's scores are reordered among its rows, so all of those count.
  const Index end = segment.start + (args.causal ? row(count - 1) + 1 : segment.rows);
  const Range blocks{visible(segment.parents ? 0 : row(0)).begin / kBlock, ceil_div(end, kBlock)};
  // [1 + blocks, count, kBlock]: the sum of each query's weights, and then its scores, which become those weights.
  float* scores = nullptr;

  Index row(Index query) const { return (queries.begin + query) / sharing; }

  Index own_head(Index query) const { return head * sharing + (queries.begin + query) % sharing; }

  // Of a query, and of its output.
  Index offset(Index query) const {
    return ((segment.first_row + row(query)) * args.num_heads + own_head(query)) * head_dim;
  }

  Range visible(Index row) const {
    const Index position = segment.start + depth_of(segment, row);
    const Index limit = args.causal ? position + 1 : segment.start + segment.rows;
    if (!args.window) return {0, limit};
    return {most(0, position + 1 - args.window), least(limit, position + args.window)};
  }

  float* block_scores(Index block, Index query = 0) const {
    return scores + ((1 + block - blocks.begin) * count + query) * kBlock;
  }
  float& score(Index query, Index at) const { return block_scores(at / kBlock, query)[at % kBlock]; }
  float& total(Index query) const { return scores[query * kBlock]; }

  Prefetch shared_by_tiles(const Element* next) const {
    return {reinterpret_cast<const uint8_t*>(next), ceil_div(kBlock * sizeof(Element), tiles)};
  }

  // The block that is `count` after `block`, or else the last.
  Index later(Index block, Index count) const { return least(block + count, blocks.end - 1); }

  // Prefetches a line in every `step` bytes of a matrix. A step of a page only fills the TLB.
  static void touch(const Element* matrix, Index channels, Index step) {
    for (Index i = 0; i < channels * kBlock; i += step / sizeof(Element))
      __builtin_prefetch(matrix + i, kRead, kSecondLevel);
  }

  void score_keys(Range part, float* scaled) const {
    touch(cache.keys(later(part.begin, 0)), head_dim, kCacheLine);
    const float scale = 1 / __builtin_sqrtf(head_dim);
    for (Index query = 0; query < count; ++query) {
      const float* given = args.queries + offset(query);
      for (Index c = 0; c < head_dim; ++c) scaled[query * head_dim + c] = given[c] * scale;
    }
    for (Index block = part.begin; block < part.end; ++block) {
      touch(cache.keys(later(block, kPagesAhead)), head_dim, kPage);
      const Element* next = block + 1 < blocks.end ? cache.keys(block + 1) : cache.values(blocks.begin, 0);
      multiply_block<false>(count, {scaled, head_dim}, cache.keys(block), head_dim, block_scores(block),
                            shared_by_tiles(next));
    }
  }

  // Moves the scores of a node's ancestors from their rows to their depths.
  void to_position_order(Index query, Index node, Index depth) const {
    if (node == depth) return;  // from here up, the path has no gaps
    to_position_order(query, segment.parents[node], depth - 1);
    score(query, segment.start + depth) = score(query, segment.start + node);
  }

  // The reverse, with zero for the rows that are not on the path.
  void to_row_order(Index query, Index node, Index depth) const {
    for (Index row = node; row > depth; --row) {
      const bool on_path = row == node;
      score(query, segment.start + row) = on_path ? score(query, segment.start + depth--) : 0;
      if (on_path) node = segment.parents[node];
    }
  }

  // Turns visible scores into unnormalised weights, and the others into zeros. A position keeps its lane in the sum.
  void softmax(Range part) const {
    Vec peaks[kMaxQueries];
    Vec totals[kMaxQueries];
    for (Index query = part.begin; query < part.end; ++query) {
      to_position_order(query, row(query), depth_of(segment, row(query)));
      const Range seen = visible(row(query));
      for (Index at = blocks.begin * kBlock; at < seen.begin; ++at) score(query, at) = -kInfinity;
      for (Index at = seen.end; at < blocks.end * kBlock; ++at) score(query, at) = -kInfinity;
      peaks[query] = splat(args.sinks ? args.sinks[own_head(query)] : -kInfinity);
      totals[query] = Vec{};
    }
    for_each_vector(part, peaks, [](Index, const float* at, Vec peak) { return larger(load(at), peak); });
    for (Index query = part.begin; query < part.end; ++query) peaks[query] = splat(largest(peaks[query]));
    for_each_vector(part, totals, [&](Index query, float* at, Vec total) {
      const Vec weights = exp(load(at) - peaks[query]);
      store(at, weights);
      return total + weights;
    });
    for (Index query = part.begin; query < part.end; ++query) {
      total(query) = sum(totals[query]);
      if (args.sinks) total(query) += exp(args.sinks[own_head(query)] - peaks[query])[0];
      to_row_order(query, row(query), depth_of(segment, row(query)));
    }
  }

  // Folds each query's scores into its entry of `results`, in position order.
  template <class Function>
  DFLASH2_INLINE void for_each_vector(Range part, Vec* results, Function function) const {
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      float* at = block_scores(block, part.begin);
      for (Index query = part.begin; query < part.end; ++query, at += kBlock) {
        Vec result = results[query];
        DFLASH2_UNROLL
        for (Index i = 0; i < kBlock; i += kLanes) result = function(query, at + i, result);
        results[query] = result;
      }
    }
  }

  // `sums` is [channels / kBlock, count, kBlock].
  void sum_values(Range channels, float* sums) const {
    __builtin_memset(sums, 0, channels.size() * count * sizeof(float));
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Index positions = least(kBlock, end - block * kBlock);  // those after it may hold anything, even NaN
      touch(cache.values(later(block, kPagesAhead), channels.begin), channels.size(), kPage);
      for (Index c = channels.begin; c < channels.end; c += kBlock)
        multiply_block<true>(count, {block_scores(block), kBlock}, cache.values(block, c), positions,
                             sums + (c - channels.begin) * count, shared_by_tiles(cache.values(later(block, 1), c)));
    }
    for (Index query = 0; query < count; ++query) {
      float* out = args.out + offset(query);
      for (Index c = channels.begin; c < least(channels.end, head_dim); c += kLanes) {
        const float* own = sums + (c - c % kBlock - channels.begin) * count + query * kBlock + c % kBlock;
        store(out + c, load(own) / total(query), head_dim - c);
      }
    }
  }

  void run(Index part, Index parts) {
    const Index channels = round_up(head_dim, kBlock);
    if (!segment.scores) {
      float* buffer = scratch(count * (channels + (1 + blocks.size()) * kBlock));
      scores = buffer + count * channels;
      score_keys(blocks, buffer);
      softmax({0, count});
      return sum_values({0, channels}, buffer);
    }
    const Index per_query = kBlock + round_up(segment.start + segment.rows, kBlock);
    scores = segment.scores + (head * segment.rows * sharing + queries.begin) * per_query;
    float* buffer = scratch(count * channels);
    switch (args.stage) {
      case Attend::kScores:
        return score_keys(blocks.part(part, parts), buffer);
      case Attend::kSoftmax:
        return softmax(Range{0, count}.part(part, parts));
      default:
        return sum_values({part * kBlock, (part + 1) * kBlock}, buffer);
    }
  }
};

// The items of one stage of a segment: each KV head has `groups` of queries, and each group has `parts`. Without shared
// scores, one item in the first stage does all of a group's work.
struct Cut {
  Index queries;
  Index groups;
  Index parts;

  Cut(const Attend& args, const Segment& segment) {
    const Index context = least(segment.start + segment.rows, args.window ? args.window + segment.rows : PTRDIFF_MAX);
    queries = segment.rows * (args.num_heads / args.shape.heads);
    groups = ceil_div(queries, context <= kCachedContext ? kTileRows : kMaxQueries);
    // Smaller groups read the keys and values more often, which is still better than idle threads.
    const Index value_parts = segment.scores ? ceil_div(args.shape.head_dim, kBlock) : 1;
    groups = most(groups, least(queries, args.batch->threads / (args.batch->count * args.shape.heads * value_parts)));
    if (!segment.scores) parts = args.stage == Attend::kScores;
    else if (args.stage == Attend::kScores) parts = ceil_div(context, kSplitBlocks * kBlock);
    else if (args.stage == Attend::kSoftmax) parts = ceil_div(queries, groups);
    else parts = value_parts;
  }
  Index items(const Attend& args) const { return args.shape.heads * groups * parts; }
};

Index attend_items(const Attend& args, Index) {
  Index items = 0;
  for (Index i = 0; i < args.batch->count; ++i) items += Cut(args, args.batch->segments[i]).items(args);
  return items;
}

void attend(const Attend& args, Index, Index item) {
  const Segment* segment = args.batch->segments;
  for (Index items; item >= (items = Cut(args, *segment).items(args)); ++segment) item -= items;
  const Cut cut(args, *segment);
  const Index head = item / cut.parts / cut.groups;
  const Range queries = Range{0, cut.queries}.part(item / cut.parts % cut.groups, cut.groups);
  with_head(segment->cache, args.shape, args.layer * args.shape.heads + head, [&](auto cache) {
    QueryGroup<typename decltype(cache)::Type>{args, *segment, cache, head, queries}.run(item % cut.parts, cut.parts);
  });
}

}  // namespace
}  // namespace dflash2
