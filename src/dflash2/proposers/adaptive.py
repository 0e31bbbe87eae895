"""Each pass, the trees that promise the most tokens a second, and the drafter only where it pays."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dflash2.core import Draft, Request
from dflash2.proposers.calibration import Calibration
from dflash2.proposers.costs import MOST_ROWS, CostCurve
from dflash2.proposers.crowd import COPYING_MATCH, LEAST_GAIN, Crowd
from dflash2.proposers.feed import Feed
from dflash2.proposers.lattice import LatticeProposer
from dflash2.proposers.lookup import Index
from dflash2.proposers.tree import Tree, grow

_PATIENCE = 2  # nodes tried past the best width so far, since costs rise in steps
_LEAST_CHANCE = 0.04  # a node below it is not worth even the bookkeeping
# After this many passes in a row without a node, only each such pass is planned, and any with a match this long.
_DRY_PASSES, _WAKING_MATCH = 6, 3
_PROBING = 0.007  # the share of the time that may go into asking a drafter which does not pay
_FORGETTING = 0.1
_SURENESS_LEVELS = 6


@dataclass(eq=False)
class _Regime:
    """What is known about passes with about this many requests and this much context."""

    costs: CostCurve = field(default_factory=CostCurve)
    # The tokens that the drafter adds, by how many lookup alone promises.
    gains: list[float] = field(default_factory=lambda: [0.5] * _SURENESS_LEVELS)


@dataclass
class _Guide:
    """What is known about one request."""

    greedy: bool
    calibrations: dict[bool, Calibration]  # by whether the drafter has scored a node
    index: Index = field(default_factory=Index)
    gains: dict[tuple[_Regime, int], float] = field(default_factory=dict)  # as the regime's, where it has its own
    credit: float = 0  # seconds saved up for asking the drafter
    warm: bool = False  # the drafter ran in the last pass, so it has no context to catch up on
    tree: Tree | None = None  # of the last pass


class _Plan(NamedTuple):
    roots: int  # the requests in the pass, with a tree or without
    trees: list[Tree]
    nodes: Counter[Tree]  # how many of each tree's to verify
    expected: dict[Tree, float]  # how many of those will be accepted
    seconds: float  # of the pass

    @property
    def tokens(self) -> float:
        return self.roots + sum(self.expected.values())


class AdaptiveProposer:
    """Without `branches` its trees are chains.

    A `width` fixes each request's rows in a pass, the root included. The drafter then never rests, and
    nothing depends on the clock.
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
        self._calibrations = {
            greedy: {drafted: Calibration.prior(greedy=greedy, drafted=drafted) for drafted in (False, True)}
            for greedy in (False, True)
        }
        self._guides: dict[int, _Guide] = {}
        self._regimes: dict[tuple[int, int], _Regime] = {}
        self._regime, self._rows, self._dry = _Regime(), 0, 0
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
            self._regimes[sizes] = _Regime(CostCurve(like=self._regime.costs))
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
        for tree in plan.trees:
            self._guides[tree.request.slot].tree, count = tree, plan.nodes[tree]
            favourite = tree.paths.best() if tree.paths else ()
            drafts[tree.request] = Draft(tree.tokens[:count], tree.parents[:count], favourite)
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
        shared = self._calibrations[request.sampler.greedy]
        own = {drafted: Calibration(each.weights) for drafted, each in shared.items()}
        credit = float("inf") if self._drafter else 0  # whatever came before, a new text gets a trial
        self._guides[request.slot], self._dry = _Guide(request.sampler.greedy, own, credit=credit), 0

    def _retire(self, slot: int) -> None:
        self._crowd.forget(slot)
        if guide := self._guides.pop(slot, None):
            for drafted, shared in self._calibrations[guide.greedy].items():
                shared.inherit(guide.calibrations[drafted])

    def _catch_up(self, request: Request) -> _Guide:
        guide = self._guides[request.slot]
        tree, guide.tree = guide.tree, None
        guide.credit += _PROBING * self._regime.costs.seconds[min(self._rows, MOST_ROWS) - 1] / self._rows
        guide.warm = bool(tree and tree.paths)
        if tree:
            tree.learn()
            said = request.tokens[tree.start : tree.start + 1]
            # The drafter knew a token that lookup did not, so it is asked again at once.
            if tree.paths and tree.paths.best()[:1] == said:
                copies = guide.index.precedents(guide.index.ending())
                if not copies or copies[0].token != said[0]:
                    guide.credit = float("inf")
        if self._lookup:
            guide.index.extend(request.tokens[guide.index.size :])
        return guide

    def _plan_crowd(self, requests: Sequence[Request]) -> _Plan | None:
        trees = []
        for request in requests:
            if self._crowd.glancing or self._guides[request.slot].tree:
                guide = self._catch_up(request)
                if guide.index.ending().length >= COPYING_MATCH:
                    trees.append(Tree(request, guide.index, guide.calibrations))
        if not trees:
            return None
        plan, plain = self._plan(trees, len(requests)), self._plan([], len(requests))
        return plan if plan.tokens / plan.seconds > LEAST_GAIN * plain.tokens / plain.seconds else None

    def _plan_all(self, requests: Sequence[Request]) -> _Plan | None:
        guides = [self._catch_up(request) for request in requests]
        self._dry += 1
        if self._dry > _DRY_PASSES and self._dry % _DRY_PASSES and not any(map(self._awake, guides)):
            return None
        trees = [Tree(r, guide.index, guide.calibrations) for r, guide in zip(requests, guides, strict=True)]
        plan = self._plan(trees, len(trees))
        if self._drafter:
            plan = self._with_drafter(self._drafter, plan)
        if plan.nodes:
            self._dry = 0
        return plan

    def _awake(self, guide: _Guide) -> bool:
        return guide.index.ending().length >= _WAKING_MATCH or guide.credit == float("inf")

    def _plan(self, trees: list[Tree], roots: int, spent: float = 0) -> _Plan:
        """Grow the trees, and cut them where a further row would cost more than it brings."""
        prices = self._regime.costs.seconds[min(roots, MOST_ROWS) - 1 :]
        if self._width:
            growths = (itertools.islice(grow([tree], branches=self._branches), self._width - 1) for tree in trees)
            nodes = list(itertools.chain(*growths))
        else:
            nodes, best, tokens = [], 0, float(roots)
            best_rate = tokens / (spent + prices[0])
            for price, node in zip(prices[1:], grow(trees, branches=self._branches), strict=False):
                if node[1] < _LEAST_CHANCE:
                    break
                nodes.append(node)
                tokens += node[1]
                if tokens / (spent + price) > best_rate:
                    best, best_rate = len(nodes), tokens / (spent + price)
                elif len(nodes) >= best + _PATIENCE:
                    break
            del nodes[best // 2 if self._regime.costs.curious else best :]
        expected = dict.fromkeys(trees, 0.0)
        for tree, chance in nodes:
            expected[tree] += chance
        return _Plan(
            roots, trees, Counter(tree for tree, _ in nodes), expected, prices[min(len(nodes), len(prices) - 1)]
        )

    def _with_drafter(self, drafter: LatticeProposer, blind: _Plan) -> _Plan:
        """Improve on a plan from lookup alone, for the requests to which the drafter adds more than it costs."""
        regime, rate = self._regime, blind.tokens / blind.seconds
        price, levels = regime.costs.draft_seconds, {}
        for tree, expected in blind.expected.items():
            guide, level = self._guides[tree.request.slot], min(int(2 * expected**0.5), _SURENESS_LEVELS - 1)
            pays = guide.gains.get((regime, level), regime.gains[level]) > rate * price
            if pays or guide.credit >= price or self._width:
                levels[tree] = level
        if not levels:
            return blind

        started = self._clock()
        paths = dict(zip(levels, drafter.paths([tree.request for tree in levels]), strict=True))
        guides = [self._guides[tree.request.slot] for tree in blind.trees]
        trees = {
            tree: Tree(tree.request, guide.index, guide.calibrations, paths.get(tree))
            for tree, guide in zip(blind.trees, guides, strict=True)
        }
        plan = self._plan(list(trees.values()), len(trees), price * len(levels))
        seconds, asked = (self._clock() - started) / len(levels), [self._guides[tree.request.slot] for tree in levels]
        if all(guide.warm for guide in asked) or not price:
            regime.costs.record_draft(seconds)

        # Each request is credited with its own new tokens, and all share the cost of the rows.
        added = {tree: plan.expected[trees[tree]] - blind.expected[tree] for tree in levels}
        rest = plan.tokens - blind.tokens - sum(added.values()) - rate * (plan.seconds - blind.seconds)
        for (tree, level), guide in zip(levels.items(), asked, strict=True):
            guide.credit = min(0, price - seconds)
            gains, gain = guide.gains, added[tree] + rest / len(levels)
            own = gains.get((regime, level), regime.gains[level])
            gains[regime, level] = own + _FORGETTING * (gain - own)
            regime.gains[level] += _FORGETTING / 2 * (gain - regime.gains[level])
        return plan
