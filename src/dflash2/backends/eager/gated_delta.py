"""The recurrent states of Gated DeltaNet layers by slot, and the gated delta rule over them in plain torch.

A state cannot be rolled back, so a forward pass leaves it alone. The pass writes each row's update to a journal,
and `commit` applies the updates of the accepted rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.eager.attention import check_path, tree_mask
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Segment
from dflash2.models.spec import RecurrentConfig


class DeltaWeights(NamedTuple):
    """One layer's small parameters, in float32."""

    conv: Tensor  # [kernel_size, channels], for the oldest input first
    A: Tensor  # [value_heads]: -exp(A_log). A step multiplies a head's state by exp(A * softplus(dt + dt_bias))
    dt_bias: Tensor  # [value_heads]


class Ancestry(NamedTuple):
    """A draft tree, in the form that the delta rule and its causal convolution need."""

    tree_mask: Tensor  # [rows, rows]: each row's ancestors and itself
    conv_inputs: Tensor  # [rows, kernel_size]: indices into the conv state followed by the pass's rows

    @classmethod
    def of(cls, parents: Sequence[int], kernel_size: int, device: torch.device) -> Self:
        inputs = {-1: [-1, *range(kernel_size - 1)]}
        for row, parent in enumerate(parents):
            inputs[row] = [*inputs[parent][1:], kernel_size - 1 + row]
        return cls(upload(tree_mask(parents), device), upload(list(inputs.values())[1:], device))


class RecurrentStates:
    """Everything here is float32, and flattened along its last axis.

    A slot is [layers, state]. A state is the conv state, [kernel_size - 1, channels], and then the recurrent
    state, [value_heads, key_dim, value_dim].

    The journal is [rows, layers, entry]. An entry is the row's input to the convolution, its keys, each value
    head's delta, and each value head's log decay.
    """

    def __init__(self, config: RecurrentConfig, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.slots: dict[int, Tensor] = {}
        self.journals: dict[int, Tensor] = {}  # by slot, its rows of the current pass
        value_size = config.value_heads * config.value_dim
        self._state_sizes = [(config.kernel_size - 1) * config.channels, value_size * config.key_dim]
        self._entry_sizes = [config.channels, config.key_heads * config.key_dim, value_size, config.value_heads]
        self.state_bytes = 4 * len(config.layers) * sum(self._state_sizes)
        self.journal_row_bytes = 4 * len(config.layers) * sum(self._entry_sizes)
        self._journal = self.new_journal(0)
        self._ancestries: list[Ancestry] = []

    def open(self, slot: int, state: Tensor | None = None) -> None:
        """Start from a copy of `state`, or from zeros."""
        self.slots[slot] = torch.zeros(len(self.config.layers), sum(self._state_sizes), device=self.device)
        if state is not None:
            self.slots[slot].copy_(state.view_as(self.slots[slot]))

    def new_journal(self, rows: int) -> Tensor:
        return torch.empty(rows, len(self.config.layers), sum(self._entry_sizes), device=self.device)

    def plan(self, segments: Sequence[Segment]) -> None:
        """Set the batch of the next forward pass."""
        sizes = [segment.rows for segment in segments]
        if sum(sizes) > len(self._journal):
            self._journal = self.new_journal(sum(sizes))
        parts = self._journal[: sum(sizes)].split(sizes)
        self.journals = {segment.slot: part for segment, part in zip(segments, parts, strict=True)}
        self._set_batch(segments)

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        """[rows, value_heads, value_dim], from `x` [rows, channels] and the raw `dt` and `beta` [rows, value_heads]."""
        results = []
        start = 0
        for (slot, journal), ancestry in zip(self.journals.items(), self._ancestries, strict=True):
            rows = slice(start, start + len(journal))
            state = self.slots[slot][layer]
            results.append(self.delta_rule(state, journal[:, layer], ancestry, x[rows], dt[rows], beta[rows], weights))
            start = rows.stop
        return torch.cat(results)

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Apply the updates of `rows`, the accepted path of the last pass."""
        config = self.config
        journal = self.journals[slot]
        check_path(rows, len(journal))
        path = upload(rows, self.device)
        self._advance(self.slots[slot], journal, path)
        conv_state, _ = self._unpack_state(self.slots[slot])
        newest = journal[path[max(0, len(rows) - config.kernel_size + 1) :], :, : config.channels]
        conv_state.copy_(torch.cat([conv_state[:, len(rows) :], newest.transpose(0, 1)], 1))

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
        """One layer of one segment, in the delta rule's chunked form with the tree's mask for the causal one.

        A row's delta depends on those of its ancestors, so all come from one triangular system.
        """
        config = self.config
        mask = ancestry.tree_mask
        conv_state, recurrent_state = self._unpack_state(state)
        qkv = F.silu((torch.cat([conv_state, x.float()])[ancestry.conv_inputs] * weights.conv).sum(1))
        qk, values = qkv.tensor_split([2 * config.key_heads * config.key_dim], 1)
        qk = qk.unflatten(1, (2, config.key_heads, -1))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        log_decay = weights.A * F.softplus(dt.float() + weights.dt_bias)

        # From here on, shapes are [value_heads, rows, ...].
        queries, keys = qk.repeat_interleave(config.value_heads // config.key_heads, 2).permute(1, 2, 0, 3)
        values = values.unflatten(1, (config.value_heads, -1)).transpose(0, 1)
        beta = beta.float().sigmoid().T[..., None]
        # Entry (i, j) sums row i's path from row j on. A difference of two sums from the root would lose precision.
        path_log_decay = (log_decay.T[:, None] * mask).flip(-1).cumsum(-1).flip(-1)
        decay_from_state = path_log_decay[..., :1].exp()
        decay_from_ancestor = F.pad(path_log_decay[..., 1:], (0, 1)).exp() * mask
        errors = values - decay_from_state * (keys @ recurrent_state)
        system = beta * decay_from_ancestor * (keys @ keys.mT)
        deltas = torch.linalg.solve_triangular(system, beta * errors, upper=False, unitriangular=True)
        out = decay_from_state * (queries @ recurrent_state) + (decay_from_ancestor * (queries @ keys.mT)) @ deltas

        journal.copy_(torch.cat([x.float(), qk[:, 1].flatten(1), deltas.transpose(0, 1).flatten(1), log_decay], 1))
        return (out * config.key_dim**-0.5).transpose(0, 1).to(x.dtype)

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        trees = [segment.parents or range(-1, segment.rows - 1) for segment in segments]
        self._ancestries = [Ancestry.of(parents, self.config.kernel_size, self.device) for parents in trees]

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        """Apply the journal's rows on `path` to every layer's recurrent state."""
        config = self.config
        _, recurrent_state = self._unpack_state(state)
        _, keys, deltas, log_decay = journal[path].split(self._entry_sizes, -1)
        keys = keys.unflatten(-1, (config.key_heads, -1)).repeat_interleave(config.value_heads // config.key_heads, 2)
        log_decay_to_end = log_decay.flip(0).cumsum(0).flip(0)  # from each row on, its own included
        deltas = deltas.unflatten(-1, (config.value_heads, -1)) * (log_decay_to_end - log_decay).exp()[..., None]
        recurrent_state.mul_(log_decay_to_end[0, ..., None, None].exp())
        recurrent_state.add_(torch.einsum("rlhk,rlhv->lhkv", keys, deltas))

    def _unpack_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the conv state and of the recurrent state."""
        config = self.config
        conv_state, recurrent_state = state.split(self._state_sizes, -1)
        return (
            conv_state.unflatten(-1, (config.kernel_size - 1, config.channels)),
            recurrent_state.unflatten(-1, (config.value_heads, config.key_dim, config.value_dim)),
        )
