"""Choose, for each pass, which sources make the trees. `RowChooser` then says how much of them is verified."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from torch import Tensor

from dflash2.backends.base import DENSE, Sparsity
from dflash2.engine.contracts import MAX_DRAFT_NODES, Draft, Request
from dflash2.speculation import tuning
from dflash2.speculation.policy.account import Credibility, TimeAccount
from dflash2.speculation.policy.cost_model import CostTable
from dflash2.speculation.policy.rows import Ranking, RowChooser
from dflash2.speculation.tree.proposer import Sources, TreeProposer, TreeState
from dflash2.speculation.tree.tree import Tree

_Accounts = dict[TreeState, TimeAccount]  # for each request, the account that pays for its tree


class AutoProposer(TreeProposer):
    """
    Args:
        sparsity: The target's experts, which raise the cost of each verified token.
        on_gpu: The device idles while the host works. So that time counts towards a pass, and the drafter's top path
            is verified as a chain unless a tree repays the time to build it.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        sparsity: Sparsity = DENSE,
        on_gpu: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(sources, 1 + tuning.MIN_TREE_SIZE)
        self._on_gpu = on_gpu
        self._clock = clock
        self._costs = CostTable(sparsity, on_gpu=on_gpu)
        self._chooser = RowChooser(self._costs)
        self._prefilling: set[int] = set()  # slots
        self._compute_bound_slots: set[int] = set()  # of the requests that were last in a compute-bound batch
        self._recent_seconds: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=tuning.RECENT_TIMINGS))
        # By slot, and by whether that request is copying earlier text, to which the drafter adds much less.
        self._drafter_accounts: dict[int, dict[bool, TimeAccount]] = {}
        # The requests of a batch share these instead, by the bit length of its size and by copying.
        self._batch_accounts: dict[tuple[int, bool], TimeAccount] = {}
        self._payers: _Accounts = {}  # of the drafter's latest run
        self._lookup_accounts: defaultdict[int, TimeAccount] = defaultdict(TimeAccount)  # by the length of the match
        self._tree_accounts: defaultdict[bool, TimeAccount] = defaultdict(TimeAccount)  # by whether any is copying
        # A new request spends less on trying a drafter that has not been paying. With experts, it is less likely to.
        self._drafter_trust = 0.0 if sparsity.share else 1.0
        self._credibility = Credibility()
        # About the latest pass:
        self._rows = 0
        self._ended_at: float | None = None  # on a GPU
        self._compute_bound = False
        self._resting = 0  # the passes for which no draft is looked for
        self._rested = 0  # how many of them have gone by

    def open(self, request: Request) -> None:
        super().open(request)
        self._drafter_accounts[request.slot] = {copying: TimeAccount(self._drafter_trust) for copying in (False, True)}
        self._prefilling.add(request.slot)
        self._costs.interrupt()
        self._choose_taps()

    def observe(self, request: Request, features: Tensor) -> None:
        if not self._compute_bound or request.slot in self._prefilling:
            super().observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        if self._resting and len(requests) >= tuning.MIN_BATCH:
            return self._rest(requests)
        started = self._clock()
        batch = [self._update(request) for request in requests]
        drafts = []
        if batch:
            self._compute_bound = self._is_compute_bound(batch)
            drafts = self._fastest_drafts(batch, *self._host_seconds(started))
        self._rows = sum(1 + len(draft.tokens) for draft in drafts)
        idle = self._rows == len(drafts) >= tuning.MIN_BATCH and not self._payers
        self._resting = tuning.REST_PASSES if idle else 0
        self._choose_taps()
        return drafts

    def timed(self, seconds: float) -> None:
        if self._rows:
            self._chooser.timed(self._rows, seconds)
            self._ended_at = self._clock() if self._on_gpu else None

    def close(self, request: Request) -> None:
        if state := self._states.get(request.slot):
            self._payers.pop(state, None)
        super().close(request)
        self._prefilling.discard(request.slot)
        self._compute_bound_slots.discard(request.slot)
        self._drafter_accounts.pop(request.slot, None)

    def _rest(self, requests: Sequence[Request]) -> list[Draft]:
        """Even looking for drafts costs a percent of a small model's pass, so a batch that had none is left alone."""
        self._resting -= 1
        self._rested += 1
        self._rows = len(requests)
        if self._prefilling:
            for request in requests:
                self._prefilling.discard(request.slot)
                self._states[request.slot].decoding = True
            self._choose_taps()
        return [Draft()] * len(requests)

    def _choose_taps(self) -> None:
        """A compute-bound batch runs no drafter, so only a prompt's hidden states are captured then."""
        self.taps = self._drafter.taps if self._drafter and (self._prefilling or not self._compute_bound) else ()

    def _drafter_account(self, state: TreeState, batch_size: int) -> TimeAccount:
        """In a batch, requests are drafted together or not at all: a few that ran ahead would save it no pass.

        Those that are copying decide apart from the rest, since lookup carries them without the drafter.
        """
        if batch_size < tuning.MIN_BATCH:
            return self._drafter_accounts[state.request.slot][state.copying]
        key = batch_size.bit_length(), state.copying
        return self._batch_accounts.setdefault(key, TimeAccount(self._drafter_trust))

    def _update(self, request: Request) -> TreeState:
        state = self._states[request.slot]
        self._prefilling.discard(request.slot)
        if unexpected_tokens := self._learn(state):
            self._credibility.learn(unexpected_tokens)
            account = self._payers.get(state) or self._drafter_account(state, 1)
            account.correct(unexpected_tokens / self._chooser.throughput)
        self._extend(state)
        return state

    def _is_compute_bound(self, batch: list[TreeState]) -> bool:
        prefilling = [self._states[slot].request for slot in self._prefilling]
        joining = [request for request in prefilling if len(request.tokens) - request.computed <= tuning.SHORT_PREFILL]
        size = min(len(batch) + len(joining), tuning.MAX_ROWS // 2)
        if size < tuning.MIN_BATCH:
            return False
        slots = {state.request.slot for state in batch}
        if (break_even := self._chooser.break_even(size)) > tuning.COMPUTE_BOUND_ABOVE:
            self._compute_bound_slots |= slots
        elif break_even <= tuning.MEMORY_BOUND_BELOW:
            self._compute_bound_slots -= slots
        return not slots.isdisjoint(self._compute_bound_slots)

    def _host_seconds(self, started: float) -> tuple[float, float]:
        """How long the host usually works between two passes, and how much of that it has just spent on learning."""
        now = self._clock()
        if self._ended_at is None:
            return 0, 0 if self._on_gpu else now - started
        return self._usual("between passes", now - self._ended_at), now - started

    def _fastest_drafts(self, batch: list[TreeState], host_seconds: float, learning_seconds: float) -> list[Draft]:
        plain_seconds = self._costs.seconds(len(batch)) + host_seconds
        passes, self._rested = 1 + self._rested, 0
        drafted, looked_up = self._choose_sources(batch, passes * plain_seconds / len(batch))
        self._payers = drafted
        trees = self._tree_accounts[any(state.copying for state in drafted)] if self._on_gpu and drafted else None
        if trees and not trees.allows(plain_seconds):
            trees = None
            drafter_cost = self._timed_chains(list(drafted))
        else:
            drafter_cost, merging_seconds = self._timed_trees(list(drafted), "drafter")
        lookup_cost, _ = self._timed_trees(list(looked_up), "lookup")
        if drafted and not self._on_gpu:  # each tree is also learned from, in the next pass
            drafter_cost += self._usual("learning", learning_seconds / len(batch))

        ranking = Ranking([state.probabilities for state in batch])
        overhead = host_seconds + drafter_cost * len(drafted) + lookup_cost * len(looked_up)
        lookup_only = len(batch) >= tuning.MIN_BATCH and not drafted
        least = tuning.MIN_LOOKUP_SPEEDUP * len(batch) / plain_seconds if lookup_only else 0
        count = self._chooser.fastest(ranking, overhead, least)
        nodes = dict(zip(batch, ranking.split(count), strict=True))

        if trees and self._costs.is_measured:
            cost = self._usual("merging", (merging_seconds + learning_seconds) / len(drafted)) * len(drafted)
            trees.settle(self._gain_over_chains(batch, ranking.tokens(count), overhead - cost) + cost, cost)
        margin = tuning.BATCH_MARGIN * (1 - 1 / len(batch)) * plain_seconds / len(batch)
        self._settle(drafted, nodes, drafter_cost + margin, self._credibility.value)
        self._settle(looked_up, nodes, lookup_cost)
        for state in (*drafted, *looked_up):
            state.max_nodes = min(max(tuning.MIN_TREE_SIZE, 2 * nodes[state]), MAX_DRAFT_NODES)

        # A pass that also holds a prefill chunk is not timed, so a probe would be wasted on it.
        if self._prefilling or (probed := self._chooser.probe(ranking, count, plain_seconds)) == count:
            return [state.draft(nodes[state]) for state in batch]
        return _probing_drafts(batch, ranking, probed)

    def _choose_sources(self, batch: list[TreeState], seconds: float) -> tuple[_Accounts, _Accounts]:
        """The requests that run the drafter, and those that use lookup alone. Each has `seconds` of the pass."""
        drafted = {}
        looked_up = {}
        shortest_match = tuning.LONG_MATCH if len(batch) >= tuning.MIN_BATCH else 1
        # Before the first timing no account can be charged, so a drafter that is not trusted waits for one.
        may_draft = self._drafter and not self._compute_bound and (self._costs.is_measured or self._drafter_trust)
        accounts = {state: self._drafter_account(state, len(batch)) for state in batch} if may_draft else {}
        in_credit = {each for each, users in Counter(accounts.values()).items() if each.allows(users * seconds)}
        for state in batch:
            match_length = state.index.match_length
            if accounts.get(state) in in_credit:
                drafted[state] = accounts[state]
            elif match_length >= shortest_match and self._lookup_accounts[match_length].allows(seconds):
                looked_up[state] = self._lookup_accounts[match_length]
            if not (self._compute_bound or state.copying):
                self._drafter_trust += tuning.TRUST_RATE * ((state in drafted) - self._drafter_trust)
        return drafted, looked_up

    def _timed_trees(self, states: list[TreeState], source: str) -> tuple[float, float]:
        """Give each state its tree. Returns the seconds that one usually takes, and those spent after the drafter."""
        if not states:
            return 0, 0
        started = self._clock()
        heads = self._head_candidates(states) if source == "drafter" else [None] * len(states)
        merging = self._clock()
        self._build_trees(states, heads)
        now = self._clock()
        return self._usual(source, (now - started) / len(states)), now - merging

    def _timed_chains(self, states: list[TreeState]) -> float:
        """Chains share their timings with trees. Alone, the first would count the capture of its CUDA graph."""
        started = self._clock()
        self._build_chains(states)
        return self._usual("drafter", (self._clock() - started) / len(states))

    def _usual(self, work: str, seconds: float) -> float:
        """The mean of the work's recent timings. One that is far above the least was a stall, and is clipped.

        On a GPU it is the least, since the others may include the capture of a graph.
        """
        recent = self._recent_seconds[work]
        recent.append(seconds)
        longest = min(recent) * (1 if self._on_gpu else tuning.LONGEST_USUAL)
        return sum(min(each, longest) for each in recent) / len(recent)

    def _gain_over_chains(self, batch: list[TreeState], tokens: float, overhead: float) -> float:
        """How much sooner the trees yield their `tokens` than top paths would, which take `overhead` to draft."""
        tops = [isinstance(state.tree, Tree) and state.tree.top_probabilities() for state in batch]
        chains = Ranking([top or state.probabilities for top, state in zip(tops, batch, strict=True)])
        _, throughput = chains.fastest(self._costs, max(overhead, 0))
        return tokens / throughput - tokens / self._chooser.throughput

    def _settle(self, accounts: _Accounts, nodes: dict[TreeState, int], cost: float, credibility: float = 1) -> None:
        """Credit one source of draft tokens with the time that the nodes which it added are expected to save."""
        if not accounts or not self._costs.is_measured:
            return
        added = {state: _added(state, nodes[state], len(nodes)) for state in accounts}
        rows = len(nodes) + sum(nodes.values())
        added_rows = sum(map(len, added.values()))
        row_seconds = (self._costs.seconds(rows) - self._costs.seconds(rows - added_rows)) / max(added_rows, 1)
        saved: defaultdict[TimeAccount, list[float]] = defaultdict(list)
        for state, probabilities in added.items():
            gain = credibility * sum(probabilities) / self._chooser.throughput
            saved[accounts[state]].append(gain - len(probabilities) * row_seconds)
        for account, savings in saved.items():
            account.settle(sum(savings), cost * len(savings))


def _added(state: TreeState, nodes: int, batch_size: int) -> list[float]:
    """The probabilities of the nodes that would be missing without the tree's source.

    Without the drafter, a batch would not verify a short match's drafts either.
    """
    if state.tree and (state.copying or batch_size < tuning.MIN_BATCH):
        return state.tree.added_by_source(nodes)
    return state.probabilities[:nodes]


def _probing_drafts(batch: list[TreeState], ranking: Ranking, nodes: int) -> list[Draft]:
    """If the trees have fewer than `nodes`, requests without a draft get a filler token, only to be timed.

    The filler is from the middle of the text. The newest token would be routed to the experts of its own row, and so
    make the wider pass look too cheap.
    """
    drafts = list(map(TreeState.draft, batch, ranking.split(nodes)))
    empty = [index for index, draft in enumerate(drafts) if not draft.tokens]
    for index in empty[: max(0, nodes - ranking.size)]:
        tokens = batch[index].request.tokens
        drafts[index] = Draft.chain([tokens[len(tokens) // 2]])
    return drafts
