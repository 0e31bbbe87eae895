"""Choose, for each pass, where draft tokens come from and how many to verify. docs/auto.md has the formulas."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from dflash2.engine.contracts import DENSE, MAX_DRAFT_NODES, BlockStorage, Draft, Request, Sparsity
from dflash2.speculation.lookup.history import HistoryIndex, ReplyHistory
from dflash2.speculation.lookup.ngram import NgramIndex, index_bytes
from dflash2.speculation.policy.budget import Budget
from dflash2.speculation.policy.cost_model import MAX_ROWS, CostTable
from dflash2.speculation.policy.width import Ranking
from dflash2.speculation.proposers.network import LatticeProposer
from dflash2.speculation.tree.acceptance_model import AcceptanceModel
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.chain import AcceptanceRate, Chain
from dflash2.speculation.tree.tree import Tree

_MIN_TREE_SIZE = 8  # a tree is built with this many nodes, or twice as many as the last pass verified
_LONG_MATCH = 5  # tokens; a request with a lookup match this long is copying
_PROBE_COST = 0.02  # of a pass; it spaces out the probes that the cost table finds free
_TRUST_RATE = 0.01  # of the moving average, over decode steps, of whether the drafter ran

_MIN_COMPUTE_BOUND_BATCH = 4
_SHORT_PREFILL = 512  # tokens; a request with no more left is about to join the batch
# Bounds on the acceptance probability at which a draft token pays for its row. Between them a batch stays as it is,
# because the drafter is worse for a while after it has missed hidden states.
_COMPUTE_BOUND_ABOVE = 0.6
_MEMORY_BOUND_BELOW = 0.3
# In a compute-bound batch a smaller gain is lost again: the few requests that run ahead leave a smaller batch behind.
_MIN_COMPUTE_BOUND_SPEEDUP = 1.06


@dataclass(eq=False)
class _RequestState:
    request: Request
    acceptance: AcceptanceModel
    max_nodes: int
    index: NgramIndex
    drafter_budgets: dict[bool, Budget]
    tree: Tree | Chain | None = None  # of the latest pass
    rate: AcceptanceRate = field(default_factory=AcceptanceRate)  # for chains
    decoding: bool = False  # its prefill is done
    compute_bound: bool = False

    @property
    def copying(self) -> bool:
        return self.index.match_length >= _LONG_MATCH

    @property
    def drafter_budget(self) -> Budget:
        """There are two, since the drafter adds much less while the request is copying earlier text."""
        return self.drafter_budgets[self.copying]

    @property
    def probabilities(self) -> list[float]:
        return self.tree.probabilities if self.tree else []

    def draft(self, nodes: int) -> Draft:
        return self.tree.draft(nodes) if self.tree else Draft()


_Budgets = dict[_RequestState, Budget]  # for each request, the budget that pays for its tree


class AdaptiveProposer:
    """Drafts trees from a drafter, from n-gram lookup, or from both.

    Args:
        history: The earlier replies, for lookup to draft from too.
        branches: Whether the target can verify a tree. If not, every draft is a chain.
        width: Give each request this many rows, the root included, as far as it has draft tokens.
            The drafter then runs in every pass, and nothing depends on the clock.
        sparsity: The target's experts, which make a row dearer.
        on_gpu: The device idles while the host works. So that time counts towards a pass, and the drafter's top path
            is verified as a chain unless a tree repays the time to build it.
    """

    def __init__(
        self,
        drafter: LatticeProposer | None,
        *,
        lookup: bool = True,
        history: ReplyHistory | None = None,
        branches: bool = True,
        width: int | None = None,
        sparsity: Sparsity = DENSE,
        on_gpu: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._drafter = drafter
        self._lookup = lookup
        self._history = history
        self._branches = branches
        self._width = width
        self._on_gpu = on_gpu
        self._clock = clock
        self._shared_acceptance = {greedy: AcceptanceModel.prior(greedy=greedy) for greedy in (False, True)}
        self._states: dict[int, _RequestState] = {}
        self._prefilling: set[int] = set()  # slots
        self._costs = CostTable(sparsity, on_gpu=on_gpu)
        self._recent_seconds: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=8))  # by kind of work
        self._lookup_budgets: defaultdict[int, Budget] = defaultdict(Budget)  # by the length of the match
        self._tree_budgets: defaultdict[bool, Budget] = defaultdict(Budget)  # by whether any request is copying
        self._probe_budget = Budget()
        # A new request spends less on trying a drafter that has not been paying. With experts, it is less likely to.
        self._drafter_trust = 0.0 if sparsity.share else 1.0
        # About the latest pass:
        self._rows = 0
        self._ended_at: float | None = None  # on a GPU
        self._throughput = 1.0  # expected, in tokens per second
        self._compute_bound = False
        self._probe: tuple[int, float] | None = None  # the rows that the cost table advised, and the tokens gained

    @property
    def taps(self) -> tuple[int, ...]:
        """Skip hidden-state capture for compute-bound batches, except during prefill."""
        return self._drafter.taps if self._drafter and (self._prefilling or not self._compute_bound) else ()

    @property
    def storage(self) -> BlockStorage | None:
        return self._drafter.storage if self._drafter else None

    @property
    def lookahead(self) -> int:
        return self._drafter.lookahead if self._drafter else 0

    def request_bytes(self, length: int) -> int:
        drafter_bytes = self._drafter.request_bytes(length) if self._drafter else 0
        return drafter_bytes + (index_bytes(length - 1) if self._lookup else 0)

    def open(self, request: Request) -> None:
        acceptance = AcceptanceModel(self._shared_acceptance[request.sampler.greedy].weights)
        max_nodes = self._width - 1 if self._width else _MIN_TREE_SIZE
        index = HistoryIndex(self._history, request) if self._history and request.salt is not None else NgramIndex()
        budgets = {copying: Budget(self._drafter_trust) for copying in (False, True)}
        self._states[request.slot] = _RequestState(request, acceptance, max_nodes, index, budgets)
        self._prefilling.add(request.slot)
        self._costs.interrupt()
        if self._drafter:
            self._drafter.open(request)

    def flush(self, request: Request, length: int) -> int:
        return self._drafter.flush(request, length) if self._drafter else length

    def observe(self, request: Request, features: Tensor) -> None:
        if not self._drafter:
            return
        if not self._states[request.slot].decoding:
            self._drafter.observe(request, features)
        elif not self._compute_bound:
            self._drafter.skip_to(request, len(request.tokens) - 1 - features.shape[0])
            self._drafter.observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        started = self._clock() if self._on_gpu else 0
        batch = [self._update(request) for request in requests]
        self._rows = 0
        if not batch:
            return []
        if self._width:
            self._build_trees(batch, drafted=self._drafter is not None)
            return [state.draft(len(state.probabilities)) for state in batch]
        self._compute_bound = self._is_compute_bound(batch)
        drafts = self._fastest_drafts(batch, *self._host_seconds(started))
        self._rows = sum(1 + len(draft.tokens) for draft in drafts)
        return drafts

    def timed(self, seconds: float) -> None:
        if not self._rows:
            return
        self._costs.record(self._rows, seconds)
        self._ended_at = self._clock() if self._on_gpu else None
        if self._probe:
            rows, tokens = self._probe
            advised = self._costs.seconds(rows)
            saved = tokens / self._throughput + advised - self._costs.seconds(self._rows)
            self._probe_budget.settle(saved, _PROBE_COST * advised)

    def close(self, request: Request) -> None:
        self._prefilling.discard(request.slot)
        if state := self._states.pop(request.slot, None):
            self._shared_acceptance[request.sampler.greedy].merge(state.acceptance)
            state.index.close()
        if self._drafter:
            self._drafter.close(request)

    def _update(self, request: Request) -> _RequestState:
        """Take in the tokens that the request has gained since the last pass."""
        state = self._states[request.slot]
        state.decoding = True
        self._prefilling.discard(request.slot)
        if state.tree:
            unexpected_tokens = state.tree.learn(request.tokens[state.tree.start :])
            state.drafter_budget.correct(unexpected_tokens / self._throughput)
            state.tree = None
        if self._lookup:
            state.index.extend(request.tokens[state.index.size :])
        return state

    def _is_compute_bound(self, batch: list[_RequestState]) -> bool:
        prefilling = [self._states[slot].request for slot in self._prefilling]
        joining = [request for request in prefilling if len(request.tokens) - request.computed <= _SHORT_PREFILL]
        size = min(len(batch) + len(joining), MAX_ROWS // 2)
        if size < _MIN_COMPUTE_BOUND_BATCH:
            return False
        break_even = self._costs.seconds(2 * size) / self._costs.seconds(size) - 1
        if not _MEMORY_BOUND_BELOW < break_even <= _COMPUTE_BOUND_ABOVE:
            for state in batch:
                state.compute_bound = break_even > _COMPUTE_BOUND_ABOVE
        return any(state.compute_bound for state in batch)

    def _host_seconds(self, started: float) -> tuple[float, float]:
        """How long the host usually works between two passes, and how much of that it has just spent on learning."""
        if self._ended_at is None:
            return 0, 0
        now = self._clock()
        return self._usual("between passes", now - self._ended_at), now - started

    def _fastest_drafts(self, batch: list[_RequestState], host_seconds: float, learning_seconds: float) -> list[Draft]:
        plain_seconds = self._costs.seconds(len(batch)) + host_seconds
        drafted, looked_up = self._choose_sources(batch, plain_seconds / len(batch))
        tree_budget = self._tree_budgets[any(state.copying for state in drafted)] if self._on_gpu and drafted else None
        if tree_budget and not tree_budget.allows(plain_seconds):
            tree_budget = None
            drafter_cost = self._build_chains(list(drafted))
        else:
            drafter_cost, merging_seconds = self._build_trees(list(drafted), drafted=True)
        lookup_cost, _ = self._build_trees(list(looked_up), drafted=False)

        ranking = Ranking([state.probabilities for state in batch])
        overhead = host_seconds + drafter_cost * len(drafted) + lookup_cost * len(looked_up)
        # Beside a guess at the pass's time, the overhead could seem so large that any number of rows would pay.
        count, self._throughput = ranking.fastest(self._costs, overhead if self._costs.is_measured else 0)
        if self._compute_bound and self._throughput < _MIN_COMPUTE_BOUND_SPEEDUP * len(batch) / plain_seconds:
            count = 0
        if tree_budget and self._costs.is_measured:
            cost = self._usual("merging", (merging_seconds + learning_seconds) / len(drafted)) * len(drafted)
            tree_budget.settle(self._gain_over_chains(batch, ranking.tokens(count), overhead - cost) + cost, cost)
        nodes = dict(zip(batch, ranking.split(count), strict=True))
        self._settle(drafted, nodes, drafter_cost)
        self._settle(looked_up, nodes, lookup_cost)
        for state in (*drafted, *looked_up):
            state.max_nodes = min(max(_MIN_TREE_SIZE, 2 * nodes[state]), MAX_DRAFT_NODES)

        self._probe = None
        # Most passes beside a prefill are not timed, so a probe would be wasted.
        if self._prefilling or not (self._costs.has_baseline and self._probe_budget.allows(plain_seconds)):
            return [state.draft(nodes[state]) for state in batch]
        probed = ranking.probe(self._costs, count)
        self._probe = len(batch) + count, ranking.tokens(probed) - ranking.tokens(count)
        drafts = list(map(_RequestState.draft, batch, ranking.split(probed)))
        empty = [index for index, draft in enumerate(drafts) if not draft.tokens]
        for index in empty[: max(0, probed - ranking.size)]:
            tokens = batch[index].request.tokens  # any will do for a timing, but the last would reuse its experts
            drafts[index] = Draft.chain([tokens[len(tokens) // 2]])
        return drafts

    def _choose_sources(self, batch: list[_RequestState], seconds: float) -> tuple[_Budgets, _Budgets]:
        """The requests that run the drafter, and those that use lookup alone. Each has `seconds` of the pass."""
        drafted = {}
        looked_up = {}
        shortest_match = _LONG_MATCH if self._compute_bound else 1
        # A run before the first timing is charged to no budget.
        may_draft = self._drafter and not self._compute_bound and (self._costs.is_measured or self._drafter_trust)
        for state in batch:
            match_length = state.index.match_length
            if may_draft and state.drafter_budget.allows(seconds):
                drafted[state] = state.drafter_budget
            elif match_length >= shortest_match and self._lookup_budgets[match_length].allows(seconds):
                looked_up[state] = self._lookup_budgets[match_length]
            if not (self._compute_bound or state.copying):
                self._drafter_trust += _TRUST_RATE * ((state in drafted) - self._drafter_trust)
        return drafted, looked_up

    def _build_trees(self, states: list[_RequestState], *, drafted: bool) -> tuple[float, float]:
        """Give each state its tree. Returns the seconds that one usually takes, and those spent after the drafter."""
        if not states:
            return 0, 0
        started = self._clock()
        requests = [state.request for state in states]
        lattices = self._drafter.paths(requests) if self._drafter and drafted else [None] * len(states)
        merging = self._clock()
        for state, lattice in zip(states, lattices, strict=True):
            if paths := find_candidates(state.request, state.index, lattice, state.max_nodes):
                state.tree = Tree(paths, state.acceptance, state.max_nodes, branches=self._branches)
        now = self._clock()
        return self._usual("drafter" if drafted else "lookup", (now - started) / len(states)), now - merging

    def _build_chains(self, states: list[_RequestState]) -> float:
        """Give each state the drafter's top path, and return the seconds that one usually takes."""
        assert self._drafter
        started = self._clock()
        for state, draft in zip(states, self._drafter.propose([state.request for state in states]), strict=True):
            start = len(state.request.tokens)
            if path := draft.tokens[: state.request.limit - start - 1]:
                state.tree = Chain(start, path, state.rate)
        # Among the trees' timings, since the first chain also captures a graph.
        return self._usual("drafter", (self._clock() - started) / len(states))

    def _usual(self, work: str, seconds: float) -> float:
        """The least of its recent timings. The others may include a stall, or the drafter catching up."""
        recent = self._recent_seconds[work]
        recent.append(seconds)
        return min(recent)

    def _gain_over_chains(self, batch: list[_RequestState], tokens: float, overhead: float) -> float:
        """How much sooner the trees yield their `tokens` than top paths would, which take `overhead` to draft."""
        tops = [isinstance(state.tree, Tree) and state.tree.top_probabilities() for state in batch]
        chains = Ranking([top or state.probabilities for top, state in zip(tops, batch, strict=True)])
        _, throughput = chains.fastest(self._costs, max(overhead, 0))
        return tokens / throughput - tokens / self._throughput

    def _settle(self, budgets: _Budgets, nodes: dict[_RequestState, int], cost: float) -> None:
        """Credit one source of draft tokens with the time that the nodes which it added are expected to save."""
        if not budgets or not self._costs.is_measured:
            return
        added = {state: state.tree.added_by_source(nodes[state]) if state.tree else [] for state in budgets}
        rows = len(nodes) + sum(nodes.values())
        added_rows = sum(map(len, added.values()))
        row_seconds = (self._costs.seconds(rows) - self._costs.seconds(rows - added_rows)) / max(added_rows, 1)
        for state, probabilities in added.items():
            budgets[state].settle(sum(probabilities) / self._throughput - len(probabilities) * row_seconds, cost)
