"""A race's figures, by the DFlash authors' protocol: each request has equal weight unless a figure is pooled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from dflash2.bench.trials import Trial

ALL = "all"


@dataclass(frozen=True)
class Row:
    """One contender on one set. A figure is None where no request could give it. See docs/benchmarks.md."""

    dataset: str
    contender: str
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
    """A row for each set and contender; with several sets, also one for all of them."""
    groups = {
        name: [trial for trial in trials if trial.dataset == name] for name in dict.fromkeys(h.dataset for h in trials)
    }
    if len(groups) > 1:
        groups[ALL] = list(trials)
    return [_row(dataset, name, group) for dataset, group in groups.items() for name in group[0].answers]


def _row(dataset: str, name: str, trials: list[Trial]) -> Row:
    baseline = next(iter(trials[0].answers))
    answers = [trial.answers[name] for trial in trials]
    sound = [trial for trial in trials if not trial.answers[name].loops and not trial.answers[baseline].loops]
    # The first token comes from prefill, and belongs to no pass.
    counts = [(answer.tokens - 1, answer.passes) for answer in answers if answer.passes]
    return Row(
        dataset=dataset,
        contender=name,
        requests=len(answers),
        tokens=sum(answer.tokens for answer in answers),
        tokens_per_second=_ratio(1, _token_time(trials, name)),
        speedup=_ratio(_token_time(trials, baseline), _token_time(trials, name)),
        speedup_without_loops=_ratio(_token_time(sound, baseline), _token_time(sound, name)),
        acceptance_length=_mean(tokens / passes for tokens, passes in counts),
        acceptance_length_pooled=_ratio(sum(tokens for tokens, _ in counts), sum(passes for _, passes in counts)),
        time_to_first_token=fmean(answer.time_to_first_token for answer in answers),
        total_seconds=_whole_wait(trials, name),
        total_speedup=_ratio(_whole_wait(trials, baseline), _whole_wait(trials, name)),
        equal=sum(answer.difference is None for answer in answers),
        looping=sum(answer.loops for answer in answers),
    )


def _token_time(trials: list[Trial], name: str) -> float | None:
    answers = (trial.answers[name] for trial in trials)
    return _mean(answer.decode_seconds / (answer.tokens - 1) for answer in answers if answer.tokens > 1)


def _whole_wait(trials: list[Trial], name: str) -> float:
    return sum(trial.answers[name].time_to_first_token + trial.answers[name].decode_seconds for trial in trials)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None
