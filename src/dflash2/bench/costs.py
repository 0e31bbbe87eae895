"""What a pass costs by its width, and a prompt by its length, end to end through the engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from dflash2.config.options import SamplingParams
from dflash2.core import Draft, Request, Target
from dflash2.engine.engine import Engine
from dflash2.speculation.null import NullProposer
from dflash2.system import resident_bytes

WIDTHS = (1, 2, 4, 6, 8, 12, 16)
PROMPT_LENGTHS = (512, 800, 2000, 8000)
CONTEXT = 256
_ROUNDS = 8  # short replies, so that the context stays about the same


@dataclass(frozen=True)
class PassCost:
    tokens: int
    seconds: float
    relative: float  # to a one-token pass


@dataclass(frozen=True)
class PrefillCost:
    tokens: int
    seconds: float
    added_bytes: int | None  # resident memory once it is read, above that before


class _Padding(NullProposer):
    """Proposes `width - 1` tokens that cost what any draft costs."""

    width = 1

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft.chain(request.tokens[: self.width - 1]) for request in requests]


def pass_costs(target: Target, requests: int = 8) -> list[PassCost]:
    """Median step times. Widths take turns within each request."""
    padding = _Padding()
    engine = Engine(target, padding)
    times: dict[int, list[float]] = {width: [] for width in WIDTHS}
    for _ in range(requests):
        request = engine.submit(_text(target, min(CONTEXT, target.context_length // 2)), SamplingParams())
        while not engine.step():
            pass
        for padding.width in WIDTHS * _ROUNDS:
            started = time.perf_counter()
            if engine.step():
                times[padding.width].append(time.perf_counter() - started)
        engine.cancel(request)
    return [PassCost(width, median(own), median(own) / median(times[1])) for width, own in times.items()]


def prefill_costs(target: Target) -> list[PrefillCost]:
    engine, costs = Engine(target, None), []
    for length in (length for length in PROMPT_LENGTHS if length < target.context_length - 1):
        before, started = resident_bytes(), time.perf_counter()
        request = engine.submit(_text(target, length), SamplingParams())
        while not engine.step():
            pass
        seconds, after = time.perf_counter() - started, resident_bytes()
        costs.append(PrefillCost(length, seconds, after - before if after and before else None))
        engine.cancel(request)
    return costs


def _text(target: Target, length: int) -> list[int]:
    return [(1000 + 37 * i) % target.vocab_size for i in range(length)]
