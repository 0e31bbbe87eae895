"""Where the time of one step of decoding goes."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dflash2.config.options import SamplingParams, Speculation
from dflash2.core import Draft, Proposer, Request
from dflash2.engine.engine import Engine
from dflash2.loader.drafter import build_proposer
from dflash2.loader.model import LoadedModel
from dflash2.speculation.null import NullProposer

_STRATEGIES = ("plain", "chain", "auto")
_REPLY_TOKENS, _WARM_UP_CONTEXT = 96, 32


@dataclass(frozen=True)
class Cycle:
    """Means over a strategy's steps, in seconds."""

    strategy: str
    drafting: float
    target: float
    rest: float  # choosing tokens, committing, and the loop itself
    rows: float
    tokens: float
    speedup: float


class _Stopwatch(NullProposer):
    def __init__(self, proposer: Proposer) -> None:
        self.taps, self._proposer = proposer.taps, proposer
        self.spent: dict[str, float] = {}

    def open(self, request: Request) -> None:
        self._proposer.open(request)

    def observe(self, request: Request, features: Tensor) -> None:
        self._proposer.observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        started = time.perf_counter()
        drafts = self._proposer.propose(requests)
        self.spent["drafting"] = time.perf_counter() - started
        return [replace(draft, top_path=()) for draft in drafts]  # the engine need not judge the drafter too

    def timed(self, seconds: float) -> None:
        self.spent["target"] = seconds
        self._proposer.timed(seconds)

    def close(self, request: Request) -> None:
        self._proposer.close(request)


def cycles(loaded: LoadedModel, prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[Cycle]:
    """The strategies take turns on each prompt. End tokens are ignored, so that every reply has steps to time."""
    watches = {
        name: _Stopwatch(build_proposer(Speculation(name), loaded.target, loaded.drafter_or_mtp) or NullProposer())
        for name in _STRATEGIES
    }
    params, totals = replace(params, max_tokens=_REPLY_TOKENS), {name: Counter[str]() for name in watches}
    for watch in watches.values():
        _time(loaded, watch, prompts[0][-_WARM_UP_CONTEXT:], params)
    for prompt in prompts:
        for name, watch in watches.items():
            totals[name].update(_time(loaded, watch, prompt, params))
    plain = totals["plain"]["all"] / totals["plain"]["tokens"]
    return [
        Cycle(
            name,
            drafting=total["drafting"] / total["steps"],
            target=total["target"] / total["steps"],
            rest=(total["all"] - total["drafting"] - total["target"]) / total["steps"],
            rows=total["rows"] / total["steps"],
            tokens=total["tokens"] / total["steps"],
            speedup=plain * total["tokens"] / total["all"],
        )
        for name, total in totals.items()
    ]


def _time(loaded: LoadedModel, watch: _Stopwatch, prompt: Sequence[int], params: SamplingParams) -> Counter[str]:
    engine, total = Engine(loaded.target, watch), Counter[str]()
    request = engine.submit(prompt, params)
    while not engine.step():
        pass
    while request in engine:
        started = time.perf_counter()
        (update,) = engine.step()
        seconds = time.perf_counter() - started
        total.update(
            watch.spent | {"all": seconds, "steps": 1, "rows": 1 + update.drafted, "tokens": len(update.tokens)}
        )
    return total
