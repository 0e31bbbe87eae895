// The layout of a block of the paged KV cache, and the kernels that write to it.
#pragma once

#include "tile.h"

namespace dflash2 {
namespace {

// Rounds to the nearest float16. Anything beyond its range becomes its largest value: an infinity would end in NaN.
DFLASH2_INLINE Halves narrow(Vec v) {
  const Vec size = select((Bits)(magnitude(v) > 65504.f), splat(65504.f), magnitude(v));
  const Bits bits = (Bits)size;
  const Bits normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);  // the sum's last bit is worth 2^-24
  const Vec finite = select((Bits)(size < 0x1p-14f), (Vec)subnormal, (Vec)normal);
  const Bits rounded = (Bits)select((Bits)(v == v), finite, (Vec)(Bits{} + 0x7e00));
  return __builtin_convertvector(rounded | ((Bits)v >> 16 & 0x8000), Halves);
}

DFLASH2_INLINE Vec read_cached(const float* from) { return load(from); }
DFLASH2_INLINE Vec read_cached(const uint16_t* from) { return widen(load<Halves>(from)); }
DFLASH2_INLINE void write_cached(float* to, Vec v) { store(to, v); }
DFLASH2_INLINE void write_cached(uint16_t* to, Vec v) {
  const Halves halves = narrow(v);
  __builtin_memcpy(to, &halves, sizeof halves);
}

// One KV head of one layer of one request. A block is [layers, KV heads]. Each head is a run of matrices that are
// kBlock wide: the keys as [head_dim, positions], then the values as [positions, channels] for each kBlock channels.
template <class Element>
struct HeadCache {
  using Type = Element;
  Element* const* blocks;
  Index head_dim;
  Index offset;  // of the head, in each block

  HeadCache(const void* blocks, const KVShape& shape, Index index)
      : blocks(static_cast<Element* const*>(blocks)),
        head_dim(shape.head_dim),
        offset(index * kBlock * (head_dim + round_up(head_dim, kBlock))) {}

  Element* keys(Index block) const { return blocks[block] + offset; }
  // `channel` is a multiple of kBlock.
  Element* values(Index block, Index channel) const { return keys(block) + (head_dim + channel) * kBlock; }
  Element& key(Index at, Index channel) const { return keys(at / kBlock)[channel * kBlock + at % kBlock]; }
  Element& value(Index at, Index channel) const {
    return values(at / kBlock, channel - channel % kBlock)[at % kBlock * kBlock + channel % kBlock];
  }
};

// Calls `function` with a HeadCache of the cache's type. `index` counts the heads of all layers.
template <class Function>
DFLASH2_INLINE void with_head(const void* blocks, const KVShape& shape, Index index, Function function) {
  if (shape.float16) return function(HeadCache<uint16_t>(blocks, shape, index));
  function(HeadCache<float>(blocks, shape, index));
}

template <class Element>
void store_row(const HeadCache<Element>& cache, Index at, const float* keys, const float* values) {
  for (Index channel = 0; channel < cache.head_dim; channel += kLanes) {
    const Index count = least(kLanes, cache.head_dim - channel);
    Element rounded[kLanes];
    write_cached(rounded, load(keys + channel, count));
    Element* key = &cache.key(at, channel);
    for (Index i = 0; i < count; ++i) key[i * kBlock] = rounded[i];
    write_cached(&cache.value(at, channel), load(values + channel, count));
  }
}

// An item is one KV head of one segment.
Index store_items(const Store& args, Index) { return args.batch->count * args.shape.heads; }

void store_rows(const Store& args, Index, Index item) {
  const KVShape& shape = args.shape;
  const Segment& segment = args.batch->segments[item / shape.heads];
  const Index head = item % shape.heads;
  with_head(segment.cache, shape, args.layer * shape.heads + head, [&](const auto& cache) {
    for (Index row = 0; row < segment.rows; ++row) {
      const Index from = ((segment.first_row + row) * shape.heads + head) * shape.head_dim;
      store_row(cache, segment.start + row, args.keys + from, args.values + from);
    }
  });
}

void keep_path(const Keep& args, Index index) {
  with_head(args.blocks, args.shape, index, [&](const auto& cache) {
    for (Index depth = 0; depth < args.count; ++depth) {
      const Index from = args.start + args.path[depth];
      const Index to = args.start + depth;
      if (from == to) continue;
      const auto* source = &cache.key(from, 0);
      auto* destination = &cache.key(to, 0);
      for (Index i = 0; i < cache.head_dim; ++i) destination[i * kBlock] = source[i * kBlock];
      for (Index i = 0; i < cache.head_dim; i += kBlock)
        __builtin_memcpy(&cache.value(to, i), &cache.value(from, i), kBlock * sizeof *source);
    }
  });
}

}  // namespace
}  // namespace dflash2
