"""Each pass, the trees that promise the most tokens a second, and the drafter only where it pays."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from dflash2.core import MAX_DRAFT_NODES, Draft, Request
from dflash2.speculation.drafters.base import LatticeProposer
from dflash2.speculation.drafters.select_path import HostLattice
from dflash2.speculation.ngram import LENGTHS, NgramIndex
from dflash2.speculation.policy.cost_model import MOST_ROWS, CostModel
from dflash2.speculation.policy.feed import Feed
from dflash2.speculation.policy.plan import Plan
from dflash2.speculation.policy.saturation import COPYING_MATCH, LEAST_GAIN, Crowd
from dflash2.speculation.tree.acceptance_model import AcceptanceModel
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.tree import Tree

_LEAST_ROOM = 8  # a tree may have this many nodes, or twice as many as the last pass took
_DRY_PASSES = 6  # after this many in a row without a node, only each such pass is planned
_PROBING = 0.007  # the share of the time that may go into asking a drafter which does not pay
_FORGETTING = 0.1
# A drafter's worth is the time that it saves over the time that it takes. Only a doubtful one is audited in every pass.
_DOUBTFUL, _MOST_WORTH, _AUDIT_EVERY = 2.0, 5.0, 4


@dataclass(eq=False)
class _Regime:
    """What is known about passes with about this many requests and this much context."""

    costs: CostModel = field(default_factory=CostModel)
    # The drafter's, by the length of lookup's match.
    worths: dict[int, float] = field(default_factory=lambda: dict.fromkeys((0, *LENGTHS), _DOUBTFUL))


@dataclass
class _Guide:
    """What is known about one request."""

    greedy: bool
    calibration: AcceptanceModel
    room: int  # for nodes in its next tree
    index: NgramIndex = field(default_factory=NgramIndex)
    worths: dict[tuple[_Regime, int], float] = field(default_factory=dict)  # as the regime's, where it has its own
    credit: float = 0  # seconds saved up for asking the drafter
    warm: bool = False  # the drafter ran in the last pass, so it has no context to catch up on
    tree: Tree | None = None  # of the last pass


class AdaptiveProposer:
    """Without `branches` its trees are chains.

    With a `width`, each request takes that many rows of a pass, the root included, as far as it has guesses.
    The drafter then never rests, and nothing depends on the clock.
    """

    def __init__(
        self,
        drafter: LatticeProposer | None,
        *,
        lookup: bool = True,
        branches: bool = True,
        width: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._feed = Feed(drafter) if drafter else None
        self._drafter, self._lookup, self._branches, self._width, self._clock = drafter, lookup, branches, width, clock
        self._calibrations = {greedy: AcceptanceModel.prior(greedy=greedy) for greedy in (False, True)}
        self._guides: dict[int, _Guide] = {}
        self._regimes: dict[tuple[int, int], _Regime] = {}
        self._regime, self._rows, self._dry, self._drafted = _Regime(), 0, 0, 0
        self._crowd, self._crowded = Crowd(), False

    @property
    def taps(self) -> tuple[int, ...]:
        """A crowd is not tapped, unless a prompt is read in the same pass."""
        untapped = self._crowded and self._crowd.proven and not self._crowd.expecting
        return self._drafter.taps if self._drafter and not untapped else ()

    def open(self, request: Request) -> None:
        self._start(request)
        if self._feed:
            self._feed.open(request)

    def rewind(self, request: Request, length: int) -> None:
        self._start(request)
        if self._feed:
            self._feed.rewind(request, length)

    def observe(self, request: Request, features: Tensor) -> None:
        self._crowd.notice(request)
        if self._feed:
            self._feed.observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        self._rows, self._crowded = len(requests), False
        if not requests:
            return []
        context = sum(len(request.tokens) for request in requests) // len(requests)
        if (sizes := (len(requests).bit_length(), (context // 768).bit_length())) not in self._regimes:
            self._regimes[sizes] = _Regime(CostModel(like=self._regime.costs))
        self._regime = self._regimes[sizes]
        self._crowded = not self._width and self._crowd.judge(requests, self._regime.costs)
        if self._feed:
            for request in requests:
                (self._feed.pause if self._crowded and self._crowd.proven else self._feed.resume)(request)
        if self._crowded and self._crowd.wants_wide_pass:
            self._rows *= 2
            return [Draft.chain(request.tokens[-1:]) for request in requests]
        plan = self._plan_crowd(requests) if self._crowded else self._plan_all(requests)
        if not plan:
            return [Draft()] * len(requests)
        drafts = dict.fromkeys(requests, Draft())
        for request, tree in plan.trees.items():
            guide, count = self._guides[request.slot], plan.nodes[request]
            guide.tree, drafts[request] = tree, tree.draft(count)
            if not self._width:
                guide.room = min(max(_LEAST_ROOM, 2 * count), MAX_DRAFT_NODES)
            self._rows += count
        return list(drafts.values())

    def timed(self, seconds: float) -> None:
        if self._rows and (not self._crowded or self._crowd.worth_timing(self._rows)):
            self._regime.costs.record_pass(self._rows, seconds)

    def close(self, request: Request) -> None:
        self._retire(request.slot)
        if self._feed:
            self._feed.close(request)

    def _start(self, request: Request) -> None:
        self._retire(request.slot)
        self._crowd.expect(request)
        own = AcceptanceModel(self._calibrations[request.sampler.greedy].weights)
        credit = float("inf") if self._drafter else 0  # whatever came before, a new text gets a trial
        room = self._width - 1 if self._width else _LEAST_ROOM
        self._guides[request.slot], self._dry = _Guide(request.sampler.greedy, own, room, credit=credit), 0

    def _retire(self, slot: int) -> None:
        self._crowd.forget(slot)
        if guide := self._guides.pop(slot, None):
            self._calibrations[guide.greedy].inherit(guide.calibration)

    def _review(self, request: Request) -> None:
        """Learn from what the target said since the last pass."""
        guide = self._guides[request.slot]
        tree, guide.tree = guide.tree, None
        guide.credit += _PROBING * self._regime.costs.seconds[min(self._rows, MOST_ROWS) - 1] / self._rows
        guide.warm = bool(tree and tree.routes.top_path)
        if tree and (said := request.tokens[tree.routes.start :]):
            tree.learn(said)
            # The drafter knew a token that lookup did not, so it is asked again at once.
            if tree.routes.top_path[:1] == said[:1] and not guide.index.foretells(said[0]):
                guide.credit = float("inf")

    def _index(self, request: Request) -> NgramIndex:
        """Brought up to date."""
        index = self._guides[request.slot].index
        if self._lookup and index.size < len(request.tokens):
            index.extend(request.tokens[index.size :])
        return index

    def _trees(self, lattices: Mapping[Request, HostLattice | None]) -> dict[Request, Tree]:
        trees = {}
        for request, paths in lattices.items():
            guide = self._guides[request.slot]
            if routes := find_candidates(request, self._index(request), paths, guide.room):
                trees[request] = Tree(routes, guide.calibration, guide.room, branches=self._branches)
        return trees

    def _plan_crowd(self, requests: Sequence[Request]) -> Plan | None:
        copying = []
        for request in requests:
            if self._crowd.glancing or self._guides[request.slot].tree:
                self._review(request)
                if self._index(request).match >= COPYING_MATCH:
                    copying.append(request)
        if not copying:
            return None
        plan = self._cut(self._trees(dict.fromkeys(copying)), len(requests))
        return plan if plan.rate > LEAST_GAIN * self._cut({}, len(requests)).rate else None

    def _plan_all(self, requests: Sequence[Request]) -> Plan | None:
        for request in requests:
            self._review(request)
        self._dry += 1
        urgent = any(self._guides[request.slot].credit == float("inf") for request in requests)
        if self._dry > _DRY_PASSES and self._dry % _DRY_PASSES and not urgent and not self._width:
            return None
        asked = [request for request in requests if self._worth_asking(request)]
        trees = self._trees(dict.fromkeys(request for request in requests if request not in asked))
        plan = self._with_drafter(asked, trees, len(requests)) if asked else self._cut(trees, len(requests))
        if any(plan.nodes.values()):
            self._dry = 0
        return plan

    def _cut(self, trees: dict[Request, Tree], roots: int, spent: float = 0) -> Plan:
        costs = self._regime.costs
        return Plan.whole(trees, roots, costs) if self._width else Plan.fastest(trees, roots, costs, spent)

    def _worth(self, request: Request) -> float:
        regime, match = self._regime, self._index(request).match
        return self._guides[request.slot].worths.get((regime, match), regime.worths[match])

    def _worth_asking(self, request: Request) -> bool:
        on_trial = self._guides[request.slot].credit >= self._regime.costs.draft_seconds
        return self._drafter is not None and bool(self._width or on_trial or self._worth(request) > 1)

    def _with_drafter(self, asked: list[Request], others: dict[Request, Tree], roots: int) -> Plan:
        assert self._drafter
        costs, guides, started = self._regime.costs, [self._guides[request.slot] for request in asked], self._clock()
        trees = self._trees(dict(zip(asked, self._drafter.paths(asked), strict=True)))
        price, seconds = costs.draft_seconds, (self._clock() - started) / len(asked)
        if all(guide.warm for guide in guides) or not price:
            costs.record_draft(seconds)
        for guide in guides:
            guide.credit = min(0, price - seconds)

        plan, self._drafted = self._cut(others | trees, roots, price * len(asked)), self._drafted + 1
        if price and not self._width and (not self._drafted % _AUDIT_EVERY or min(map(self._worth, asked)) < _DOUBTFUL):
            self._audit(asked, plan, self._cut(others | self._trees(dict.fromkeys(asked)), roots), price)
        return plan

    def _audit(self, asked: list[Request], plan: Plan, blind: Plan, price: float) -> None:
        """Learn what the drafter is worth from how its `plan` compares with a `blind` one, from lookup alone."""
        # Each request is credited with its own new tokens, and all share the cost of the rows.
        added = {request: plan.accepted(request) - blind.accepted(request) for request in asked}
        shared = (plan.tokens - sum(added.values()) - blind.rate * plan.seconds) / len(asked)
        for request, tokens in added.items():
            guide, regime = self._guides[request.slot], self._regime
            worth, own, match = (tokens + shared) / (blind.rate * price), self._worth(request), guide.index.match
            guide.worths[regime, match] = min(_MOST_WORTH, own + _FORGETTING * (worth - own))
            regime.worths[match] += _FORGETTING / 2 * (min(_MOST_WORTH, worth) - regime.worths[match])
