"""What a server does while idle: rounds of training, each followed by a test and perhaps a swap of weights."""

import random
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.segments import blocks_for
from dflash2.config.options import ModelOptions, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.config.training import Recipe
from dflash2.errors import DFlash2Error, first_line, notices
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.model import LoadedModel
from dflash2.speculation.acceptance import Transcript, chain_acceptance
from dflash2.speculation.drafter.network import feeds_cache
from dflash2.train.blocks import draw_anchors
from dflash2.train.idle import rehearsal
from dflash2.train.idle.buffer import SampleBuffer
from dflash2.train.idle.folder import LearnFolder
from dflash2.train.learner import Interrupted, Learner
from dflash2.train.matmul import fastest_dtype
from dflash2.train.optimiser import rate_factor
from dflash2.train.prompts.openings import general_prompts
from dflash2.train.recorder import Recorder
from dflash2.train.student import FREQUENT_TOKENS, Student

_ROUND_STEPS = (32, 64, 96)  # the last one repeats. The first are short, since the first steps gain the most
_MIN_ROUND_STEPS = 16
_REUSE = 6  # anchors trained for each token served
_MIN_HELD_OUT = 4  # replies
_TESTED_TOKENS = 192  # of each
_TESTED_TOGETHER = 4
_MIN_GAIN = 1.01  # in acceptance length on held-out traffic
_MIN_RETAINED = 0.97  # of the acceptance length on general text before any learning
_TRIES = 2  # to pass the test, each with weights half as far from those being served
_REHEARSAL_SHARE = 0.25  # of a step's sequences
_MAX_CONTEXT = 1024  # the tokens before a sample's reply
_MAX_REPLY = 512  # a longer reply makes several samples
_TRAFFIC_SHARE = 0.3  # in the ranking of tokens for the pruned LM head

Work = Generator[None, None, None]  # it yields wherever a request may come first


class _Version(NamedTuple):
    weights: Mapping[str, Tensor]  # those that are trained
    ranking: Tensor  # the tokens, most frequent first


class _Scores(NamedTuple):
    """Acceptance lengths on held-out replies."""

    traffic: float
    general: float


class IdleLearning:
    """All its work runs on the engine's thread, except for writing the folder."""

    def __init__(self, loaded: LoadedModel, speculation: Speculation, settings: ServeSettings) -> None:
        assert settings.learn
        self._served = _learnable_drafter(loaded)
        self._loaded = loaded
        self._settings = settings
        self._files = files = self._served.files
        self._folder = LearnFolder(settings.learn)
        self._folder.claim()
        self.swaps = 0
        self._as_published = speculation.strategy == "chain"
        self._buffer = SampleBuffer(int(settings.learn_gb * 1e9), files.config.backbone.vocab_size)
        config = files.config
        target = loaded.target
        self._context = min(config.window or _MAX_CONTEXT, _MAX_CONTEXT)
        self.recorder = Recorder(target, config.taps, self._buffer.add, self._context, _MAX_REPLY)
        self._recipe = recipe = Recipe.default(
            config.backbone.hidden_size, config.target_width, on_cpu=target.device.type == "cpu", start="other traffic"
        )
        self._rehearsed = round(recipe.step_sequences * _REHEARSAL_SHARE)
        self._anchors_a_step = (recipe.step_sequences - self._rehearsed) * recipe.sequence_anchors
        unscaled = torch.ones((len(config.taps) + 1) * config.target_width)
        student = Student(loaded, dict(files.fields.values), unscaled, files, matmul_dtype=fastest_dtype(target.device))
        effort = "none" if loaded.files.drafter_trained_without_thinking else None
        self._trained_for = replace(student.trained_for, reasoning_effort=effort)
        self._learner = Learner(student, target, recipe, _is_frozen)
        self._rng = random.Random(0)
        self._generator = torch.Generator().manual_seed(0)
        self._tested = LoadedDrafter(files, loaded.target)
        self._tester = self._tested.proposer(as_published=self._as_published)
        self._prior = _zipf_frequencies(files.frequent_tokens(), files.config.backbone.vocab_size)
        self._stored = {name: _as_stored(weight) for name, weight in self._learner.parameters.items()}
        trained = {name: self._stored[name] for name in self._learner.trained}
        self._version = _Version(trained, self._prior.argsort(descending=True, stable=True))
        self._trained_anchors = 0
        self._interrupted: Callable[[], bool] = bool
        self._waiting = False  # for more traffic
        self._work = self._learn()
        self._writer = ThreadPoolExecutor(1)
        if not self._folder.has_drafter:
            self._save()

    def peak_bytes(self) -> int:
        """The samples and cached hidden states, training, four copies of the weights, and the general replies."""
        target = self._loaded.target
        config = self._files.config
        sample_tokens = self._context + _MAX_REPLY
        general_tokens = 2 * rehearsal.REPLY_TOKENS
        rows = self._settings.max_idle * sample_tokens + len(general_prompts()) * general_tokens
        samples = self._settings.learn_gb * 1e9 + rows * (len(config.taps) + 1) * config.target_width * 2
        if target.device.type == "cuda":  # the samples stay on the host
            samples = 0
        copies = 4 * sum(weight.nbytes for weight in self._stored.values())
        request = blocks_for(general_tokens) * target.storage.block_bytes + target.state_bytes(general_tokens)
        return int(samples + self._learner.peak_bytes(sample_tokens) + copies + rehearsal.BATCH_REQUESTS * request)

    def run(self, interrupted: Callable[[], bool]) -> None:
        """Learn until `interrupted`, or until the traffic so far has been used up. The next call goes on from there."""
        self._interrupted = interrupted
        if interrupted():
            return
        try:
            for _ in self._work:
                if self._waiting or interrupted():
                    return
        except Exception as error:
            notices.warning("Learning has stopped (%s: %s). Serving goes on.", type(error).__name__, first_line(error))

    def close(self) -> None:
        self._work.close()
        self._writer.shutdown()
        self._folder.release()

    def _learn(self) -> Work:
        yield from self._wait_for_traffic()
        general = yield from rehearsal.rehearse(self._loaded, self._files.config)
        for steps in chain(_ROUND_STEPS, repeat(_ROUND_STEPS[-1])):
            yield from self._train(general, min(steps, self._steps_due()))
            yield from self._swap_if_better(general)
            yield from self._wait_for_traffic()

    def _wait_for_traffic(self) -> Work:
        self._waiting = True
        while self._steps_due() < _MIN_ROUND_STEPS or len(self._buffer.held_out) < _MIN_HELD_OUT:
            yield
        self._waiting = False

    def _steps_due(self) -> int:
        """The steps that the traffic so far calls for. Anchors that have left the buffer count as trained."""
        buffer = self._buffer
        buffered = sum(sample.anchors for sample in buffer.training)
        self._trained_anchors = max(self._trained_anchors, _REUSE * (buffer.added_anchors - buffered))
        return (_REUSE * buffer.added_anchors - self._trained_anchors) // self._anchors_a_step

    def _train(self, general: rehearsal.Rehearsal, steps: int) -> Work:
        frequencies = self._frequencies()
        step = 0
        while step < steps and self._buffer.training:
            with suppress(Interrupted):
                anchors = self._recipe.sequence_anchors
                traffic = self._recipe.step_sequences - self._rehearsed
                anchored = draw_anchors(self._buffer.training, traffic, anchors, self._rng)
                anchored += draw_anchors(general.training, self._rehearsed, anchors, self._rng)
                factor = rate_factor(step, step / steps)
                self._learner.step(anchored, frequencies, self._generator, factor, interrupted=self._interrupted)
                self._trained_anchors += self._anchors_a_step
                step += 1
            yield

    def _swap_if_better(self, general: rehearsal.Rehearsal) -> Work:
        held_out = list(self._buffer.held_out)
        before = yield from self._test(self._version, held_out, general.held_out)
        for _ in range(_TRIES):
            weights = {}
            for name, weight in self._learner.trained.items():
                weights[name] = _as_stored(weight)
                yield
            version = _Version(weights, self._frequencies().argsort(descending=True, stable=True))
            after = yield from self._test(version, held_out, general.held_out)
            retained = self._folder.retained * after.general / before.general
            if after.traffic >= _MIN_GAIN * before.traffic and retained >= _MIN_RETAINED:
                yield from self._swap(version, retained)
                notices.warning(
                    "The drafter has learned: %.2f tokens a pass on held-out traffic, up from %.2f. On general text "
                    "it has %.0f%% of its first acceptance.",
                    after.traffic,
                    before.traffic,
                    100 * retained,
                )
                return
            for name, weight in self._learner.trained.items():  # go half the way back to the weights being served
                weight.data.lerp_(self._version.weights[name].to(weight), 0.5)
                yield

    def _swap(self, version: _Version, retained: float) -> Work:
        """A request that comes in the middle gets drafts from a mix of two close versions."""
        self._version = version
        self._stored = self._stored | dict(version.weights)
        self._folder.retained = retained
        self._writer.submit(self._save).add_done_callback(_note_failure)
        yield from self._served.overwrite(*version, as_published=self._as_published)
        self.swaps += 1

    def _test(
        self, version: _Version, traffic: Sequence[Transcript], general: Sequence[Transcript]
    ) -> Generator[None, None, _Scores]:
        yield from self._tested.overwrite(*version, as_published=self._as_published)
        return _Scores((yield from self._acceptance(traffic)), (yield from self._acceptance(general)))

    def _acceptance(self, replies: Sequence[Transcript]) -> Generator[None, None, float]:
        """The acceptance length of the drafter under test, which runs as in decoding."""
        replies = [replace(reply, tokens=reply.tokens[: reply.reply_start + _TESTED_TOKENS]) for reply in replies]
        for latest in chain_acceptance(self._tester, replies, _TESTED_TOGETHER):
            acceptance = latest
            yield
        return acceptance

    def _frequencies(self) -> Tensor:
        counts = self._buffer.token_counts
        return self._prior.lerp(counts / counts.sum(), _TRAFFIC_SHARE)

    def _save(self) -> None:
        frequent = self._version.ranking[:FREQUENT_TOKENS]
        self._folder.save(self._files.fields.values, self._stored, frequent, self._trained_for)


def with_learned_drafter(options: ModelOptions, folder: Path) -> ModelOptions:
    if not LearnFolder(folder).has_drafter:
        return options
    notices.warning("Going on from the drafter in %s. To start afresh, delete that folder.", folder)
    return replace(options, draft=folder)


def _is_frozen(name: str) -> bool:
    """The weights that make the drafter's KV cache stay as they are, so that every cached prefix stays valid.

    So does a carried drafter's `head_projection`, of which the pruned LM head is made.
    """
    return feeds_cache(name) or name.startswith("head_projection")


def _as_stored(weight: Tensor) -> Tensor:
    return weight.detach().to("cpu", torch.bfloat16)


def _learnable_drafter(loaded: LoadedModel) -> LoadedDrafter:
    drafter = loaded.drafter
    if not drafter:
        raise DFlash2Error(
            "--learn needs a drafter, and a strategy that runs it. Name one with --draft; `dflash2 train` makes one."
        )
    drafter.files.require_trainable("trained further", "Leave out --learn.")
    if drafter.files.checkpoint.is_gguf or drafter.files.reduced_vocabulary:
        raise DFlash2Error(
            "--learn cannot update a drafter from a GGUF file, or one with a `draft_vocab_size`. Name its safetensors "
            "folder with --draft, or convert it with `dflash2 train --init`."
        )
    return drafter


def _zipf_frequencies(listed: Tensor | None, vocab_size: int) -> Tensor:
    """[vocab], by Zipf's law: the `listed` tokens rank first, and the others by id."""
    ranks = torch.arange(vocab_size).float()
    if listed is not None:
        ranks += len(listed)
        ranks[listed] = torch.arange(len(listed)).float()
    return (1 / (1 + ranks)) / (1 / (1 + ranks)).sum()


def _note_failure(saving: Future[None]) -> None:
    if error := saving.exception():
        notices.warning("The new weights are in use, but not saved. %s", error)
