"""A target's KV cache, as one `KVCache` for each kind of attention layer.

Layers that see everything use the request's block table. A sliding layer keeps only its window, in blocks that belong
to the request's slot. So, like a recurrent state, its part can be resumed only where a snapshot was taken.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dflash2.backends.kv_cache import AttentionShape, BlockAllocator, KVCache
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, blocks_for


def window_blocks(window: int) -> int:
    """The most blocks that hold what the next token sees, wherever a block's boundary falls."""
    return blocks_for(window - 1) + 1


class _Block:
    """It is freed when no slot and no snapshot holds it."""

    def __init__(self, allocator: BlockAllocator) -> None:
        self.id = allocator.allocate()
        weakref.finalize(self, allocator.free, [self.id]).atexit = False


Window = dict[int, _Block]  # by its place in a block table


class _SlidingCache:
    def __init__(self, cache: KVCache, window: int) -> None:
        self.cache = cache
        self._most = window_blocks(window)
        self._allocator = BlockAllocator()
        self.slots: dict[int, Window] = {}

    def places(self, length: int) -> range:
        """Of the blocks that are kept after `length` tokens."""
        return range(max(0, blocks_for(length) - self._most), blocks_for(length))

    def open(self, slot: int, length: int, snapshot: Window) -> None:
        """Full blocks are shared. The one that the slot will write to is copied."""
        own = self.slots[slot] = dict(snapshot)
        if length % KV_BLOCK_SIZE:
            last = length // KV_BLOCK_SIZE
            own[last] = _Block(self._allocator)
            self.cache.copy_block(snapshot[last].id, own[last].id)

    def placed(self, segment: Segment) -> Segment:
        """With the slot's own table, which gains the blocks for its rows, and loses those behind the window."""
        held = self.slots[segment.slot]
        places = range(self.places(segment.start).start, blocks_for(segment.start + segment.rows))
        for place in [place for place in held if place < places.start]:
            del held[place]
        ids = [(held.get(place) or held.setdefault(place, _Block(self._allocator))).id for place in places]
        return segment._replace(blocks=ids[:1] * places.start + ids)  # no kernel reads those before the window

    def restored(self, length: int, data: Tensor) -> Window:
        window = {place: _Block(self._allocator) for place in self.places(length)}
        for block, part in zip(window.values(), data.split(self.cache.block_bytes), strict=True):
            self.cache.write_block(block.id, part)
        return window


class KVGroups:
    """It is a `BlockStorage` for the layers that see everything."""

    def __init__(self, layers: Sequence[AttentionShape], make: Callable[[Sequence[AttentionShape]], KVCache]) -> None:
        kinds = [(each.window, each.num_heads, each.num_kv_heads, each.head_dim) for each in layers]
        caches = {
            kind: make([each for each, own in zip(layers, kinds, strict=True) if own == kind])
            for kind in dict.fromkeys(kinds)
        }
        self._layers = [(caches[kind], kinds[:index].count(kind)) for index, kind in enumerate(kinds)]
        self._whole = [cache for (window, *_), cache in caches.items() if not window]
        self._sliding = [_SlidingCache(cache, window) for (window, *_), cache in caches.items() if window]
        self.layout = self._layers[0][0].layout
        self.block_bytes = sum(cache.block_bytes for cache in self._whole)

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        cache, index = self._layers[layer]
        return cache(index, queries, keys, values, sinks)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        cache, index = self._layers[layer]
        return cache.attend(index, queries, sinks)

    def plan(self, segments: Sequence[Segment]) -> Tensor:
        positions = [cache.plan(segments) for cache in self._whole]
        positions += [each.cache.plan(list(map(each.placed, segments))) for each in self._sliding]
        return positions[0]

    def keep_path(self, segment: Segment, rows: Sequence[int]) -> None:
        for cache in self._whole:
            cache.keep_path(segment, rows)
        for each in self._sliding:
            each.cache.keep_path(each.placed(segment), rows)

    # The blocks of the request's table

    def reserve(self, blocks: int) -> None:
        for cache in self._whole:
            cache.reserve(blocks)

    def copy_block(self, source: int, destination: int) -> None:
        for cache in self._whole:
            cache.copy_block(source, destination)

    def read_block(self, block: int) -> Tensor:
        return torch.cat([_NO_BYTES, *(cache.read_block(block) for cache in self._whole)])

    def write_block(self, block: int, data: Tensor) -> None:
        for cache in self._whole:
            cache.write_block(block, data[: cache.block_bytes])
            data = data[cache.block_bytes :]

    # The sliding windows

    def window_bytes(self, length: int) -> int:
        return sum(len(each.places(length)) * each.cache.block_bytes for each in self._sliding)

    def open(self, slot: int, length: int, windows: Sequence[Window] | None) -> None:
        for index, each in enumerate(self._sliding):
            each.open(slot, length, windows[index] if windows else {})

    def close(self, slot: int) -> None:
        for each in self._sliding:
            del each.slots[slot]

    def snapshot(self, slot: int, length: int) -> list[Window]:
        """It copies nothing, since the slot writes only after `length` from now on."""
        return [{place: each.slots[slot][place] for place in each.places(length)} for each in self._sliding]

    def read_windows(self, windows: Sequence[Window]) -> list[Tensor]:
        pairs = zip(self._sliding, windows, strict=True)
        return [each.cache.read_block(block.id) for each, window in pairs for block in window.values()]

    def write_windows(self, length: int, data: Tensor) -> list[Window]:
        """From the bytes that `read_windows` gave, end to end."""
        windows = []
        for each in self._sliding:
            size = len(each.places(length)) * each.cache.block_bytes
            windows.append(each.restored(length, data[:size]))
            data = data[size:]
        return windows


_NO_BYTES = torch.empty(0, dtype=torch.uint8)
