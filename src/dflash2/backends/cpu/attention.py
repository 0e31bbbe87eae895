"""The KV cache in the layout of our attention kernel (csrc/kernels/attention.h)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2 import _kernels
from dflash2.backends.cpu.arena import fresh_pages
from dflash2.backends.cpu.graph import Launcher, address
from dflash2.backends.eager.attention import KVCache, Slot
from dflash2.config.model import ModelConfig
from dflash2.core import Segment


class NativeKVCache(KVCache):
    """A slot's storage has one row for each layer and KV head: all of its keys, then all of its values."""

    def __init__(self, config: ModelConfig, launcher: Launcher) -> None:
        super().__init__(config, torch.device("cpu"), torch.float32)
        self._launch = launcher
        self._panel_width = launcher.kernels.panel_width
        self._plan = _kernels.Plan()

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        head_shape = (self.config.num_kv_heads, self.config.head_dim)
        if keys.shape != values.shape or keys.shape[-2:] != head_shape:
            raise ValueError(f"Keys {list(keys.shape)} and values {list(values.shape)} must end in {list(head_shape)}.")
        self._launch("store", keys.shape[:-2], self._plan.address, address(keys), address(values), layer, *head_shape)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.store(layer, keys, values)
        *rows, heads, head_dim = queries.shape
        out = self._launch.empty(*queries.shape)
        visibility = self.config.layers[layer]
        sizes = (self.config.num_kv_heads, head_dim, heads, visibility.window or 0, visibility.causal)
        self._launch("attend", rows, self._plan.address, address(queries), address(out), layer, *sizes)
        return out

    def _allocate(self, capacity: int) -> Slot:
        config = self.config
        capacity += -capacity % self._panel_width
        channels = 2 * config.head_dim + -config.head_dim % self._panel_width  # values are padded to whole panels
        heads = len(config.layers) * config.num_kv_heads
        # Small pages: with huge ones, the first token would make the whole capacity resident.
        storage = fresh_pages(heads * channels * capacity * self.dtype.itemsize, huge=False)
        return Slot(storage.view(self.dtype).view(heads, -1), capacity)

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        batch = []
        for segment in segments:
            slot = self.slots[segment.slot]
            batch.append((slot.storage.data_ptr(), slot.capacity, slot.length, segment.rows, segment.parents))
        self._plan.set(batch)

    def _compact(self, slot: Slot, path: Tensor) -> None:
        sizes = (len(path), slot.capacity, slot.length, self.config.head_dim)
        self._launch("keep", slot.storage.shape[:1], slot.storage.data_ptr(), address(path, torch.int64), *sizes)

    def _copy(self, source: Slot, destination: Slot, length: int) -> None:
        keys, values = self._keys_and_values(source)
        new_keys, new_values = self._keys_and_values(destination)
        panels = -(-length // self._panel_width)
        new_keys[:, :panels] = keys[:, :panels]
        new_values[:, :, :length] = values[:, :, :length]

    def _keys_and_values(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """Views of a slot. Keys are cut into panels along their positions, and values along their channels.

        Keys are [layers * kv_heads, panels, head_dim, panel_width].
        Values are [layers * kv_heads, panels, capacity, panel_width].
        """
        key_size = slot.capacity * self.config.head_dim
        keys = slot.storage[:, :key_size].unflatten(1, (-1, self.config.head_dim, self._panel_width))
        values = slot.storage[:, key_size:].unflatten(1, (-1, slot.capacity, self._panel_width))
        return keys, values
