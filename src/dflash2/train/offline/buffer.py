"""A bounded buffer of the latest rounds of rollouts. Nothing in it ever goes to disk."""

import random
from collections import Counter, deque
from collections.abc import Callable

import torch
from torch import Tensor

from dflash2.config.training import Recipe
from dflash2.errors import notices
from dflash2.train.offline.data import Prompts
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.recorder import Sample


class RolloutBuffer:
    """A round's prompts and sampling seed follow from its number, so a resumed run can regenerate the buffer."""

    def __init__(self, rollouts: Rollouts, prompts: Prompts, recipe: Recipe, group: ProcessGroup, seed: str) -> None:
        self._rollouts = rollouts
        self._prompts = prompts
        self._recipe = recipe
        self._group = group
        self._seed = seed
        self.rounds: deque[list[Sample]] = deque()

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.rounds for sample in samples]

    def generate(self, number: int, deadline: Callable[[], bool]) -> tuple[list[Sample], Counter[str]]:
        count = self._recipe.round_prompts
        available = len(self._prompts.training)
        start = (number * self._group.size + self._group.rank) * count
        if start < available < start + count or start == available:
            notices.warning("The %d prompts begin to repeat. More would train a better drafter.", available)
        sampling_seed = random.Random(f"{self._seed} {start}").getrandbits(62)
        return self._rollouts.generate(self._prompts.take(start, count, self._seed), sampling_seed, deadline)

    def add(self, samples: list[Sample]) -> None:
        """If a round gave no samples, the one before takes its place, so that the buffer never becomes empty."""
        self.rounds.append(samples if samples or not self.rounds else self.rounds[-1])
        while len(self.rounds) > 1 and self._group.max(self._overfull())[0]:
            self.rounds.popleft()

    def channel_rms(self) -> Tensor:
        """[(taps + 1) * hidden]: each channel's RMS over the replies, for the features and then the final states."""
        replies = [torch.cat([each.features[each.reply_start :], each.finals], 1) for each in self.samples]
        squares = torch.stack([reply.float().square().sum(0) for reply in replies]).sum(0)
        return (self._group.sum(squares / sum(map(len, replies))) / self._group.size).sqrt()

    def _overfull(self) -> bool:
        size = sum(sample.nbytes for sample in self.samples)
        return len(self.rounds) > self._recipe.buffer_rounds or size > self._recipe.buffer_bytes
