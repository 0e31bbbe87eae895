"""The training loop: rounds of rollouts and optimiser steps, until the budget is spent."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.training import Recipe, TrainSettings
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model import LoadedModel
from dflash2.loader.ngram_file import SLOTS, write_ngrams
from dflash2.loader.plan import resolve
from dflash2.loader.trained import COMPACT_FOLDER
from dflash2.speculation.acceptance import chain_acceptance
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.heads.base import Head
from dflash2.speculation.lookup.successors import Successors
from dflash2.train.blocks import draw_anchors
from dflash2.train.carry.fit import Carry, Contexts
from dflash2.train.default_config import default_config, stored_heads
from dflash2.train.learner import Learner
from dflash2.train.loss import micro_batch_size
from dflash2.train.matmul import fastest_dtype
from dflash2.train.offline.budget import Budget
from dflash2.train.offline.buffer import RolloutBuffer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.replies import saved_contexts
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.offline.store import RunFolder, State, write_metrics
from dflash2.train.optimiser import rate_factor
from dflash2.train.portable import check_portable, write_portable
from dflash2.train.prompts.data import Prompts, read_data
from dflash2.train.prompts.openings import Openings
from dflash2.train.recorder import Sample
from dflash2.train.student import Student
from dflash2.util.fields import Fields
from dflash2.util.system import memory_limit, resident_bytes

USEFUL_ACCEPTANCE = 1.15  # a drafter with a lower acceptance length does not pay for its time
_MOST_BAD_STEPS_IN_A_ROW = 5
# The largest shares of a time budget for generating the held-out replies, for one round's rollouts, and for evaluation.
_HELD_OUT_SHARE = 0.05
_ROUND_SHARE = 0.12
_EVALUATION_SHARE = 0.04
_FIT_SHARE = 0.35  # after which no round begins for the regression that carries a drafter over
_FIT_TOKENS_PER_INPUT = 16  # of `fc`
_STOPPED_EARLY = "Stopped before the first step. Repeat the command to go on from the replies so far."


@dataclass(frozen=True)
class Outcome:
    state: State
    recipe: Recipe
    config: DrafterConfig
    parameters: int
    held_out: list[Conversation]  # without those that were skipped
    acceptance: dict[str, float]  # "before", "after", perhaps "without selector" and "portable". Empty if untrained
    held_out_tokens: int  # in the replies that `acceptance` was measured on, which a time budget may cut short
    drafter: Path = Path()  # its folder
    replaces: bool = False  # whether it began as a drafter that this model could use as it was
    chats: bool = True  # whether the model has a chat template

    @property
    def improved(self) -> bool:
        """Whether it is of more use than what the model had, by more than the noise of so few held-out tokens."""
        before, after = (self.acceptance.get(when, 1) for when in ("before", "after"))
        noise = 1 / math.sqrt(max(self.held_out_tokens, 1))
        return after > (before * (1 + noise) if self.replaces else USEFUL_ACCEPTANCE)


class Trainer:
    """`report` is called with each line of progress. `overrides` replace fields of the default recipe."""

    def __init__(
        self,
        settings: TrainSettings,
        folder: RunFolder,
        group: ProcessGroup,
        budget: Budget,
        report: Callable[[str], None],
        rollouts_class: type[Rollouts] = Rollouts,
        **overrides: Any,
    ) -> None:
        self._folder = folder
        self._group = group
        self._budget = budget
        self._report = report
        self._drafter_path = folder.path / COMPACT_FOLDER if settings.portable else folder.path
        conversations = read_data(settings.data, settings.field)
        self._carry = carry = Carry.of(settings)
        draft = None if carry else settings.init
        self._loaded = loaded = LoadedModel(resolve(replace(settings, draft=draft), drafting=bool(draft)))
        self._initial = initial = carry.files if carry else loaded.files.drafter_files
        self._config = default_config(loaded, settings.shape, initial)
        if folder.stored("model") and not initial:  # the run is being resumed
            self._config |= stored_heads(self._drafter_path)
        if carry:
            self._config = carry.config(self._config, loaded, settings.shape.taps)
        self._parsed = parsed = DrafterConfig.parse(Fields(self._config, "The drafter's sizes"))
        if settings.portable:
            check_portable(parsed)
        on_cpu = loaded.target.device.type == "cpu"
        widths = parsed.backbone.hidden_size, parsed.target_width
        start = "another model" if carry else "this model" if initial else "nothing"
        recipe = Recipe.default(*widths, on_cpu=on_cpu, start=start)
        if folder.stored("model"):  # the defaults may have changed since the run began
            recipe = replace(recipe, **{name: folder.stored(name) or value for name, value in asdict(recipe).items()})
        chosen = {name: value for name in ("learning_rate", "reuse") if (value := getattr(settings, name))}
        self._recipe = recipe = replace(recipe, **chosen | overrides)
        max_length = settings.max_length or folder.stored("max_length") or loaded.context_length
        self._settings = settings = replace(settings, max_length=max_length)
        self._rollouts = rollouts_class(loaded, parsed.taps, settings, recipe.batch_requests, parsed.window)
        self._prompts: Prompts | Openings
        if settings.data:
            self._prompts = Prompts(conversations, recipe.held_out)
        else:
            varies = self._rollouts.can_reason and not settings.reasoning_effort
            self._prompts = Openings(recipe.held_out, chat=bool(loaded.tokenizer.template), thinking_varies=varies)
        identity = {
            "data fingerprint": self._prompts.fingerprint if isinstance(self._prompts, Prompts) else None,
            "model fingerprint": loaded.files.checkpoint.fingerprint(),
            "processes": group.size,
        }
        if group.is_main:  # a run may resume with another micro-batch size
            folder.claim(asdict(replace(settings, micro_batch=None, threads=None)) | asdict(recipe) | identity)
            self._drafter_path.mkdir(exist_ok=True)
        group.barrier()  # nobody reads the folder before rank 0 has claimed it

        # The initial drafter is part of the seed, so that a run with --init does not repeat its predecessor's prompts.
        self._seed = f"{settings.seed} {initial.fingerprint() if initial else ''}"
        self._buffer = RolloutBuffer(
            self._rollouts, self._prompts, recipe, group, budget, self._seed, folder.replies, self._save_if_due
        )
        self._state = State()
        self._token_counts = torch.zeros(parsed.backbone.vocab_size, dtype=torch.int64)
        self._held_out: list[Sample] = []
        self._losses: list[list[float]] = []
        self._bad_in_a_row = 0
        self._started = False  # whether there is a drafter yet
        self._saved_at = self._evaluate_at = 0.0
        self._needed_from = 0  # the first round that the checkpoint before the latest needs

    def run(self) -> Outcome | None:
        """Train to the end of the budget. Only rank 0 gets the outcome.

        Ctrl-C or SIGTERM raises `KeyboardInterrupt`, once whatever was learned is saved.
        """
        with self._budget.catching_signals():
            self._start()
            self._train()
            if self._settings.minutes and not (self._state.step or self._settings.init or self._budget.interrupted):
                raise DFlash2Error(
                    f"Loading the model and generating the first replies took {self._state.seconds / 60:.1f} minutes, "
                    "which left no time for a training step. Repeat the command with more --minutes."
                )
            self._save()
            self._stop_if_interrupted(f"Stopped and saved at step {self._state.step}. Repeat the command to resume.")
            self._begin("Measuring the drafter")
            return self._conclude() if self._group.is_main else None

    def _train(self) -> None:
        state = self._state
        budget = self._budget
        while True:
            shared = self._group.max(budget.elapsed(), budget.interrupted, state.evaluating_seconds, self._saved_at)
            state.seconds, interrupted, evaluating_seconds, saved_at = shared
            # The last step is followed by two evaluations and a short benchmark.
            budget.reserve = (2 + 2 * self._settings.portable) * evaluating_seconds + min(30, 0.05 * budget.seconds)
            budget.trained_tokens = state.trained_tokens
            progress = budget.progress(state.seconds)
            if interrupted or progress >= 1:
                return
            if state.seconds - saved_at >= self._recipe.save_seconds:
                self._save()
            if state.steps_due or not self._time_for_a_round():
                budget.phase = "Training"
                self._step(progress)
            else:
                self._log()
                self._generate_round()

    def _begin(self, phase: str) -> None:
        self._budget.phase = phase
        self._report(f"{self._budget.status()[0]}.")

    def _stop_if_interrupted(self, message: str) -> None:
        if self._group.max(self._budget.interrupted)[0]:
            self._report(message)
            raise KeyboardInterrupt

    def _start(self) -> None:
        """Generate the held-out replies and fill the buffer, then initialise or restore the drafter."""
        budget = self._budget
        saved = self._folder.latest()
        if isinstance(prompts := self._prompts, Prompts):
            self._report(f"{len(prompts.training):,} prompts to train on, and {len(prompts.held_out)} held out.")
        generating = "Generating replies" if self._settings.data else "Generating prompts and replies"
        if saved:
            budget.resume(saved[0].seconds)
        self._begin("Reading the saved replies" if saved else generating)
        if self._group.is_main:
            self._held_out, skipped, _ = self._buffer.held_out(_HELD_OUT_SHARE)
            if not self._held_out:
                raise _nothing_to_learn(skipped)
        self._stop_if_interrupted(_STOPPED_EARLY)

        fitted = {}
        if saved:
            self._state, tensors = saved
            self._report(f"Resuming at step {self._state.step}.")
            for number in range(self._state.rounds - self._state.buffered_rounds, self._state.rounds):
                self._buffer.add(self._buffer.round(number, _ROUND_SHARE).samples)
                self._stop_if_interrupted(_STOPPED_EARLY)
            self._token_counts = tensors.pop("counts")
            self._channel_rms = tensors.pop("sizes")
            budget.resume(self._state.seconds)
            self._saved_at = self._state.seconds
        else:
            self._generate_round()
            self._stop_if_interrupted(_STOPPED_EARLY)
            if not self._buffer.samples:
                raise _nothing_to_learn(self._state.skipped_prompts)
            if self._carry:
                fitted = self._fit(self._carry)
            self._channel_rms = self._buffer.channel_rms()
        target = self._loaded.target
        self._student = Student(
            self._loaded,
            self._config,
            self._channel_rms,
            self._initial,
            fitted,
            fastest_dtype(target.device),
            self._settings.seed,
            self._carry.shared_tokens(target.vocab_size) if self._carry else None,
        )
        self._learner = Learner(self._student, target, self._recipe)
        if saved:
            self._learner.optimiser.restore(tensors)
        self._micro_batch = self._settings.micro_batch or self._fitting_micro_batch()
        self._started = True
        if not saved:
            self._state.seconds = budget.elapsed()
            self._log()
        if fitted:
            self._save()

    def _fitting_micro_batch(self) -> int:
        device = self._loaded.target.device
        free = memory_limit(device) - (resident_bytes() if device.type == "cpu" else 0)
        free -= 2 * sum(parameter.nbytes for parameter in self._student.model.parameters())  # gradients and momentum
        context = max(len(sample.tokens) for sample in self._buffer.samples)
        return micro_batch_size(self._parsed, self._recipe, context, free)

    def _fit(self, carry: Carry) -> dict[str, torch.Tensor]:
        """Generate replies until there are enough for the regression, or it has had its share of the budget."""
        state = self._state
        enough = _FIT_TOKENS_PER_INPUT * len(self._parsed.taps) * self._parsed.target_width
        while state.written_tokens < min(enough, self._settings.tokens or enough) and (
            state.buffered_rounds == state.rounds < self._recipe.buffer_rounds
            and self._group.max(self._budget.elapsed())[0] < _FIT_SHARE * self._budget.seconds
        ):
            self._generate_round()
            self._stop_if_interrupted(_STOPPED_EARLY)
        self._report(f"Carrying the drafter over from {carry.model}, by a fit to {state.written_tokens:,} tokens.")
        self._begin("Fitting")
        samples: list[tuple[Sample, Contexts]] = []
        for number, replies in enumerate(self._buffer.rounds, state.rounds - state.buffered_rounds):
            contexts = saved_contexts(
                self._buffer.path(number, "contexts"), replies, partial(carry.contexts, self._settings)
            )
            samples += zip(replies, contexts, strict=True)
            self._stop_if_interrupted(_STOPPED_EARLY)
        return carry.fit(self._settings, self._loaded.target, self._parsed, samples, self._group.sum)

    def _time_for_a_round(self) -> bool:
        """Whether the time budget has enough left to generate another round and train on it."""
        state = self._state
        round_seconds = self._group.max(state.writing_seconds / state.rounds)[0]
        return state.seconds + 1.5 * round_seconds < self._budget.seconds - self._budget.reserve

    def _generate_round(self) -> None:
        state = self._state
        recipe = self._recipe
        self._budget.phase = "Generating replies"
        samples, skipped, seconds = self._buffer.round(state.rounds, _ROUND_SHARE)
        if self._group.max(self._budget.interrupted)[0]:
            return
        self._buffer.add(samples)
        counts = torch.zeros_like(self._token_counts)
        for sample in samples:
            counts += sample.tokens[sample.reply_start :].bincount(minlength=len(counts))
        generated = int(self._group.sum(counts).sum())
        self._token_counts += counts
        state.rounds += 1
        state.buffered_rounds = len(self._buffer.rounds)
        state.written_tokens += generated
        state.writing_seconds += seconds
        state.skipped_prompts = dict(Counter(state.skipped_prompts) + skipped)
        anchors_a_step = recipe.step_sequences * recipe.sequence_anchors * self._group.size
        state.steps_due += math.ceil(generated * recipe.reuse / anchors_a_step)

    def _step(self, progress: float) -> None:
        state = self._state
        recipe = self._recipe
        started = time.monotonic()
        rng = random.Random(f"{self._seed} step {state.step} rank {self._group.rank}")
        anchored = draw_anchors(self._buffer.samples, recipe.step_sequences, recipe.sequence_anchors, rng)
        generator = torch.Generator().manual_seed(rng.getrandbits(62))
        try:
            losses = self._learner.step(
                anchored,
                self._token_counts,
                generator,
                rate_factor(state.step, progress),
                micro_batch=self._micro_batch,
                average_gradients=self._group.average_gradients,
            )
        except torch.OutOfMemoryError:
            raise DFlash2Error(
                f"A training step ran out of memory with --micro-batch {self._micro_batch}. Repeat the command with a "
                "smaller one to resume, or start again with fewer --layers or a smaller --mlp-size."
            ) from None
        if losses:
            self._losses.append(losses)
            self._bad_in_a_row = 0
        else:
            state.bad_steps += 1
            self._bad_in_a_row += 1
            if self._bad_in_a_row == _MOST_BAD_STEPS_IN_A_ROW:
                raise DFlash2Error(
                    f"{self._bad_in_a_row} steps in a row had a loss that is not finite, so training stops. The last "
                    "checkpoint is untouched. Start again with a lower --learning-rate."
                )
        if state.steps_due:
            state.trained_tokens += (state.written_tokens - state.trained_tokens) / state.steps_due
            state.steps_due -= 1
        state.step += 1
        state.anchors += sum(len(anchors) for _, anchors in anchored) * self._group.size
        state.stepping_seconds += time.monotonic() - started

    def _save(self) -> None:
        self._write_checkpoint()
        self._group.barrier()  # if rank 0 failed to save, the others stop here and not inside a backward pass

    def _save_if_due(self) -> bool:
        """Between the passes of a round, which may take longer than the time between two checkpoints."""
        if due := self._budget.elapsed() - self._saved_at >= max(self._recipe.save_seconds, 1):
            self._write_checkpoint()
        return due

    def _write_checkpoint(self) -> None:
        state = self._state
        self._saved_at = self._budget.elapsed()
        if self._started and self._group.is_main:
            statistics = {"counts": self._token_counts, "sizes": self._channel_rms}
            self._folder.save(state, self._learner.optimiser.tensors() | statistics)
            self._student.save(self._drafter_path, self._token_counts)
            self._buffer.delete_before(self._needed_from)
            self._needed_from = state.rounds - state.buffered_rounds

    def _log(self, *, last: bool = False) -> None:
        """Record the steps since the last entry, and held-out acceptance when there is time for it."""
        state = self._state
        losses = self._losses
        self._losses = []
        if not self._group.is_main:
            return
        entry = {"step": state.step, "seconds": state.seconds, "tokens": state.written_tokens, "anchors": state.anchors}
        line = f"step {state.step}, {state.written_tokens:,} tokens"
        if losses:
            entry["loss"], entry["selector_loss"], entry["copy_loss"] = torch.tensor(losses).mean(0).tolist()
            line += f", loss {entry['loss']:.3f}"
        if last or state.seconds >= self._evaluate_at:
            started = self._budget.elapsed()
            self._student.save(self._drafter_path, self._token_counts)
            entry["acceptance"] = self._acceptance(self._drafter_path)
            state.evaluating_seconds = self._budget.elapsed() - started
            self._evaluate_at = started + state.evaluating_seconds / _EVALUATION_SHARE
            if state.step or self._settings.init:
                line += f", held-out acceptance {entry['acceptance']:.2f}"
        state.metrics.append(entry)
        write_metrics(self._folder.path, state.metrics)
        self._report(f"{self._budget.status()[0]}: {line}")

    def _acceptance(self, folder: Path, *, plain_head: bool = False) -> float:
        """Of the saved drafter, which runs as in decoding, on the held-out replies."""
        drafter = LoadedDrafter(DrafterFiles(folder), self._loaded.target)
        if plain_head:
            drafter.model.use_head(Head(drafter.model.ops, self._parsed.head))
        *_, acceptance = chain_acceptance(drafter.proposer(as_published=True), self._held_out, len(self._held_out))
        return acceptance

    def _write_ngrams(self) -> None:
        """Those of the buffer's replies, over those of the initial drafter, if that was this model's."""
        earlier = self._loaded.drafter.ngrams if self._loaded.drafter else None
        table = earlier or Successors.empty(SLOTS)
        table.add_texts(sample.tokens[sample.reply_start :].tolist() for sample in self._buffer.samples)
        write_ngrams(self._drafter_path, table)

    def _conclude(self) -> Outcome:
        state = self._state
        self._log(last=True)
        acceptance = {"before": state.metrics[0]["acceptance"], "after": state.metrics[-1]["acceptance"]}
        if self._parsed.architecture == "dflash2":
            acceptance["without selector"] = self._acceptance(self._drafter_path, plain_head=True)
        # N-grams could give a user's own data away.
        if not self._settings.data and DrafterFiles(self._drafter_path).compact:
            self._write_ngrams()
        if self._settings.portable:
            write_portable(
                self._folder.path, self._drafter_path, self._student, self._buffer.samples, self._token_counts
            )
            acceptance["portable"] = self._acceptance(self._folder.path)
        if not (state.step or self._settings.init):
            acceptance = {}
        if state.skipped_prompts:
            notices.warning("Prompts that gave nothing to learn: %s.", _listed(state.skipped_prompts))
        if state.bad_steps:
            notices.warning("%d steps were skipped because their loss was not finite.", state.bad_steps)
        parameters = sum(parameter.numel() for parameter in self._student.model.parameters())
        held_out = [each for each in self._prompts.held_out if self._rollouts.accepts(each)]
        held_out = [each._replace(follow_ups=()) for each in held_out]  # a later turn may be refused
        tokens = sum(sample.anchors for sample in self._held_out)
        replaces = bool(self._initial and not self._carry)
        measured = held_out, acceptance, tokens
        chats = bool(self._loaded.tokenizer.template)
        return Outcome(state, self._recipe, self._parsed, parameters, *measured, self._drafter_path, replaces, chats)


def _listed(skipped: Mapping[str, int]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in skipped.items())


def _nothing_to_learn(skipped: Mapping[str, int]) -> DFlash2Error:
    return DFlash2Error(
        f"There is nothing to learn from. Of the first prompts, {_listed(skipped)}. "
        "Check the data, or raise --max-length."
    )
