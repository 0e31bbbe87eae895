"""The slot cache in the layout of our attention kernel (csrc/kernels/attention.h)."""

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
    def __init__(self, config: ModelConfig, launcher: Launcher) -> None:
        super().__init__(config, torch.device("cpu"), torch.float32)
        self._launch = launcher
        self._panel = launcher.kernels.panel_width
        self._plan = _kernels.Plan()

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        assert keys.shape[-2:] == values.shape[-2:] == (self.config.num_kv_heads, self.config.head_dim)
        self._launch(
            "store", keys.shape[:-2], self._plan.address, address(keys), address(values), layer, *keys.shape[-2:]
        )

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.store(layer, keys, values)
        *rows, heads, head_dim = queries.shape
        out, seen = self._launch.empty(*queries.shape), self.config.layers[layer]
        sizes = self.config.num_kv_heads, head_dim, heads, seen.window or 0, seen.causal
        self._launch("attend", rows, self._plan.address, address(queries), address(out), layer, *sizes)
        return out

    def _allocate(self, capacity: int) -> Slot:
        config = self.config
        capacity += -capacity % self._panel
        channels = 2 * config.head_dim + -config.head_dim % self._panel
        size = len(config.layers) * config.num_kv_heads * channels * capacity * self.dtype.itemsize
        # Small pages: huge ones would claim the whole capacity at the first token.
        storage = fresh_pages(size, huge=False).view(self.dtype)
        return Slot(storage.view(len(config.layers) * config.num_kv_heads, -1), capacity)

    def _use(self, segments: Sequence[Segment]) -> None:
        held = [(self.slots[segment.slot], segment) for segment in segments]
        self._plan.set([(slot.storage.data_ptr(), slot.capacity, slot.length, s.rows, s.parents) for slot, s in held])

    def _close_gaps(self, slot: Slot, path: Tensor) -> None:
        sizes = len(path), slot.capacity, slot.length, self.config.head_dim
        self._launch("keep", slot.storage.shape[:1], slot.storage.data_ptr(), address(path, torch.int64), *sizes)

    def _copy(self, source: Slot, destination: Slot, length: int) -> None:
        (keys, values), (new_keys, new_values) = self._panels(source), self._panels(destination)
        panels = -(-length // self._panel)
        new_keys[:, :panels], new_values[:, :, :length] = keys[:, :panels], values[:, :, :length]

    def _panels(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """Keys as [strips, panels, head_dim, positions], and values as [strips, panels, positions, channels]."""
        head_dim, panel = self.config.head_dim, self._panel
        keys = slot.storage[:, : slot.capacity * head_dim].unflatten(1, (-1, head_dim, panel))
        values = slot.storage[:, slot.capacity * head_dim :].unflatten(1, (-1, slot.capacity, panel))
        return keys, values
