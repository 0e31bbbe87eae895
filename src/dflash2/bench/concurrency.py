"""Throughput when several clients ask at once, each sending its next request as soon as it has a reply."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash2.bench.answers import Answer
from dflash2.bench.clients import Client, Strategy
from dflash2.bench.trials import warm_up
from dflash2.config.options import SamplingParams
from dflash2.data.prompts import Conversation
from dflash2.errors import ContextLengthError, notices


@dataclass(frozen=True)
class Load:
    """One contender at one concurrency. See docs/benchmarks.md."""

    concurrency: int
    contender: str
    requests: int
    tokens: int
    cached_tokens: int
    seconds: float
    tokens_per_second: float
    speedup: float
    tokens_per_second_each: float | None
    equal: int
    faults: int


def loads(
    baseline: Strategy,
    others: Sequence[Client],
    conversations: Sequence[Conversation],
    params: SamplingParams,
    levels: Sequence[int],
    repeats: int = 1,
) -> Iterator[list[Load]]:
    """Every level answers the same first turns, and is compared with the baseline's replies at the first level."""
    contenders, asked = [baseline, *others], [each for each in conversations if _fits(baseline, each)]
    if not asked:
        return
    if len(asked) < max(levels):
        notices.warning("Only %d prompts can run at once, since there are no more. Raise --prompts.", len(asked))
    warm_up(contenders, params)
    reference, order = None, deque(contenders)
    for level in levels:
        answers: dict[Client, list[Answer]] = {contender: [] for contender in contenders}
        seconds = dict.fromkeys(contenders, 0.0)
        for _ in range(repeats):
            for contender in order:
                started = time.perf_counter()
                answers[contender] += contender.answer_all(asked, params, level)
                seconds[contender] += time.perf_counter() - started
            order.rotate(-1)
        reference = reference or answers[baseline]
        tokens = {contender: sum(answer.tokens for answer in own) for contender, own in answers.items()}
        rows = []
        for contender in contenders:
            own, rate = answers[contender], tokens[contender] / seconds[contender]
            pairs = zip(asked * repeats, reference, own, strict=True)
            found = [contender.compare(each, params, *loaded) for each, *loaded in pairs]
            gaps = [answer.decode_seconds / (answer.tokens - 1) for answer in own if answer.tokens > 1]
            rows.append(
                Load(
                    concurrency=level,
                    contender=contender.name,
                    requests=len(own),
                    tokens=tokens[contender],
                    cached_tokens=sum(answer.cached_tokens for answer in own),
                    seconds=seconds[contender],
                    tokens_per_second=rate,
                    speedup=rate * seconds[baseline] / tokens[baseline],
                    tokens_per_second_each=1 / fmean(gaps) if any(gaps) else None,
                    equal=found.count(None),
                    faults=sum(difference.kind == "fault" for difference in found if difference),
                )
            )
        yield rows


def _fits(baseline: Strategy, conversation: Conversation) -> bool:
    try:
        baseline.encode(conversation)
    except ContextLengthError as error:
        notices.warning("Skipped a prompt. %s", error)
        return False
    return True
