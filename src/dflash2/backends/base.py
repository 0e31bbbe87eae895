"""The ops that a backend implements. Models compute through these and nothing else."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash2.backends.eager.attention import KVCache
from dflash2.backends.eager.gated_delta import RecurrentStates
from dflash2.engine.contracts import Capabilities, LinearMap
from dflash2.models.spec import ModelConfig, RecurrentConfig
from dflash2.weights.matrix import Weight
from dflash2.weights.packed import PackedMatrix

Function = Callable[..., Sequence[Tensor]]


class Norm(Protocol):
    """An RMS norm."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Experts(Protocol):
    """SwiGLU MLPs without biases. Each map holds the outputs of expert 0, then those of expert 1, and so on."""

    @property
    def gate_proj(self) -> LinearMap: ...
    @property
    def up_proj(self) -> LinearMap: ...
    @property
    def down_proj(self) -> LinearMap: ...


class Ops(Protocol):
    name: str
    capabilities: Capabilities
    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype  # of the KV caches that it makes

    def cast(self, values: Tensor) -> Tensor:
        """`values` on the device and in the type of activations."""

    def load_matrix(self, weight: Weight, *, exact: bool = False) -> Tensor | PackedMatrix:
        """An [outputs, inputs] matrix in the form that `linear` and `take_rows` read.

        A quantised one keeps its values, and nearly its stored size. `exact` is for inputs whose channels differ
        greatly in size: neither the matrix nor the activations that it multiplies are then rounded to int8.
        """

    def cache(self, config: ModelConfig) -> KVCache: ...

    def states(self, config: RecurrentConfig) -> RecurrentStates: ...

    def capture(self, function: Function) -> Function:
        """`function`, made cheap to call again and again.

        Apart from views, it may compute only through these ops. Its tensors, in and out, share their
        first axis, which alone may differ between calls. A result is valid until the next call.
        """

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        """Each of up to three maps applied to `x`, plus `residual`. Their formats may differ.

        `x` may be in another type: a float16 target's LM head is given hidden states in its drafter's type.
        """

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap) -> Tensor:
        """silu(gate(x)) * up(x)."""

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, k: int, *, normalise: bool, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each row's top `k` experts by the router's `logits` [..., experts], plus `residual`.

        The weights are a float32 softmax over all the logits, or with `normalise`, over the top `k`.
        """

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        """[..., inputs]: an embedding lookup."""

    def put_rows(self, table: LinearMap, first: int, rows: Tensor) -> None:
        """Overwrites rows from `first` on. The table holds floats, or a format that `quantise` can round to."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """`residual` is added after the norm."""

    def soft_cap(self, x: Tensor, scale: float, cap: float) -> Tensor:
        """cap * tanh(x * scale / cap), or x * scale if `cap` is 0."""

    def gate(self, x: Tensor, gates: Tensor, *, silu: bool = False) -> Tensor:
        """`x` times the sigmoid of `gates`, or their SiLU. There is a gate for each value, or one for each row."""

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """[..., head_dim]: the cosines, then the sines, of each position's angles."""

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Applies RoPE to [..., heads, head_dim]. It covers the leading channels, and pairs their two halves."""

    def norm_and_rotate(
        self, heads: Sequence[Tensor], norms: Sequence[Norm | None], rotation: Tensor | None
    ) -> list[Tensor]:
        """Each of `heads` through its norm and through `rotate`, where given. A GPU does them in one launch."""

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        """Mix each row of [blocks, block_size, hidden] with those before it in its block, and add `residual`.

        A tap's weight is `base` [sides, taps, hidden] plus the row's own `dynamic`
        [blocks, block_size, sides, taps, groups], which the channels of a group share.
        """

    def pair_scores(self, gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        """[blocks, drafts, k before, k]: the selector's scores, from its two [entries, rank] tables of `codes`.

        `gates` is [blocks, drafts, rank]. Before a block's first [k] candidates comes its anchor.
        """

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest values along the last axis, largest first, and their indices."""


def graphed(ops: Ops, function: Function) -> Function:
    """`function` captured, if the backend can capture the torch ops that it uses beside `ops`."""
    return ops.capture(function) if ops.capabilities.graphs else function
