"""Make each request's draft tree, from a drafter, from n-gram lookup, or from both."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dflash2.engine.contracts import Draft, Proposer, Request
from dflash2.speculation import tuning
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.lookup.history import HistoryIndex, ReplyHistory
from dflash2.speculation.lookup.ngram import NgramIndex, index_bytes
from dflash2.speculation.lookup.successors import CONTEXT, Successors
from dflash2.speculation.proposers.network import NetworkProposer
from dflash2.speculation.tree.acceptance_model import AcceptanceModel
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.tree import AcceptanceRate, Chain, Tree


class Sources(NamedTuple):
    drafter: NetworkProposer | None
    lookup: bool = True
    history: ReplyHistory | None = None  # the earlier replies, for lookup to draft from too
    branches: bool = True  # whether the target can verify a tree. If not, every draft is a chain
    ngrams: Successors | None = None  # of the drafter's training replies


@dataclass(eq=False)
class TreeState:
    """What is kept of one running request."""

    request: Request
    acceptance: AcceptanceModel
    index: NgramIndex
    max_nodes: int
    tables: Sequence[Successors] = ()  # its own of rejected rows, and then the drafter's, if it has one
    tree: Tree | Chain | None = None  # of the latest pass
    rate: AcceptanceRate = field(default_factory=AcceptanceRate)  # for chains
    decoding: bool = False  # its prefill is done

    @property
    def copying(self) -> bool:
        return self.index.match_length >= tuning.LONG_MATCH

    @property
    def probabilities(self) -> list[float]:
        return self.tree.probabilities if self.tree else []

    def draft(self, nodes: int) -> Draft:
        return self.tree.draft(nodes) if self.tree else Draft()


class TreeProposer(Proposer):
    """Gives each request `width` rows, the root included, as far as it has draft tokens. No clock has a say."""

    def __init__(self, sources: Sources, width: int) -> None:
        self._sources = sources
        self._drafter = drafter = sources.drafter
        self._width = width
        self._shared_acceptance = {greedy: AcceptanceModel.prior(greedy=greedy) for greedy in (False, True)}
        self._states: dict[int, TreeState] = {}  # by slot
        if drafter:
            self.taps, self.storage, self.token_shift = drafter.taps, drafter.storage, drafter.token_shift

    def request_bytes(self, length: int, *, on_host: bool) -> int:
        drafter_bytes = self._drafter.request_bytes(length, on_host=on_host) if self._drafter else 0
        return drafter_bytes + (index_bytes(length - 1) if on_host and self._sources.lookup else 0)

    def open(self, request: Request) -> None:
        acceptance = AcceptanceModel(self._shared_acceptance[request.sampler.greedy].weights)
        history = self._sources.history
        index = HistoryIndex(history, request) if history and not request.benchmark else NgramIndex()
        self._states[request.slot] = state = TreeState(request, acceptance, index, self._width - 1)
        if self._drafter and self._sources.lookup:
            state.tables = [Successors.empty(tuning.REJECTED_SLOTS), *filter(None, [self._sources.ngrams])]
        if self._drafter:
            self._drafter.open(request)

    def flush(self, request: Request, length: int) -> int:
        return self._drafter.flush(request, length) if self._drafter else length

    def observe(self, request: Request, features: Tensor) -> None:
        if self._drafter:
            if self._states[request.slot].decoding:
                self._drafter.skip_to(request, len(request.tokens) - 1 - features.shape[0])
            self._drafter.observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        states = [self._states[request.slot] for request in requests]
        for state in states:
            self._learn(state)
            self._extend(state)
        self._build_trees(states, self._head_candidates(states))
        return [state.draft(len(state.probabilities)) for state in states]

    def verified(self, request: Request, draft: Draft, accepted: Sequence[int], logits: Tensor) -> None:
        tables = self._states[request.slot].tables
        if tables and draft.top_path and len(accepted) < len(logits):
            before = request.tokens[-len(accepted) - CONTEXT : -len(accepted)]
            tables[0].add_rejected(before, draft, accepted, logits.float().numpy().argmax(1))

    def close(self, request: Request) -> None:
        if state := self._states.pop(request.slot, None):
            self._shared_acceptance[request.sampler.greedy].merge(state.acceptance)
            state.index.close()
        if self._drafter:
            self._drafter.close(request)

    def _learn(self, state: TreeState) -> float | None:
        """Compare the last tree, if there is one, with what the target generated. Returns as `Tree.learn` does."""
        tree, state.tree = state.tree, None
        return tree.learn(state.request.tokens[tree.start :]) if tree else None

    def _extend(self, state: TreeState) -> None:
        """Take in the tokens that the request has gained since the last pass."""
        state.decoding = True
        if self._sources.lookup:
            state.index.extend(state.request.tokens[state.index.size :])

    def _head_candidates(self, states: Sequence[TreeState]) -> Sequence[Candidates | None]:
        """Run the drafter, if there is one."""
        if self._drafter and states:
            return self._drafter.candidates([state.request for state in states])
        return [None] * len(states)

    def _build_trees(self, states: Sequence[TreeState], heads: Sequence[Candidates | None]) -> None:
        for state, head in zip(states, heads, strict=True):
            if paths := find_candidates(state.request, state.index, head, state.max_nodes, state.tables):
                state.tree = Tree(paths, state.acceptance, state.max_nodes, branches=self._sources.branches)

    def _build_chains(self, states: Sequence[TreeState]) -> None:
        """Give each state the drafter's top path in place of a tree."""
        assert self._drafter
        for state, draft in zip(states, self._drafter.propose([state.request for state in states]), strict=True):
            start = len(state.request.tokens)
            if path := draft.tokens[: state.request.limit - start - 1]:
                state.tree = Chain(start, path, state.rate)
