"""A useless drafter still gives correct text, so the engine has to say that it is useless."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dflash2.engine.contracts import common_length
from dflash2.errors import notices

_MIN_PASSES = 64
_MIN_ACCEPTANCE_LENGTH = 1.1

acceptance_notices = notices.getChild("acceptance")


class AcceptanceMonitor:
    """Warns once if the drafter's top paths have so far yielded about one token a pass."""

    def __init__(self) -> None:
        self._passes: Counter[int] = Counter()  # by the number of draft tokens accepted
        self._seen: set[tuple[int, ...]] = set()
        self._warned = False

    def record(self, drafted: Sequence[int], generated: Sequence[int]) -> None:
        # Count a repeated pass once, so that one short reply, requested many times, cannot trigger the warning.
        if len(self._seen) < _MIN_PASSES:
            if (case := (*drafted, *generated)) in self._seen:
                return
            self._seen.add(case)
        self._passes[common_length(drafted, generated)] += 1
        total = self._passes.total()
        if self._warned or total < _MIN_PASSES:
            return
        length = 1 + sum(accepted * count for accepted, count in self._passes.items()) / total
        if length < _MIN_ACCEPTANCE_LENGTH:
            self._warned = True
            reached = [sum(n for accepted, n in self._passes.items() if accepted >= at) for at in (1, 2, 3)]
            acceptance_notices.warning(
                "The drafter yields only %.2f tokens a pass over %d passes (accepted by position: %s). Likely "
                "causes: it was trained for another model, its target_layer_ids are off by one, the text is unlike "
                "its training data, or the temperature is high; `dflash2 analyze` tells which. The output is "
                "unaffected, and strategy auto runs such a drafter only now and then.",
                length,
                total,
                ", ".join(f"{at}: {count / total:.0%}" for at, count in enumerate(reached, 1)),
            )


@contextmanager
def without_acceptance_notices() -> Iterator[None]:
    """For a command that reports acceptance itself, and whose findings the monitor's guesses might contradict."""
    before, acceptance_notices.disabled = acceptance_notices.disabled, True
    try:
        yield
    finally:
        acceptance_notices.disabled = before
