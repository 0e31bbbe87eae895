"""Throughput at a fixed concurrency: as soon as one request finishes, the next is sent."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams
from dflash2.errors import ContextLengthError, notices
from dflash2.measure.bench.answers import Answer
from dflash2.measure.bench.clients import Client, Strategy
from dflash2.measure.bench.trials import warm_up


@dataclass(frozen=True)
class Throughput:
    """One client at one concurrency. The fields are stored keys."""

    concurrency: int
    contender: str  # the client's name
    requests: int
    tokens: int
    cached_tokens: int
    seconds: float
    tokens_per_second: float
    speedup: float
    tokens_per_second_each: float | None  # within one request
    equal: int
    faults: int


def measure_throughput(
    baseline: Strategy,
    others: Sequence[Client],
    conversations: Sequence[Conversation],
    params: SamplingParams,
    levels: Sequence[int],
    repeats: int = 1,
) -> Iterator[list[Throughput]]:
    """Every level answers the same first turns, and is compared with the baseline's replies at the first level."""
    clients = [baseline, *others]
    requests = [conversation for conversation in conversations if _fits(baseline, conversation)]
    if not requests:
        return
    if len(requests) < max(levels):
        notices.warning(
            "Only %d prompts can run at once, since there are no more. Give more, or raise --prompts.", len(requests)
        )
    warm_up(clients, params)
    expected = None
    order = deque(clients)
    for level in levels:
        answers: dict[Client, list[Answer]] = {client: [] for client in clients}
        seconds = dict.fromkeys(clients, 0.0)
        for _ in range(repeats):
            for client in order:
                started = time.perf_counter()
                answers[client] += client.answer_all(requests, params, level)
                seconds[client] += time.perf_counter() - started
            order.rotate(-1)
        expected = expected or answers[baseline]
        tokens = {client: sum(answer.tokens for answer in answers[client]) for client in clients}
        rates = {client: tokens[client] / seconds[client] for client in clients}
        rows = []
        for client in clients:
            differences = [
                client.compare(conversation, params, plain, answer)
                for conversation, plain, answer in zip(requests * repeats, expected, answers[client], strict=True)
            ]
            token_times = [each.decode_seconds / (each.tokens - 1) for each in answers[client] if each.tokens > 1]
            rows.append(
                Throughput(
                    concurrency=level,
                    contender=client.name,
                    requests=len(answers[client]),
                    tokens=tokens[client],
                    cached_tokens=sum(answer.cached_tokens for answer in answers[client]),
                    seconds=seconds[client],
                    tokens_per_second=rates[client],
                    speedup=rates[client] / rates[baseline],
                    tokens_per_second_each=1 / fmean(token_times) if any(token_times) else None,
                    equal=differences.count(None),
                    faults=sum(difference.kind == "fault" for difference in differences if difference),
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
