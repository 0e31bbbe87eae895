"""A bounded buffer of the latest rounds of replies. Nothing in it ever goes to disk."""

import random
from collections import Counter, deque
from collections.abc import Callable

import torch
from torch import Tensor

from dflash2.config.training import Recipe
from dflash2.errors import notices
from dflash2.train.data import Prompts
from dflash2.train.process_group import ProcessGroup
from dflash2.train.rollouts import Rollouts, Sample


class ReplayBuffer:
    """A round's prompts and draws follow from its number, so a resumed run can write its buffer again."""

    def __init__(self, writer: Rollouts, prompts: Prompts, recipe: Recipe, team: ProcessGroup, seed: str) -> None:
        self._writer, self._prompts, self._recipe, self._team, self._seed = writer, prompts, recipe, team, seed
        self.rounds: deque[list[Sample]] = deque()

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.rounds for sample in samples]

    def write(self, number: int, enough: Callable[[], bool]) -> tuple[list[Sample], Counter[str]]:
        count, available = self._recipe.round_prompts, len(self._prompts.training)
        start = (number * self._team.size + self._team.rank) * count
        if start < available < start + count or start == available:
            notices.warning("The %d prompts begin to repeat. More would train a better drafter.", available)
        draws = random.Random(f"{self._seed} {start}").getrandbits(62)
        return self._writer.write(self._prompts.take(start, count, self._seed), draws, enough)

    def add(self, samples: list[Sample]) -> None:
        """A round that gave nothing repeats the one before, so that the buffer never runs dry."""
        self.rounds.append(samples if samples or not self.rounds else self.rounds[-1])
        while len(self.rounds) > 1 and self._team.largest(self._overfull())[0]:
            self.rounds.popleft()

    def channel_sizes(self) -> Tensor:
        """The root mean square, over replies, of each channel of the features and then of the final states."""
        replies = [torch.cat([each.features[each.reply_start :], each.finals], 1) for each in self.samples]
        squares = torch.stack([reply.float().square().sum(0) for reply in replies]).sum(0)
        return (self._team.sum(squares / sum(map(len, replies))) / self._team.size).sqrt()

    def _overfull(self) -> bool:
        size = sum(sample.features.nbytes + sample.finals.nbytes for sample in self.samples)
        return len(self.rounds) > self._recipe.buffer_rounds or size > self._recipe.buffer_bytes
