"""The options of a training run, and its hyperparameters. run.json stores each field under its name."""

import math
from dataclasses import dataclass
from typing import Self

from dflash2.config.options import Effort
from dflash2.errors import DFlash2Error


@dataclass(frozen=True)
class DrafterSizes:
    """The drafter's sizes. None takes the default for the target and the device."""

    architecture: str | None = None  # "dflash2", or a baseline: "dflash" or "dspark"
    layers: int | None = None
    mlp_size: int | None = None
    block_size: int | None = None
    taps: tuple[int, ...] | None = None
    window: int | None = None
    mask_token: int | None = None


@dataclass(frozen=True)
class TrainSettings:
    model: str
    data: tuple[str, ...]
    minutes: float | None = None
    tokens: int | None = None  # the reply tokens to train on
    init: str | None = None
    field: str | None = None
    backend: str = "auto"
    device: str = "auto"
    weights: str = "auto"
    seed: int = 0
    shape: DrafterSizes = DrafterSizes()
    reply_tokens: int = 256
    max_length: int | None = None  # by default, the model's context
    temperature: float = 0.0
    learning_rate: float | None = None
    reuse: float | None = None
    revision: str | None = None
    reasoning_effort: Effort | None = None
    init_model: str | None = None  # the model that `init` was made for
    micro_batch: int | None = None  # the sequences in one forward and backward pass
    existing_replies: bool = False  # learn from the data's own replies by prefill, where it has them
    kv_cache_dtype: str = "auto"
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if (self.minutes is None) == (self.tokens is None):
            raise DFlash2Error("Give the budget either in minutes or in tokens.")
        for name in ("minutes", "learning_rate", "reuse"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise DFlash2Error(f"--{name.replace('_', '-')} must be a number above zero, not {value}.")
        for name in ("tokens", "seed", "temperature"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise DFlash2Error(f"--{name} must be zero or more, not {value}.")
        if self.reply_tokens < 2:
            raise DFlash2Error("--reply-tokens must be 2 or more, since drafting begins after a reply's first token.")
        if self.init == "mtp":
            raise DFlash2Error("An MTP head cannot be trained here. Leave out --init, or name a drafter.")
        if self.init and self.shape != DrafterSizes(taps=self.shape.taps):
            raise DFlash2Error("A run that continues from a drafter keeps its sizes. Leave out the sizes, or --init.")
        if self.init_model and not self.init:
            raise DFlash2Error("--init-model names the model that a drafter was made for. Give that drafter as --init.")


@dataclass(frozen=True)
class Recipe:
    """Training goes in rounds: the target generates replies, then the drafter takes steps on the replay buffer."""

    learning_rate: float  # Muon's, for matrices. AdamW takes a quarter of it for the rest
    reuse: float = 1.0  # anchors trained for each token generated
    round_prompts: int = 48
    batch_requests: int = 24
    buffer_rounds: int = 6
    buffer_bytes: int = 4 << 30
    step_sequences: int = 8
    sequence_anchors: int = 24
    loss_tokens: int | None = 2000  # the loss is over this many frequent tokens and the batch's own; None for all
    label_temperature: float = 0.5
    selector_weight: float = 1.0  # at zero, a new drafter's selector stays a no-op
    copy_weight: float = 0.3  # of the loss that points attention at text to copy
    held_out: int = 24
    save_seconds: float = 120  # between checkpoints

    @classmethod
    def default(cls, settings: TrainSettings, hidden_size: int, *, on_cpu: bool) -> Self:
        rate = settings.learning_rate or 0.012 * math.sqrt(576 / max(hidden_size, 576)) / (3 if settings.init else 1)
        reuse = settings.reuse or cls.reuse
        if on_cpu:
            return cls(rate, reuse)
        return cls(
            rate, reuse, round_prompts=256, batch_requests=64, sequence_anchors=128, loss_tokens=None, held_out=64
        )
