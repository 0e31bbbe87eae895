"""The contracts between the engine and its target, its proposer and its observers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dflash2.backends.base import Capabilities, LinearMap, Ops, Sparsity
from dflash2.backends.kv_cache import BlockAllocator, BlockStorage
from dflash2.backends.segments import Segment, State, TargetOutput
from dflash2.config.options import MAX_WIDTH
from dflash2.engine.sampler import Distribution, Sampler

MAX_DRAFT_NODES = MAX_WIDTH - 1


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    shorter = min(len(first), len(second))
    return next((i for i in range(shorter) if first[i] != second[i]), shorter)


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

    def pruned(self, depth: int, most: int = MAX_DRAFT_NODES, *, branches: bool) -> "Draft":
        """The first `most` nodes that lie within `depth` of the root; without `branches`, first children only."""
        if branches and len(self.tokens) <= min(depth, most):
            return self
        kept = {-1: -1}  # the new index of each node that is kept
        depths = {-1: 0}
        for node, parent in enumerate(self.parents):
            fits = parent in kept and depths[parent] < depth and len(kept) <= most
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
    """A request as proposers and observers see it. After prefill, all but its last token are in the KV cache."""

    tokens: list[int]  # the prompt, then the reply so far
    limit: int  # the length at which it ends
    sampler: Sampler
    slot: int = -1
    blocks: list[int] = field(default_factory=list)  # its block table, for the target and the drafter alike
    computed: int = 0  # the tokens in the target's KV cache
    speculate: bool = True
    cache_salt: str = ""  # only requests with the same salt share prefixes, and draft from each other's replies
    benchmark: bool = False  # it neither drafts from other replies, nor is drafted or learned from
    # What each observer keeps for as long as the request's KV cache can be reused. After a prefix-cache hit, it
    # starts with the entries of the request that was hit.
    observed: dict["Observer", Any] = field(default_factory=dict)


class Constraint(Protocol):
    """A grammar's state in one reply. It sees sampled tokens only, so an illegal draft token is simply rejected."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """[vocab]: which tokens may come next. None allows all."""

    def advance(self, token: int) -> None: ...


class Target(Protocol):
    """The model whose output is promised. `forward` is tentative, and one `commit` for each segment follows it."""

    ops: Ops  # samples from its logits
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
    portable_states: bool  # a snapshot can be turned into bytes and back
    allocator: BlockAllocator

    @property
    def model(self) -> torch.nn.Module:
        """The module that holds the target's weights."""

    @property
    def storage(self) -> BlockStorage: ...

    def state_bytes(self, length: int) -> int:
        """The size of a slot's state after `length` tokens. It is 0 if the blocks hold everything."""

    def pass_bytes(self, prefill_rows: int, decode_rows: int) -> int:
        """The size of the buffers that the target keeps for a pass of so many rows."""

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        """The target's embedding table, without any scale, and its LM head. A drafter borrows both."""

    def open(self, capacity: int) -> int:
        """An empty slot with blocks of its own for `capacity` tokens, for use without an engine."""

    def attach(self, blocks: Sequence[int], length: int, state: State | None) -> int:
        """A slot on the caller's block table, which may grow. It goes on after `length` tokens, from a `snapshot`."""

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]: ...

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        """Keep a path from the root of the slot's last segment in the KV cache, and discard its other rows."""

    def snapshot(self, slot: int) -> State:
        """A copy of the slot's state, from which any number of slots may go on."""

    def state_to_bytes(self, state: State) -> list[Tensor]:
        """A snapshot as uint8 tensors on the CPU, of `state_bytes` together. Only with `portable_states`."""

    def state_from_bytes(self, length: int, data: Tensor) -> State: ...

    def close(self, slot: int) -> None: ...


class Observer:
    """Is given the target's hidden states for every row that the engine commits. The defaults do nothing."""

    taps: tuple[int, ...] = ()  # the target layers whose outputs it reads

    def request_bytes(self, length: int, *, on_host: bool) -> int:
        """The most that it holds, beside any KV cache, for a running request of `length` tokens.

        That is in the host's memory, or else on the target's device.
        """
        return 0

    def open(self, request: Request) -> None:
        """The request starts to run. After a prefix-cache hit, its `computed` tokens are never observed."""

    def observe(self, request: Request, features: Tensor) -> None:
        """Take the [rows, taps * hidden] hidden states of the rows just committed."""

    def close(self, request: Request) -> None:
        """The request has ended, or has been preempted."""


class Proposer(Observer):
    """Drafts the tokens that the target may generate next. Its drafts decide the speed, never the output."""

    storage: BlockStorage | None = None  # its own KV cache, if it has one
    token_shift = 0  # how many of the tokens after a position its KV cache for that position depends on

    def flush(self, request: Request, length: int) -> int:
        """Write the first `length` tokens to the request's blocks for good. Returns how many of them may be shared."""
        return length

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft()] * len(requests)

    def verified(self, request: Request, draft: Draft, accepted: Sequence[int], logits: Tensor) -> None:
        """Is shown a draft's logits, if they are on the host. The request has a new token for each `accepted` row."""

    def timed(self, seconds: float) -> None:
        """Is told how long the target took for a pass that held the last drafts and no prefill."""
