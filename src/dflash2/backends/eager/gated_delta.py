"""The states of Gated DeltaNet layers by slot, and the delta rule over them in plain torch.

A pass changes no state. It writes each row's update to a journal, and `commit` applies those on its path.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.eager.attention import tree_mask
from dflash2.config.model import RecurrentConfig
from dflash2.core import Segment


class DeltaWeights(NamedTuple):
    """One layer's own, in float32."""

    kernel: Tensor  # [taps, channels] of the convolution, the oldest tap first
    rates: Tensor  # [value heads]: the log of a head's decay at a pace of one
    dt_bias: Tensor  # [value heads]


class Ancestry(NamedTuple):
    lineage: Tensor  # [rows, rows]: each row's ancestors and itself
    windows: Tensor  # [rows, taps]: what each row convolves, among the committed inputs and then the pass's

    @classmethod
    def of(cls, parents: Sequence[int], kernel_size: int, device: torch.device) -> Self:
        windows = {-1: [-1, *range(kernel_size - 1)]}
        for row, parent in enumerate(parents):
            windows[row] = [*windows[parent][1:], kernel_size - 1 + row]
        return cls(tree_mask(parents).to(device), torch.tensor(list(windows.values())[1:], device=device))


class RecurrentStates:
    """Everything here is float32.

    For each layer, a state holds the latest inputs of the convolution, [taps - 1, channels], and then a
    [key_dim, value_dim] matrix for each value head. For each row and layer, the journal holds the input of the
    convolution, the keys, each value head's delta, and the log of each one's decay.
    """

    def __init__(self, config: RecurrentConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self.slots: dict[int, Tensor] = {}
        values, history = config.value_heads * config.value_dim, (config.kernel_size - 1) * config.channels
        self._state_sizes = [history, values * config.key_dim]
        self._entry_sizes = [config.channels, config.key_heads * config.key_dim, values, config.value_heads]
        self._journal = self.new_journal(0)
        self.journals: dict[int, Tensor] = {}
        self._ancestries: list[Ancestry] = []

    def blank(self) -> Tensor:
        return torch.zeros(len(self.config.layers), sum(self._state_sizes), device=self.device)

    def new_journal(self, rows: int) -> Tensor:
        return torch.empty(rows, len(self.config.layers), sum(self._entry_sizes), device=self.device)

    def plan(self, segments: Sequence[Segment]) -> None:
        sizes = [segment.rows for segment in segments]
        if sum(sizes) > len(self._journal):
            self._journal = self.new_journal(sum(sizes))
        parts = self._journal[: sum(sizes)].split(sizes)
        self.journals = {segment.slot: part for segment, part in zip(segments, parts, strict=True)}
        self._use(segments)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        """From the planned rows' [rows, channels] inputs and [rows, value heads] gates, [rows, value heads, dim]."""
        results, start = [], 0
        for (slot, journal), ancestry in zip(self.journals.items(), self._ancestries, strict=True):
            own, state = slice(start, start := start + len(journal)), self.slots[slot][layer]
            results.append(self.delta_rule(state, journal[:, layer], ancestry, x[own], dt[own], beta[own], weights))
        return torch.cat(results)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        config, journal, path = self.config, self.journals[slot], torch.tensor(rows, device=self.device)
        self._advance(self.slots[slot], journal, path)
        history = self._unpack_state(self.slots[slot])[0]
        newest = journal[path[max(0, len(rows) - config.kernel_size + 1) :], :, : config.channels]
        history.copy_(torch.cat([history[:, len(rows) :], newest.transpose(0, 1)], 1))

    def delta_rule(
        self,
        state: Tensor,
        journal: Tensor,
        ancestry: Ancestry,
        x: Tensor,
        dt: Tensor,
        beta: Tensor,
        weights: DeltaWeights,
    ) -> Tensor:
        """One layer of one segment. A row's delta depends on its ancestors', so all come from a triangular system."""
        config, (history, matrices) = self.config, self._unpack_state(state)
        mixed = F.silu((torch.cat([history, x.float()])[ancestry.windows] * weights.kernel).sum(1))
        asked, values = mixed.tensor_split([2 * config.key_heads * config.key_dim], 1)
        asked = asked.unflatten(1, (2, config.key_heads, -1))
        asked = asked * (asked.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        decays = weights.rates * F.softplus(dt.float() + weights.dt_bias)

        # From here on, heads come first.
        queries, keys = asked.repeat_interleave(config.value_heads // config.key_heads, 2).permute(1, 2, 0, 3)
        values, shares = values.unflatten(1, (config.value_heads, -1)).transpose(0, 1), beta.float().sigmoid().T
        total = (decays.T[:, None] * ancestry.lineage).sum(-1, keepdim=True)
        between = (total - total.mT).masked_fill(~ancestry.lineage, -torch.inf).exp()
        surprises = values - total.exp() * (keys @ matrices)
        overlaps = shares[..., None] * between * (keys @ keys.mT)
        deltas = torch.linalg.solve_triangular(overlaps, shares[..., None] * surprises, upper=False, unitriangular=True)
        out = total.exp() * (queries @ matrices) + (between * (queries @ keys.mT)) @ deltas

        journal.copy_(torch.cat([x.float(), asked[:, 1].flatten(1), deltas.transpose(0, 1).flatten(1), decays], 1))
        return (out * config.key_dim**-0.5).transpose(0, 1).to(x.dtype)

    def _use(self, segments: Sequence[Segment]) -> None:
        trees = [segment.parents or range(-1, segment.rows - 1) for segment in segments]
        self._ancestries = [Ancestry.of(parents, self.config.kernel_size, self.device) for parents in trees]

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        config, matrices = self.config, self._unpack_state(state)[1]
        _, keys, deltas, decays = journal[path].split(self._entry_sizes, -1)
        keys = keys.unflatten(-1, (config.key_heads, -1)).repeat_interleave(config.value_heads // config.key_heads, 2)
        from_row_on = decays.flip(0).cumsum(0).flip(0)
        deltas = deltas.unflatten(-1, (config.value_heads, -1)) * (from_row_on - decays).exp()[..., None]
        matrices.mul_(from_row_on[0, ..., None, None].exp()).add_(torch.einsum("rlhk,rlhv->lhkv", keys, deltas))

    def _unpack_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        config, (history, matrices) = self.config, state.split(self._state_sizes, -1)
        return (
            history.unflatten(-1, (config.kernel_size - 1, config.channels)),
            matrices.unflatten(-1, (config.value_heads, config.key_dim, config.value_dim)),
        )
