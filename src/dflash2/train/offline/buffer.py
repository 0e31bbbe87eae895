"""A bounded buffer of the latest rounds of rollouts. They are kept on disk too, for a run that is killed."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.training import Recipe
from dflash2.errors import notices
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.replies import load_replies, save_replies
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.prompts.data import Prompts
from dflash2.train.prompts.openings import Opening, Openings
from dflash2.train.recorder import Sample

_DISK_BYTES_A_SECOND = 2e8  # replies that are generated faster than this, as on a GPU, are not worth saving


class Round(NamedTuple):
    samples: list[Sample]
    skipped: Counter[str]  # the prompts that gave no sample, by reason
    seconds: float  # that generating it took


class RolloutBuffer:
    """A round's prompts and sampling seed follow from its number, so one that `folder` lacks is generated again.

    `save_due` is asked between passes. If it is true, the round is saved as it stands.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        prompts: Prompts | Openings,
        recipe: Recipe,
        group: ProcessGroup,
        budget: Budget,
        seed: str,
        folder: Path,
        save_due: Callable[[], bool],
    ) -> None:
        self._rollouts = rollouts
        self._prompts = prompts
        self._recipe = recipe
        self._group = group
        self._budget = budget
        self._seed = seed
        self._folder = folder
        self._save_due = save_due
        self.rounds: deque[list[Sample]] = deque()

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.rounds for sample in samples]

    def held_out(self, share: float) -> Round:
        """Here and below, generating may take that `share` of a time budget."""
        return self._saved_or_generated(self._folder / "held-out.safetensors", self._prompts.held_out, None, share)

    def round(self, number: int, share: float) -> Round:
        count = self._recipe.round_prompts
        start = (number * self._group.size + self._group.rank) * count
        if isinstance(self._prompts, Prompts):
            available = len(self._prompts.training)
            if start < available < start + count or start == available:
                notices.warning("The %d prompts begin to repeat. More would train a better drafter.", available)
        sampling_seed = random.Random(f"{self._seed} {start}").getrandbits(62)
        prompts = self._prompts.take(start, count, self._seed)
        return self._saved_or_generated(self.path(number), prompts, sampling_seed, share)

    def path(self, number: int, kind: str = "replies") -> Path:
        return self._folder / f"{number:06d}-rank-{self._group.rank}-{kind}.safetensors"

    def delete_before(self, number: int) -> None:
        for path in self._folder.glob("*-rank-*.safetensors"):
            if int(path.name.partition("-")[0]) < number:
                path.unlink(missing_ok=True)

    def add(self, samples: list[Sample]) -> None:
        """If a round gave no samples, the one before takes its place, so that the buffer never becomes empty."""
        self.rounds.append(samples if samples or not self.rounds else self.rounds[-1])
        while len(self.rounds) > 1 and self._group.max(self._overfull())[0]:
            self.rounds.popleft()

    def channel_rms(self) -> Tensor:
        return (self._group.sum(channel_rms(self.samples).square()) / self._group.size).sqrt()

    def _saved_or_generated(
        self, path: Path, prompts: Sequence[Conversation | Opening], seed: int | None, share: float
    ) -> Round:
        budget = self._budget
        with suppress(SafetensorError, OSError, ValueError, KeyError, TypeError):
            samples, notes = load_replies(path)
            budget.resume(max(budget.elapsed(), notes["elapsed"]))
            return Round(samples, Counter(notes["skipped"]), notes["seconds"])
        started = time.monotonic()

        def save(samples: list[Sample], skipped: Counter[str]) -> None:
            seconds = time.monotonic() - started
            if 0 < sum(sample.nbytes for sample in samples) < seconds * _DISK_BYTES_A_SECOND:
                save_replies(path, samples, skipped=skipped, seconds=seconds, elapsed=budget.elapsed())

        def between_passes() -> None:
            if self._save_due():
                save(self._rollouts.so_far(), Counter())

        samples, skipped = self._rollouts.generate(prompts, seed, budget.deadline(share), between_passes)
        # A short round that is stopped is generated again, and so the run repeats an unbroken one.
        if not budget.interrupted or time.monotonic() - started > self._recipe.save_seconds / 4:
            save(samples, skipped)
        return Round(samples, skipped, time.monotonic() - started)

    def _overfull(self) -> bool:
        size = sum(sample.nbytes for sample in self.samples)
        return len(self.rounds) > self._recipe.buffer_rounds or size > self._recipe.buffer_bytes


def channel_rms(samples: Sequence[Sample]) -> Tensor:
    """[(taps + 1) * hidden]: each channel's RMS over the replies, for the features and then the final states."""
    replies = (torch.cat([each.features[each.reply_start :], each.finals], 1) for each in samples)
    squares = torch.stack([reply.float().square().sum(0) for reply in replies]).sum(0)
    return (squares / sum(each.anchors for each in samples)).sqrt()
