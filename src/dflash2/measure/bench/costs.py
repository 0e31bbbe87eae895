"""The latency of a decode step by its number of tokens, and of prefill by the prompt's length. Python is included."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from dflash2.backends.base import Peaks
from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import Draft, Proposer, Request, Target
from dflash2.engine.engine import Engine
from dflash2.util.system import resident_bytes
from dflash2.weights.packed import PackedMatrix

WIDTHS = (1, 2, 4, 6, 8, 12, 16, 32)
PROMPT_LENGTHS = (512, 800, 2000, 8000)
CONTEXT = 256  # tokens in the KV cache when a pass is timed
_ROUNDS = 8  # through all widths in one request; few, so that the context stays about the same


@dataclass(frozen=True)
class PassCost:
    tokens: int
    seconds: float
    relative: float  # to a one-token pass
    limit: float | None = None  # the seconds that the machine needs at least, for quantised weights on the CPU


@dataclass(frozen=True)
class PrefillCost:
    tokens: int
    seconds: float
    added_bytes: int | None  # the growth in resident memory, which is mostly KV cache


class _FixedWidthProposer(Proposer):
    """Proposes `width - 1` arbitrary tokens, which cost as much to verify as any others."""

    width = 1

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft.chain(request.tokens[: self.width - 1]) for request in requests]


def pass_costs(
    target: Target, requests: int = 8, *, widths: Sequence[int] = WIDTHS, context: int = CONTEXT, rounds: int = _ROUNDS
) -> list[PassCost]:
    """Median step times. The `widths`, which must include 1, take `rounds` turns within each request."""
    proposer = _FixedWidthProposer()
    engine = Engine(target, proposer)
    times: dict[int, list[float]] = {width: [] for width in widths}
    weights, size = _quantised_work(target)
    meter = target.ops.peak_meter(size) if size else None
    peaks = []
    for _ in range(requests):
        request = engine.submit(dummy_prompt(target, min(context, target.context_length // 2)), SamplingParams())
        while not engine.step():
            pass
        for proposer.width in list(widths) * rounds:
            if meter and proposer.width == 1:
                peaks.append(meter())
            started = time.perf_counter()
            if engine.step():
                times[proposer.width].append(time.perf_counter() - started)
        engine.cancel(request)
    medians = {width: median(seconds) for width, seconds in times.items()}
    peak = Peaks(*map(median, zip(*peaks, strict=True))) if peaks else None
    limits = {
        width: peak and max(size / peak.bytes_read, width * weights / peak.int8_multiply_adds) for width in widths
    }
    return [PassCost(width, seconds, seconds / medians[1], limits[width]) for width, seconds in medians.items()]


def _quantised_work(target: Target) -> tuple[int, int]:
    """The weights that each row of a pass is multiplied by, and their bytes. Zeros, unless dense and quantised."""
    embedding, head = target.embedding_and_head()
    only_looked_up: object = None if embedding is head else embedding
    multiplied = (each for each in target.model.modules() if each is not only_looked_up)
    matrices = [weight for each in multiplied if isinstance(weight := getattr(each, "weight", None), PackedMatrix)]
    if target.sparsity.share or not any(matrix.format for matrix in matrices):
        return 0, 0
    return sum(math.prod(matrix.shape) for matrix in matrices), sum(matrix.nbytes for matrix in matrices)


def prefill_costs(target: Target, lengths: Sequence[int] = PROMPT_LENGTHS) -> list[PrefillCost]:
    engine = Engine(target, None)
    costs = []
    before = resident_bytes()  # once, since each prompt reuses the blocks of the shorter one before it
    for length in (length for length in lengths if length < target.context_length - 1):
        started = time.perf_counter()
        request = engine.submit(dummy_prompt(target, length), SamplingParams())
        while not engine.step():
            pass
        seconds = time.perf_counter() - started
        after = resident_bytes()
        costs.append(PrefillCost(length, seconds, after - before if after and before else None))
        engine.cancel(request)
    return costs


def dummy_prompt(target: Target, length: int) -> list[int]:
    return [(1000 + 37 * i) % target.vocab_size for i in range(length)]
