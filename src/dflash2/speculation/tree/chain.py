"""The drafter's top path alone. It takes a tree's place where building one would keep a GPU waiting too long."""

from collections.abc import Sequence
from dataclasses import dataclass

from dflash2.engine.contracts import Draft, common_length

_DECAY = 0.97  # of the counts, with each pass


@dataclass
class AcceptanceRate:
    """How often a token of the top path has lately been right, given that those before it were."""

    accepted: float = 4
    rejected: float = 1

    @property
    def value(self) -> float:
        return self.accepted / (self.accepted + self.rejected)

    def learn(self, path: Sequence[int], generated: Sequence[int]) -> None:
        matched = common_length(path, generated)
        self.accepted = _DECAY * self.accepted + matched
        self.rejected = _DECAY * self.rejected + (matched < min(len(path), len(generated)))


class Chain:
    """It answers as a `Tree` does. `start` is the position of its first token."""

    def __init__(self, start: int, path: Sequence[int], rate: AcceptanceRate) -> None:
        self.start = start
        self.probabilities = [rate.value ** (depth + 1) for depth in range(len(path))]
        self._path = path
        self._rate = rate

    def draft(self, count: int) -> Draft:
        return Draft(self._path[:count], range(-1, count - 1), self._path)

    def added_by_source(self, count: int) -> list[float]:
        return self.probabilities[:count]

    def learn(self, generated: Sequence[int]) -> float:
        self._rate.learn(self._path, generated)
        return (generated[0] == self._path[0]) - self.probabilities[0] if generated else 0
