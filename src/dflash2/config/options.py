"""What a user chooses: how a model runs, and how a reply is sampled."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from dflash2.config.flags import count, flag
from dflash2.errors import DFlash2Error
from dflash2.util.fields import is_kind

Location = str | os.PathLike[str]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Devices(tuple[str, ...]):
    """Help and errors list "cuda:N", which stands for a CUDA device's number, as in "cuda:1"."""

    def __contains__(self, name: object) -> bool:
        numbered = re.fullmatch("cuda:(0|[1-9][0-9]?)", str(name))
        return bool(numbered) or (name != "cuda:N" and super().__contains__(name))


DEVICES = _Devices(("auto", "cpu", "cuda", "cuda:N", "mps"))
STRATEGIES = ("auto", "chain", "tree", "lookup", "plain")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)  # from the least reasoning to the most

MAX_WIDTH = 64  # the rows of one request in a pass: its newest token and its draft
MAX_THREADS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
# The sampling settings that a model's files may give, each with the value at which it has no effect.
GREEDY: Mapping[str, Any] = {
    "temperature": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def _check_choices(options: Any) -> None:
    for each in fields(options):
        value = getattr(options, each.name)
        if (choices := each.metadata.get("choices")) and value not in choices and value != each.default:
            raise DFlash2Error(f"{each.name} cannot be {value!r:.60}. Choose from: {', '.join(choices)}.")


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and how. The library, the server and every command take these."""

    model: Location = flag(DEFAULT_MODEL, "a hub name, a folder, a .gguf file or owner/name:Q4_K_M")
    _: KW_ONLY
    draft: Location | None = flag(
        None,
        "a drafter's hub name, folder or .gguf file; `bundled` for the one shipped for a SmolLM model; `mtp` for the "
        "model's MTP head (default: one that you trained, the bundled or published one, or else the MTP head)",
    )
    revision: str | None = flag(None, "a hub branch, tag or commit of the model (default: main)", "REF")
    chat_template: Location | None = flag(None, "a Jinja file, in place of the model's chat template", "FILE")
    backend: str = flag(
        "auto",
        "builtin is our own decoder; transformers runs any causal language model, more slowly; auto takes builtin "
        "where it can",
        choices=("auto", "builtin", "transformers"),
    )
    device: str = flag(
        "auto", "auto takes CUDA if there is one; N is a CUDA device's number, as in cuda:1", choices=DEVICES
    )
    weights: str = flag(
        "auto",
        "auto runs the weights exactly as stored; int8 quantises them at load, which is faster and changes the output "
        "slightly",
        choices=("auto", "int8"),
    )
    context: int | None = flag(
        None,
        "the most tokens of a prompt and its reply (default: the model's; in a server, all that fit)",
        "N",
        type=count,
    )
    kv_cache_dtype: str = flag(
        "auto",
        "auto is 16 bits; float32 takes twice the memory, and rounds nothing",
        choices=("auto", "float16", "float32"),
    )
    reasoning_effort: Effort | None = flag(
        None,
        "how much the model reasons, mapped to the nearest level that its chat template knows; none turns thinking "
        "off (default: the template's own)",
        choices=EFFORTS,
    )
    threads: int | None = flag(
        None,
        "CPU threads (default: OMP_NUM_THREADS, or the physical cores that the container and the model can use)",
        "N",
        type=count,
    )

    def __post_init__(self) -> None:
        _check_choices(self)
        if self.context is not None and not (is_kind(self.context, int) and self.context > 1):
            raise DFlash2Error(f"context must be a whole number, 2 or more, not {self.context!r}.")
        if self.threads is not None and not (is_kind(self.threads, int) and 1 <= self.threads <= MAX_THREADS):
            raise DFlash2Error(f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}.")


@dataclass(frozen=True)
class Speculation:
    """How an engine drafts. Engines with different ones can share a loaded model."""

    strategy: str = flag(
        "auto",
        "auto verifies a draft tree from the drafter and n-gram lookup; tree uses only the drafter, and lookup only "
        "n-grams; chain is the published algorithm; plain does not speculate",
        choices=STRATEGIES,
    )
    verification: str = flag(
        "noise",
        "noise gives plain decoding's tokens for the same seed; rejection is the published rejection sampling, for "
        "--strategy chain only",
        choices=("noise", "rejection"),
    )
    width: int | None = flag(
        None, "the most tokens that a pass verifies for each request (default: what measures fastest)", "N", type=count
    )

    def __post_init__(self) -> None:
        _check_choices(self)
        # Choosing among nodes by the tokens that were drawn would bias rejection sampling.
        if self.verification == "rejection" and self.strategy != "chain":
            raise DFlash2Error(f"Verification by rejection needs strategy chain, not {self.strategy}.")
        if self.width is not None:
            if not is_kind(self.width, int) or not 1 <= self.width <= MAX_WIDTH:
                raise DFlash2Error(f"width must be a whole number from 1 to {MAX_WIDTH}, not {self.width!r}.")
            if self.strategy in ("chain", "plain"):
                raise DFlash2Error(f"Strategy {self.strategy} has no width to choose. Use auto, tree or lookup.")

    @property
    def drafting(self) -> bool:
        """Whether it runs a drafter."""
        return self.strategy in ("auto", "chain", "tree")


@dataclass(frozen=True)
class SamplingParams:
    """How one reply is drawn. Biases apply first, then penalties, temperature, top-k, top-p and min-p.

    A temperature, filter or penalty that is None comes from the model's files. If they lack it too, the reply is
    greedy, and that filter or penalty is off.

    Attributes:
        max_tokens: The most tokens to generate. A reply also ends when the model stops, or its context is full.
        temperature: 0 takes the likeliest token every time.
        top_p: Keep the fewest likeliest tokens whose probabilities reach this sum.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        min_p: Drop tokens less likely than this fraction of the likeliest.
        seed: Makes a sampled reply repeatable. None or -1 picks a new one for each reply.
        stop: A string or several. The text ends before the first one that appears.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of tokens
            in the prompt or the reply.
        presence_penalty: Subtracted from the logit of each token in the reply.
        frequency_penalty: Subtracted once for every time the token is in the reply.
        logit_bias: By token id, a number to add to its logit.
        json_schema: A JSON schema that the answer must match. Reasoning and tool calls are free of it.
        logprobs: Report each token's log probability, and that of this many of the likeliest tokens.
        min_tokens: Neither an end token nor a stop string ends the reply within its first so many tokens.
        ignore_eos: Go on after an end token, up to `max_tokens`. A schema or a forced tool call still ends the reply.
        prompt_logprobs: Like `logprobs`, for each token of the prompt but the first. The prefix cache is not used.
        stop_token_ids: Tokens that end the reply as an end token does, even with `ignore_eos`.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    json_schema: Mapping[str, Any] | None = None
    logprobs: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    prompt_logprobs: int | None = None
    stop_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        self._check("max_tokens", int, lambda n: n >= 1, "a whole number, 1 or more")
        most = self.max_tokens or math.inf
        self._check("min_tokens", int, lambda n: 0 <= n <= most, f"from 0 to max_tokens, {self.max_tokens}")
        self._check("ignore_eos", bool, lambda _: True, "True or False")
        self._check("temperature", float, lambda t: 0 <= t <= 1000, "a number from 0 to 1000")
        self._check("top_p", float, lambda p: 0 < p <= 1, "above 0 and at most 1")
        self._check("top_k", int, lambda k: k >= 0, "a whole number, or 0 for no limit")
        self._check("min_p", float, lambda p: 0 <= p <= 1, "a number from 0 to 1")
        self._check("repetition_penalty", float, lambda r: 0.001 <= r <= 1000, "a number from 0.001 to 1000")
        for name in ("presence_penalty", "frequency_penalty"):
            self._check(name, float, lambda p: abs(p) <= 1000, "a number from -1000 to 1000")
        self._check("seed", int, lambda _: True, "a whole number or None")
        if self.seed == -1:  # as in llama.cpp and vLLM
            object.__setattr__(self, "seed", None)
        if self.json_schema is not None:
            self._check("json_schema", Mapping, lambda _: True, 'a mapping, such as {"type": "object"}')
            # Unknown keywords constrain nothing, so OpenAI's wrapper around a schema would allow any JSON.
            wanted = 'the schema itself, which here is under the key "schema"'
            self._check("json_schema", Mapping, lambda given: "schema" not in given or "type" in given, wanted)
        for name in ("logprobs", "prompt_logprobs"):
            self._check(name, int, lambda n: 0 <= n <= MAX_LOGPROBS, f"a whole number from 0 to {MAX_LOGPROBS}")
        self._check("logit_bias", Mapping, _are_biases, "a mapping from token ids to numbers from -1000 to 1000")
        self._check("stop_token_ids", Sequence, _are_stop_tokens, f"a list of at most {MAX_STOPS} token ids")
        if not isinstance(self.stop, str | Sequence | None) or not all(
            isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings
        ):
            raise DFlash2Error(
                f"stop must be a string or a list of strings, each of 1 to {MAX_STOP_LENGTH} characters."
            )
        if len(self.stop_strings) > MAX_STOPS:
            raise DFlash2Error(f"stop has {len(self.stop_strings)} strings. Give at most {MAX_STOPS}.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """With the fields that are None taken from `defaults`."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def _check(self, name: str, kind: type, allowed: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        if value is None and getattr(SamplingParams, name) is None:
            return
        if not is_kind(value, kind) or not allowed(value):
            raise DFlash2Error(f"{name} must be {expected}, not {value!r:.80}.")


def _are_biases(biases: Mapping[Any, Any]) -> bool:
    return all(is_kind(token, int) and is_kind(bias, float) and abs(bias) <= 1000 for token, bias in biases.items())


def _are_stop_tokens(tokens: Sequence[Any]) -> bool:
    return len(tokens) <= MAX_STOPS and all(is_kind(token, int) for token in tokens)
