"""The contracts between the engine, a target and a proposer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dflash2.engine.sampler import Distribution, Sampler
from dflash2.speculation.drafter.config import MAX_BLOCK_SIZE
from dflash2.weights.packed import PackedMatrix

MAX_DRAFT_NODES = MAX_BLOCK_SIZE - 1
BLOCK_SIZE = 32  # the tokens in a block of the KV cache

State = Any  # what a target keeps for a request beside its blocks, such as a recurrent state


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    shorter = min(len(first), len(second))
    return next((i for i in range(shorter) if first[i] != second[i]), shorter)


class Segment(NamedTuple):
    """One request's rows in a forward pass: a prefill chunk, or a draft tree to verify."""

    slot: int
    rows: int
    parents: Sequence[int] | None = None  # in a tree, each row's parent row, which comes before it; the root's is -1
    tokens: Sequence[int] = ()  # empty where the rows are hidden states, as in a drafter
    blocks: Sequence[int] = ()  # the request's block table, which must cover these rows
    start: int = 0  # the tokens that are in the KV cache already

    @classmethod
    def of(cls, slot: int, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Self:
        return cls(slot, len(tokens), parents, tokens)

    @property
    def used_blocks(self) -> Sequence[int]:
        """The blocks that hold its context and its rows."""
        return self.blocks[: blocks_for(self.start + self.rows)]


class TargetOutput(NamedTuple):
    """What a forward pass yields for one segment."""

    logits: Tensor  # [rows, vocab]; for prefill, the last row only. Valid until the next pass
    features: Tensor | None  # [rows, taps * hidden]: the hidden states of the tapped layers, if any


@dataclass(frozen=True)
class Draft:
    """A tree of draft tokens below a request's newest token. A node comes after its parent; -1 is the root."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    # The drafter's best path, if it ran. It need not be in the tree.
    top_path: Sequence[int] = ()
    # For a chain verified by rejection sampling: what each token was drawn from.
    drawn_from: Sequence[Distribution] | None = None

    @classmethod
    def chain(
        cls, tokens: Sequence[int], drawn_from: Sequence[Distribution] | None = None, *, drafter: bool = False
    ) -> Self:
        return cls(tokens, range(-1, len(tokens) - 1), tokens if drafter else (), drawn_from)

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that holds `token`."""
        children = range(node + 1, len(self.tokens))
        return next((i for i in children if self.parents[i] == node and self.tokens[i] == token), None)

    def pruned(self, depth: int, *, branches: bool) -> "Draft":
        """The first nodes that lie within `depth` of the root; without `branches`, first children only."""
        if branches and len(self.tokens) <= min(depth, MAX_DRAFT_NODES):
            return self
        kept = {-1: -1}  # the new index of each node that is kept
        depths = {-1: 0}
        for node, parent in enumerate(self.parents):
            fits = parent in kept and depths[parent] < depth and len(kept) <= MAX_DRAFT_NODES
            if fits and (branches or kept[parent] == len(kept) - 2):
                kept[node] = len(kept) - 1
                depths[node] = depths[parent] + 1
        nodes = list(kept)[1:]
        return Draft(
            [self.tokens[node] for node in nodes],
            [kept[self.parents[node]] for node in nodes],
            self.top_path,
            self.drawn_from and [self.drawn_from[node] for node in nodes],
        )


@dataclass(eq=False)
class Request:
    """A request as a proposer sees it. After prefill, all but its last token are in the KV cache."""

    tokens: list[int]  # the prompt, then the reply so far
    limit: int  # the length at which it ends
    sampler: Sampler
    slot: int = -1
    blocks: list[int] = field(default_factory=list)  # its block table, for the target and the drafter alike
    computed: int = 0  # the tokens in the target's KV cache
    speculate: bool = True
    salt: str | None = None  # requests with the same one draft from each other's replies; with None, from no others


class Constraint(Protocol):
    """A grammar's state in one reply. It sees sampled tokens only, so an illegal draft token is simply rejected."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """[vocab]: which tokens may come next. None allows all."""

    def advance(self, token: int) -> None: ...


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


class BlockAllocator(Protocol):
    def allocate(self) -> int: ...
    def free(self, blocks: Iterable[int]) -> None: ...


class BlockStorage(Protocol):
    """The memory behind block ids, in one model. It grows to hold any block that it is asked for."""

    layout: str  # names the meaning of a block's bytes

    @property
    def block_bytes(self) -> int: ...
    def reserve(self, blocks: int) -> None: ...
    def copy_block(self, source: int, destination: int) -> None: ...
    def read_block(self, block: int) -> Tensor: ...
    def write_block(self, block: int, data: Tensor) -> None: ...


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


class Target(Protocol):
    """The model whose output is promised. `forward` is tentative, and one `commit` for each segment follows it."""

    kernels: str
    capabilities: Capabilities
    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype
    vocab_size: int
    layer_count: int
    context_length: int
    sparsity: Sparsity
    supports_trees: bool
    portable_states: bool  # a snapshot is one float32 tensor, so it can be stored
    allocator: BlockAllocator

    @property
    def model(self) -> torch.nn.Module:
        """What holds its weights."""

    @property
    def storage(self) -> BlockStorage: ...

    def state_bytes(self, length: int) -> int:
        """The size of a slot's state after `length` tokens. It is 0 if the blocks hold everything."""

    def pass_bytes(self, prefill_rows: int, decode_rows: int) -> int:
        """The buffers that it keeps for a pass of so many rows."""

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        """Its embedding table, without any scale, and its LM head. A drafter borrows both."""

    def open(self, capacity: int) -> int:
        """An empty slot with blocks of its own for `capacity` tokens, for use without an engine."""

    def attach(self, blocks: Sequence[int], length: int, state: State | None) -> int:
        """A slot on the caller's block table, which may grow. It goes on after `length` tokens, from a `snapshot`."""

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]: ...

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Keep a path from the root of the slot's last segment in the KV cache, and discard its other rows."""

    def snapshot(self, slot: int) -> State:
        """A copy of the slot's state, from which any number of slots may go on."""

    def close(self, slot: int) -> None: ...


class Proposer(Protocol):
    """Drafts the tokens that the target may generate next. Its drafts decide the speed, never the output."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose outputs it reads."""

    @property
    def storage(self) -> BlockStorage | None:
        """Its own KV cache, if it has one."""

    @property
    def lookahead(self) -> int:
        """How many of the tokens after a position its KV cache for that position depends on."""

    def request_bytes(self, length: int) -> int:
        """The most that it holds beside its KV cache for a running request of `length` tokens."""

    def open(self, request: Request) -> None:
        """After a prefix-cache hit, the request's blocks hold its `computed` tokens already."""

    def flush(self, request: Request, length: int) -> int:
        """Write the first `length` tokens to the request's blocks for good. Returns how many of them may be shared."""

    def observe(self, request: Request, features: Tensor) -> None:
        """Take the tapped hidden states of the rows just committed."""

    def propose(self, requests: Sequence[Request]) -> list[Draft]: ...

    def timed(self, seconds: float) -> None:
        """Told how long the target took for a pass that held the last drafts and no prefill."""

    def close(self, request: Request) -> None: ...
