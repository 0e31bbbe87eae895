"""The gated delta rule in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.recurrent import DeltaWeights, RecurrentStates
from dflash2.backends.segments import Segment, tree_mask
from dflash2.backends.transfer import upload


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


class EagerStates(RecurrentStates):
    _ancestries: Sequence[Ancestry] = ()

    def __call__(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        results = []
        start = 0
        for (slot, journal), ancestry in zip(self.journals.items(), self._ancestries, strict=True):
            rows = slice(start, start + len(journal))
            state = self.slots[slot][layer]
            results.append(self.delta_rule(state, journal[:, layer], ancestry, x[rows], dt[rows], beta[rows], weights))
            start = rows.stop
        return torch.cat(results)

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
        shape = self.shape
        mask = ancestry.tree_mask
        conv_state, recurrent_state = self._unpack_state(state)
        qkv = (torch.cat([conv_state, x.float()])[ancestry.conv_inputs] * weights.conv).sum(1)
        qkv = F.silu(qkv if weights.conv_bias is None else qkv + weights.conv_bias)
        qk, values = qkv.tensor_split([2 * shape.key_heads * shape.key_dim], 1)
        qk = qk.unflatten(1, (2, shape.key_heads, -1))
        if not shape.mamba:
            qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        step = F.softplus(dt.float() + weights.dt_bias)
        log_decay = weights.A * step

        # From here on, shapes are [value_heads, rows, ...].
        queries, keys = qk.repeat_interleave(shape.value_heads // shape.key_heads, 2).permute(1, 2, 0, 3)
        values = values.unflatten(1, (shape.value_heads, -1)).transpose(0, 1)
        # Entry (i, j) sums row i's path from row j on. A difference of two sums from the root would lose precision.
        path_log_decay = (log_decay.T[:, None] * mask).flip(-1).cumsum(-1).flip(-1)
        decay_from_state = path_log_decay[..., :1].exp()
        decay_from_ancestor = F.pad(path_log_decay[..., 1:], (0, 1)).exp() * mask
        if shape.mamba:
            deltas = step.T[..., None] * values
        else:
            beta = beta.float().sigmoid().T[..., None]
            errors = values - decay_from_state * (keys @ recurrent_state)
            system = beta * decay_from_ancestor * (keys @ keys.mT)
            deltas = torch.linalg.solve_triangular(system, beta * errors, upper=False, unitriangular=True)
        out = decay_from_state * (queries @ recurrent_state) + (decay_from_ancestor * (queries @ keys.mT)) @ deltas

        journal.copy_(torch.cat([x.float(), qk[:, 1].flatten(1), deltas.transpose(0, 1).flatten(1), log_decay], 1))
        out = out * shape.key_dim**-0.5 if weights.D is None else out + weights.D[:, None, None] * values
        return out.transpose(0, 1).to(x.dtype)

    def _set_batch(self, segments: Sequence[Segment]) -> None:
        trees = [segment.parents or range(-1, segment.rows - 1) for segment in segments]
        self._ancestries = [Ancestry.of(parents, self.shape.kernel_size, self.device) for parents in trees]

    def _advance(self, state: Tensor, journal: Tensor, path: Tensor) -> None:
        self._advance_conv_state(state, journal, path)
        shape = self.shape
        _, recurrent_state = self._unpack_state(state)
        _, keys, deltas, log_decay = journal[path].split(self._entry_sizes, -1)
        keys = keys.unflatten(-1, (shape.key_heads, -1)).repeat_interleave(shape.value_heads // shape.key_heads, 2)
        log_decay_to_end = log_decay.flip(0).cumsum(0).flip(0)  # from each row on, its own included
        deltas = deltas.unflatten(-1, (shape.value_heads, -1)) * (log_decay_to_end - log_decay).exp()[..., None]
        recurrent_state.mul_(log_decay_to_end[0, ..., None, None].exp())
        recurrent_state.add_(torch.einsum("rlhk,rlhv->lhkv", keys, deltas))
