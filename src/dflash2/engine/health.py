"""A useless drafter still gives correct text, so somebody has to say that it is useless."""

from collections import Counter
from collections.abc import Sequence

from dflash2.core import common_length
from dflash2.errors import notices

_PASSES_TO_JUDGE = 64
_USELESS_BELOW = 1.1

acceptance_notices = notices.getChild("acceptance")


class AcceptanceWatch:
    """Warns once if a drafter's drafts have so far yielded about one token a pass."""

    def __init__(self) -> None:
        self._passes: Counter[int] = Counter()  # by the number of drafts accepted
        self._seen: set[tuple[int, ...]] = set()
        self._warned = False

    def record(self, guessed: Sequence[int], said: Sequence[int]) -> None:
        # One short reply, asked for again and again, says no more than it did the first time.
        if len(self._seen) < _PASSES_TO_JUDGE:
            if (case := (*guessed, *said)) in self._seen:
                return
            self._seen.add(case)
        self._passes[common_length(guessed, said)] += 1
        total = self._passes.total()
        if self._warned or total < _PASSES_TO_JUDGE:
            return
        length = 1 + sum(drafts * count for drafts, count in self._passes.items()) / total
        if length < _USELESS_BELOW:
            self._warned = True
            reached = [sum(n for drafts, n in self._passes.items() if drafts >= at) for at in (1, 2, 3)]
            acceptance_notices.warning(
                "The drafter yields only %.2f tokens a pass over %d passes (accepted by position: %s). Likely "
                "causes: it was trained for another model, its target_layer_ids are off by one, the text is unlike "
                "its training data, or the temperature is high; `dflash2 analyze` tells which. The output is "
                "unaffected, and strategy auto runs such a drafter only now and then.",
                length,
                total,
                ", ".join(f"{at}: {count / total:.0%}" for at, count in enumerate(reached, 1)),
            )
