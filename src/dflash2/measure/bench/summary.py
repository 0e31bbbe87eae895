"""A benchmark's figures, by the DFlash authors' protocol: each request has equal weight unless a figure is pooled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash2.measure.bench.trials import Trial
from dflash2.speculation.acceptance import acceptance_length

ALL = "all"


@dataclass(frozen=True)
class Row:
    """One client on one dataset. A figure is None where no request could give it. The fields are stored keys."""

    dataset: str
    contender: str  # the client's name
    requests: int
    tokens: int
    tokens_per_second: float | None
    speedup: float | None
    speedup_without_loops: float | None
    acceptance_length: float | None
    acceptance_length_pooled: float | None
    time_to_first_token: float
    total_seconds: float
    total_speedup: float | None
    equal: int
    looping: int


def summarise(trials: Sequence[Trial]) -> list[Row]:
    """A row for each dataset and client. With several datasets, each client also gets a row for all of them."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.dataset, []).append(trial)
    if len(groups) > 1:
        groups[ALL] = list(trials)
    return [_row(dataset, client, group) for dataset, group in groups.items() for client in group[0].answers]


def _row(dataset: str, client: str, trials: list[Trial]) -> Row:
    baseline = next(iter(trials[0].answers))
    answers = [trial.answers[client] for trial in trials]
    loop_free = [trial for trial in trials if not trial.answers[client].loops and not trial.answers[baseline].loops]
    # The first token comes from prefill, and belongs to no pass.
    counts = [(answer.tokens - 1, answer.passes) for answer in answers if answer.passes]
    return Row(
        dataset=dataset,
        contender=client,
        requests=len(answers),
        tokens=sum(answer.tokens for answer in answers),
        tokens_per_second=_ratio(1, _time_per_token(trials, client)),
        speedup=_ratio(_time_per_token(trials, baseline), _time_per_token(trials, client)),
        speedup_without_loops=_ratio(_time_per_token(loop_free, baseline), _time_per_token(loop_free, client)),
        acceptance_length=acceptance_length(counts) if counts else None,
        acceptance_length_pooled=_ratio(sum(tokens for tokens, _ in counts), sum(passes for _, passes in counts)),
        time_to_first_token=fmean(answer.time_to_first_token for answer in answers),
        total_seconds=_total_latency(trials, client),
        total_speedup=_ratio(_total_latency(trials, baseline), _total_latency(trials, client)),
        equal=sum(answer.difference is None for answer in answers),
        looping=sum(answer.loops for answer in answers),
    )


def _time_per_token(trials: list[Trial], client: str) -> float | None:
    """The mean time per output token (TPOT), in seconds."""
    answers = (trial.answers[client] for trial in trials)
    return _mean(answer.decode_seconds / (answer.tokens - 1) for answer in answers if answer.tokens > 1)


def _total_latency(trials: list[Trial], client: str) -> float:
    return sum(trial.answers[client].time_to_first_token + trial.answers[client].decode_seconds for trial in trials)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
