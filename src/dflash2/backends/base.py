"""`Ops`: the one protocol that every backend implements.

The eager backend is the oracle. A backend that has no kernel for an op takes the eager backend's method for it.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from dflash2.backends.kv_cache import AttentionShape, KVCache
from dflash2.backends.recurrent import GatedDeltaShape, RecurrentStates
from dflash2.weights.matrix import Weight
from dflash2.weights.packed import PackedMatrix

Function = Callable[..., Sequence[Tensor]]

ROW_TILES = (8, 16, 32)  # a GPU has a matmul for up to so many rows, which it compiles when it first meets them
# What a gate goes through. GELU is the tanh form. gpt-oss's clamped SiLU is g * sigmoid(1.702 g) for g = min(gate, 7),
# and it multiplies clamp(x, -7, 7) + 1 in place of x.
Activation = Literal["silu", "sigmoid", "gelu", "relu", "softplus", "clamped silu"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)  # each a shift and a factor
UNDECIDED = -1  # in place of a token, where the host must look at the row itself
SORTED_LOGITS = 1024  # top-k and top-p sort only so many of a row's best logits


class Draw(NamedTuple):
    """How `Ops.sample` draws one token. The defaults take the likeliest."""

    greedy: bool = True
    temperature: float = 1
    log_min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    key: int = 0  # 64 bits, from which each token's Gumbel noise is hashed


class LinearMap(Protocol):
    """A linear layer or an embedding table. Its `weight` is in the layout of the backend that loaded it."""

    @property
    def weight(self) -> Tensor | PackedMatrix: ...
    @property
    def in_features(self) -> int: ...
    @property
    def out_features(self) -> int: ...
    @property
    def bias(self) -> Tensor | None: ...
    def __call__(self, hidden: Tensor, /) -> Tensor: ...
    def rows(self, ids: Tensor) -> Tensor: ...


class Capabilities(NamedTuple):
    """What the engine and the benchmark need to know about a backend."""

    batch_invariant: bool = False  # a row's result is the same to the bit, whatever else is in the batch
    prefill_chunk: int = 512  # the prompt tokens in one pass
    repacks_weights: bool = False  # weights keep their stored type, or become int8, whatever type activations have
    asynchronous: bool = False  # the host runs ahead of the device and a read waits for it, so the device samples
    graphs: bool = False  # `capture` makes CUDA graphs, which may hold any torch op that reads nothing back


class Sparsity(NamedTuple):
    """How a mixture of experts routes its rows. The defaults describe a dense model."""

    experts: int = 1  # in a layer
    active: int = 1  # for each row
    share: float = 0  # of the weights that a pass of one row reads, the part that is in routed experts

    def experts_read(self, rows: int) -> float:
        """In one layer, if rows choose independently. Each is read once, however many rows use it."""
        return self.experts * (1 - (1 - self.active / self.experts) ** rows)


DENSE = Sparsity()


class Peaks(NamedTuple):
    """What the device does in a second at best."""

    bytes_read: float
    int8_multiply_adds: float


class Norm(Protocol):
    """An RMS norm."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Experts(Protocol):
    """MLPs. Each map holds the outputs of expert 0, then those of expert 1, and so on."""

    @property
    def activation(self) -> Activation: ...
    @property
    def gate_proj(self) -> LinearMap | None:
        """Without one, `up_proj` gates itself."""

    @property
    def up_proj(self) -> LinearMap: ...
    @property
    def down_proj(self) -> LinearMap: ...


class Routing(NamedTuple):
    """How a router's logits choose `k` experts and weigh them, in float32."""

    k: int
    normalise: bool  # the chosen experts' weights are divided by their sum
    sigmoid: bool = False  # the weights are sigmoids, and not a softmax
    bias: Tensor | None = None  # [experts]: added to the sigmoids, for the choice alone
    scales: Tensor | None = None  # [experts]: a last factor on each weight


class Ops(Protocol):
    name: str
    capabilities: Capabilities
    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype  # of the KV caches that it makes

    def cast(self, values: Tensor) -> Tensor:
        """`values` on the device and in the type of activations."""
        return values.to(self.device, self.dtype).contiguous()

    def load_matrix(self, weight: Weight, *, exact: bool = False) -> Tensor | PackedMatrix:
        """An [outputs, inputs] matrix in the form that `linear` and `take_rows` read.

        A quantised one keeps its values, and nearly its stored size. `exact` is for inputs whose channels differ
        greatly in size: neither the matrix nor the activations that it multiplies are then rounded to int8.
        """

    def cache(self, layers: Sequence[AttentionShape]) -> KVCache: ...

    def states(self, layers: Sequence[GatedDeltaShape]) -> RecurrentStates: ...

    def capture(self, function: Function) -> Function:
        """`function`, made cheap to call again and again.

        Apart from views, it may compute only through these ops. Its tensors, in and out, share their
        first axis, which alone may differ between calls. A result is valid until the next call.
        """

    def capture_torch(self, function: Function) -> Function:
        """Like `capture`, for a `function` that also uses torch ops. Only CUDA graphs can hold those."""
        return self.capture(function) if self.capabilities.graphs else function

    def peak_meter(self, size: int) -> Callable[[], Peaks] | None:
        """A function that measures the device's limits, reading `size` bytes. None if the backend has no such probe."""
        return None

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        """Each of up to four maps applied to `x`, plus `residual`. Their formats may differ.

        `x` may be in another type: a float16 target's LM head is given hidden states in its drafter's type.
        """

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap, activation: Activation = "silu") -> Tensor:
        """activation(gate(x)) * up(x)."""

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, routing: Routing, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of the experts that the router's `logits` [..., experts] choose, plus `residual`."""

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        """[..., inputs]: an embedding lookup."""

    def put_rows(self, table: LinearMap, first: int, rows: Tensor) -> None:
        """Overwrites rows from `first` on. The table holds floats, or a format that `quantise` can round to."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """`weight` is [width], or [groups, width] for `x` [..., groups, width]. `residual` is added after the norm."""

    def soft_cap(self, x: Tensor, scale: float, cap: float) -> Tensor:
        """cap * tanh(x * scale / cap), or x * scale if `cap` is 0."""

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """activation(gates) * x. There is a gate for each value, or one for each row."""

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """[..., head_dim]: the cosines, then the sines, of each position's angles."""

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Applies RoPE to [..., heads, head_dim]. It covers the leading channels, and pairs their two halves."""

    def norm_and_rotate(
        self, heads: Sequence[Tensor], norms: Sequence[Norm | None], rotation: Tensor | None
    ) -> list[Tensor]:
        """Each of `heads` through its norm and through `rotate`, where given. A GPU does them in one launch."""
        normed = [norm(x) if norm else x for x, norm in zip(heads, norms, strict=True)]
        return normed if rotation is None else [self.rotate(x, rotation) for x in normed]

    def norm_and_gate(self, x: Tensor, norm: Norm, gates: Tensor) -> Tensor:
        """[..., heads, head_dim] through `norm`, flattened, times the SiLU of `gates`. A GPU does it in one launch."""
        return self.gate(norm(x).flatten(-2), gates, "silu")

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        """Mix each row of [blocks, block_size, hidden] with those before it in its block, and add `residual`.

        `side` is 0 for a sublayer's input and 1 for its output. The kernel is `base` [sides, kernel_size, hidden] plus
        the row's own `dynamic` [blocks, block_size, sides, kernel_size, groups], which a group's channels share.
        """

    def pair_scores(self, gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        """[blocks, drafts, k before, k]: the selector's scores, from its two [entries, rank] tables of `codes`.

        `gates` is [blocks, drafts, rank]. Before a block's first [k] candidates comes its anchor.
        """

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest values along the last axis, largest first, and their indices."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """[rows]: the token that the host's sampler would take from each row of `logits`. Nothing is read back.

        A row is `UNDECIDED` if its logits are not finite, or if its filters keep more than `SORTED_LOGITS` tokens.
        """

    def gumbel(self, keys: Tensor, tokens: Tensor) -> Tensor:
        """The noise that `sample` adds to `tokens`, for the int64 `keys` of draws. The two broadcast."""
