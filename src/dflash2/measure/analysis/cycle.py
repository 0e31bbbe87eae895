"""Where the time of one decode step goes. DFlash's authors call a step of drafting and verifying a cycle."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams, Speculation
from dflash2.engine.acceptance_monitor import without_acceptance_notices
from dflash2.loader.model import LoadedModel
from dflash2.measure.bench.trials import WARM_UP

_STRATEGIES = ("plain", "chain", "auto")
_REPLY_TOKENS = 96


@dataclass(frozen=True)
class Cycle:
    """Means over a strategy's decode steps, with times in seconds. The fields are stored keys."""

    strategy: str
    drafting: float
    target: float
    rest: float  # sampling, committing to the KV cache, detokenizing, and the loop itself
    rows: float  # tokens verified
    tokens: float  # tokens generated
    speedup: float


class _TimedStrategy:
    def __init__(self, loaded: LoadedModel, name: str) -> None:
        self._runner = loaded.runner(Speculation(name))

    def time_reply(self, conversation: Conversation, params: SamplingParams) -> Counter[str]:
        """Sums over the reply's decode steps."""
        generation = self._runner.prepare(conversation, params)
        self._runner.submit(generation)
        while not self._runner.step():  # prefill
            pass
        totals = Counter[str]()
        while not generation.finished:
            started = time.perf_counter()
            self._runner.step()
            seconds = time.perf_counter() - started
            update = generation.outputs[-1].update
            engine = self._runner.engine
            totals.update({"drafting": engine.drafting_seconds, "target": engine.target_seconds})
            totals.update({"step": seconds, "steps": 1, "rows": 1 + update.drafted, "tokens": len(update.tokens)})
        generation.result()  # raises, if it failed
        return totals


@without_acceptance_notices()
def cycles(loaded: LoadedModel, conversations: Sequence[Conversation], params: SamplingParams) -> list[Cycle]:
    """The strategies take turns on each conversation. Nothing ends a reply early, so that each has steps to time."""
    params = replace(params, max_tokens=_REPLY_TOKENS, min_tokens=0, ignore_eos=True, stop=(), stop_token_ids=())
    strategies = {name: _TimedStrategy(loaded, name) for name in _STRATEGIES}
    for strategy in strategies.values():
        strategy.time_reply(WARM_UP, params)
    totals = {name: Counter[str]() for name in strategies}
    for conversation in conversations:
        for name, strategy in strategies.items():
            totals[name].update(strategy.time_reply(conversation, params))
    plain_token_time = totals["plain"]["step"] / totals["plain"]["tokens"]
    return [
        Cycle(
            name,
            drafting=total["drafting"] / total["steps"],
            target=total["target"] / total["steps"],
            rest=(total["step"] - total["drafting"] - total["target"]) / total["steps"],
            rows=total["rows"] / total["steps"],
            tokens=total["tokens"] / total["steps"],
            speedup=plain_token_time * total["tokens"] / total["step"],
        )
        for name, total in totals.items()
    ]
