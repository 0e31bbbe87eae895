"""The options of a training run, and its hyperparameters. run.json stores each field under its name."""

import math
from dataclasses import dataclass
from typing import Self

from dflash2.config.flags import count, flag
from dflash2.config.options import ModelOptions
from dflash2.errors import DFlash2Error

DEFAULT_MINUTES = 15
DEFAULT_MINUTES_WITH_DATA = 60
# The kinds of drafter, each with the class that its config.json names.
ARCHITECTURES = {
    "dflash2": "DFlash2DraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "domino": "DominoDraftModel",
}
EXPORT_ENGINES = ("vllm", "sglang", "llama.cpp", "tensorrt-llm", "omlx")
# Of the learning rate, by what training starts from. The better a drafter fits its text already, the lower.
_RATE_SHARES = {"nothing": 1, "other traffic": 1 / 3, "another model": 1 / 6, "this model": 1 / 12}


@dataclass(frozen=True)
class DrafterSizes:
    """The drafter's sizes. None takes the default for the target and the device."""

    architecture: str | None = flag(None, "dflash2 (default), or a baseline to compare it with", choices=ARCHITECTURES)
    layers: int | None = flag(None, "its depth", "N", type=count)
    mlp_size: int | None = flag(None, "the width of each layer's MLP", "N", type=count)
    block_size: int | None = flag(None, "the draft tokens of a pass, plus one", "N", type=count)
    taps: tuple[int, ...] | None = flag(
        None, "the target layers that it reads, counted from 0", "LAYER", type=int, nargs="+"
    )
    window: int | None = flag(None, "the sliding window of the drafter's attention", "N", type=count)
    mask_token: int | None = flag(None, "the token that stands in for those to be drafted", "ID", type=int)


@dataclass(frozen=True)
class TrainSettings(ModelOptions):
    data: tuple[str, ...] = flag(
        (),
        "files, folders or hub data sets of prompts (default: the model writes its own)",
        "FILE",
        nargs="+",
        action="extend",
    )
    minutes: float | None = flag(
        None,
        f"how long the whole run takes (default: {DEFAULT_MINUTES}, or {DEFAULT_MINUTES_WITH_DATA} with --data)",
        "N",
        type=float,
    )
    tokens: int | None = flag(None, "or how many tokens of replies it trains on", "N", type=int)
    init: str | None = flag(
        None,
        "start from any model's drafter: a folder, a hub name, `bundled`, `none`, or `auto` for the best known one "
        "(default: auto, unless sizes are given)",
        "DRAFT",
    )
    init_model: str | None = flag(None, "the model that it was made for (default: the one that it names)", "MODEL")
    portable: bool = flag(
        False, "end in the authors' plain layout, which SGLang, TensorRT-LLM and oMLX need", action="store_true"
    )
    field: str | None = flag(None, "the column, key or dotted path of the prompts, if it is an unusual one", "NAME")
    reply_tokens: int = flag(256, "the longest reply", "N", type=count)
    max_length: int | None = flag(None, "the longest prompt and reply (default: the model's context)", "N", type=count)
    existing_replies: bool = flag(
        False, "learn from the data's own replies, which is faster than new ones", action="store_true"
    )
    temperature: float = flag(0.0, "of the replies trained on", "X", type=float)
    learning_rate: float | None = flag(
        None, "of the Muon optimiser (default: by the width and the start)", "X", type=float
    )
    reuse: float | None = flag(
        None, "draft blocks trained on for each token generated (default: 1 to 4)", "X", type=float
    )
    micro_batch: int | None = flag(
        None, "sequences in one backward pass (default: by the free memory)", "N", type=count
    )
    seed: int = flag(0, "of the initial weights and the order of the data", "N", type=int)
    shape: DrafterSizes = DrafterSizes()

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if (self.field or self.existing_replies) and not self.data:
            raise DFlash2Error("--field and --existing-replies apply to your own prompts. Give those as --data.")
        if self.init == "mtp":
            raise DFlash2Error("An MTP head cannot be trained here. Leave out --init, or name a drafter.")
        if self.init not in (None, "none") and self.shape != DrafterSizes(taps=self.shape.taps):
            raise DFlash2Error("A run that continues from a drafter keeps its sizes. Leave out the sizes, or --init.")
        if self.init_model and self.init in (None, "none", "auto"):
            raise DFlash2Error("--init-model names the model that a drafter was made for. Give that drafter as --init.")


@dataclass(frozen=True)
class Recipe:
    """Training goes in rounds: the target generates replies, then the drafter takes steps on a buffer of them."""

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
    save_seconds: float = 100  # between checkpoints, so that a kill loses under two minutes

    @classmethod
    def default(cls, hidden_size: int, target_width: int, *, on_cpu: bool, start: str) -> Self:
        """`start` is a key of `_RATE_SHARES`.

        The wider a target is than its drafter, the more a reply costs beside a step, and the more often it is used.
        A sequence's context then costs more too, so more anchors share it.
        """
        rate = 0.012 * math.sqrt(576 / max(hidden_size, 576)) * _RATE_SHARES[start]
        if on_cpu:
            anchors = 48 if target_width > hidden_size else cls.sequence_anchors
            return cls(rate, reuse=min(4, max(1, target_width / hidden_size)), sequence_anchors=anchors)
        return cls(rate, round_prompts=256, batch_requests=64, sequence_anchors=128, loss_tokens=None, held_out=64)
