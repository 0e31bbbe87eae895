"""Load what a plan says, and make runners on it."""

import logging
import math
from dataclasses import replace
from typing import Any

from dflash2.config.flags import command_line
from dflash2.config.options import ModelOptions, Speculation
from dflash2.config.training import DEFAULT_MINUTES, TrainSettings
from dflash2.engine.contracts import Proposer
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.drafter import LoadedDrafter, LoadedMtp, build_proposer
from dflash2.loader.plan import Plan, resolve
from dflash2.loader.target import load_target
from dflash2.runner.runner import Runner
from dflash2.util.system import explaining_memory_errors, trim_heap
from dflash2.util.threads import use_threads


class LoadedModel:
    """A target and its drafter, in memory. Several runners may share them, taking turns."""

    @explaining_memory_errors()
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.options = options = plan.options
        self.files = files = plan.files
        self.tokenizer = tokenizer = files.tokenizer
        self.end_tokens = files.checkpoint.end_tokens()
        if tokenizer.end_token is not None:
            self.end_tokens.add(tokenizer.end_token)
        self.end_tokens |= tokenizer.turn_end(self.end_tokens)
        # Training multiplies many rows at once, so even a small model occupies every core.
        training = isinstance(options, TrainSettings)
        use_threads(options.threads, math.inf if training else files.checkpoint.readable_weights.text_size())
        if notices.isEnabledFor(logging.INFO):
            notices.info("%s", str(plan))
        self.target = load_target(
            files.checkpoint,
            options.backend,
            plan.device,
            options.weights,
            drafter_size=plan.drafter_bytes,
            kv_cache_dtype=options.kv_cache_dtype,
        )
        if self.context_length > self.target.context_length:
            raise DFlash2Error(
                f"--context is {options.context:,}, and the model takes {self.target.context_length:,} tokens. "
                "Lower it."
            )
        trim_heap()
        self.drafter = LoadedDrafter(files.drafter_files, self.target) if files.drafter_files else None
        self.drafter_or_mtp = self.drafter or (LoadedMtp(plan.mtp, self.target) if plan.mtp else None)
        self._noted_thinking = False

    @property
    def context_length(self) -> int:
        return self.options.context or self.target.context_length

    @explaining_memory_errors()
    def runner(self, speculation: Speculation, proposer: Proposer | None = None, **options: Any) -> Runner:
        """With the proposer that a strategy calls for, unless one is given. The `options` are those of `Runner`."""
        proposer = proposer or build_proposer(speculation, self.target, self.drafter_or_mtp)
        trim_heap()
        options.setdefault("reasoning_effort", self.options.reasoning_effort)
        limits = options.get("limits") or KVLimits()
        options["limits"] = replace(limits, context=limits.context or self.options.context)
        on_reasoning = self._note_thinking if speculation.drafting else None
        return Runner(self.target, self.tokenizer, self.end_tokens, proposer, on_reasoning=on_reasoning, **options)

    def _note_thinking(self) -> None:
        if self.files.drafter_trained_without_thinking and not self._noted_thinking:
            self._noted_thinking = True
            notices.warning(
                "The drafter %s was trained with thinking off, so fewer of its draft tokens are accepted while the "
                "model reasons. The output is unaffected. Use reasoning effort none, or train a drafter with thinking.",
                self.plan.draft_name,
            )


def load_model(options: ModelOptions, speculation: Speculation) -> LoadedModel:
    """A model, with its drafter if `speculation` runs one."""
    loaded = LoadedModel(resolve(options, drafting=speculation.drafting))
    if speculation.strategy == "auto" and not loaded.drafter_or_mtp:
        given = {"--model": options.model, "--revision": options.revision, "--chat-template": options.chat_template}
        notices.warning(
            "No drafter is known for %s, so only lookup will draft. This makes one in %d minutes: %s",
            options.model,
            DEFAULT_MINUTES,
            command_line("train", given),
        )
    return loaded
