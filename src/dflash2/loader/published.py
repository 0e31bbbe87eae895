"""Which published drafter belongs to which model."""

import re
from pathlib import PurePath

DRAFTERS = {
    "Qwen/Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    "meta-models/Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
    "Qwen/Qwen3.6-27B": "z-lab/Qwen3.6-27B-DFlash",
    "Qwen/Qwen3.6-35B-A3B": "z-lab/Qwen3.6-35B-A3B-DFlash",
    "Qwen/Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
    "Qwen/Qwen3.5-9B": "z-lab/Qwen3.5-9B-DFlash",
    "Qwen/Qwen3.5-27B": "z-lab/Qwen3.5-27B-DFlash",
    "Qwen/Qwen3.5-35B-A3B": "z-lab/Qwen3.5-35B-A3B-DFlash",
    "Qwen/Qwen3.5-122B-A10B": "z-lab/Qwen3.5-122B-A10B-DFlash",
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    "Qwen/Qwen3-30B-A3B": "RedHatAI/Qwen3-30B-A3B-speculator.dflash",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "Qwen/Qwen3-Coder-Next": "z-lab/Qwen3-Coder-Next-DFlash",
    "meta-llama/Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "openai/gpt-oss-20b": "z-lab/gpt-oss-20b-DFlash",
    "openai/gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
    "google/gemma-4-12B-it": "z-lab/gemma4-12B-it-DFlash",
    "google/gemma-4-26B-A4B-it": "z-lab/gemma-4-26B-A4B-it-DFlash",
    "google/gemma-4-31B-it": "z-lab/gemma-4-31B-it-DFlash",
}
# For each tokenizer, known by the sizes of its embedding tables: the models to carry a drafter over from, by width.
_RELATIVES = {
    (151_936, 152_064): {2560: "Qwen/Qwen3-4B", 4096: "Qwen/Qwen3-8B"},
    (248_320,): {2560: "Qwen/Qwen3.5-4B", 4096: "Qwen/Qwen3.5-9B", 5120: "Qwen/Qwen3.8-27B"},
    (128_256,): {4096: "meta-llama/Llama-3.1-8B-Instruct"},
    (202_048,): {6656: "meta-models/Muse-Glimmer-30B"},
}
_OTHER_DRAFTERS = {"meta-models/Muse-Glimmer-30B": "meta-models/Muse-Glimmer-30B-assistant"}
_THINKING_OFF = ("z-lab/Qwen3-4B-DFlash-b16", "z-lab/Qwen3-8B-DFlash-b16")

# What quantisers append to a model's name, in any number and order.
_COPY_SUFFIXES = re.compile(
    r"([-.](gguf|awq|gptq|mlx|bnb|dwq|ud|i1|mtp|dynamic|block|quantized|unsloth|kquant|\d+gb"
    r"|(nv|mx)?fp\d+|b?f\d\d|int\d|\d-?bits?|w\da\d+|g\d+|i?q\d(-[0-9a-z]{1,3})*|\d{5}-of-\d{5}))+$"
)


def published_drafter(model: str) -> str | None:
    return next((drafter for known, drafter in DRAFTERS.items() if is_copy_of(model, known)), None)


def drafter_of_base(model: str) -> str | None:
    """The drafter of a known model whose name is a part of this one's, as in Qwen3-4B-sql or Tulu-Qwen3-8B."""
    name = f"-{_plain_name(model)}-"
    return next((drafter for known, drafter in DRAFTERS.items() if f"-{_plain_name(known)}-" in name), None)


def drafter_of_relative(vocab_size: int, hidden_size: int) -> str | None:
    """The drafter of the widest known model with this vocabulary that is no wider, or else of the narrowest."""
    if models := next((models for sizes, models in _RELATIVES.items() if vocab_size in sizes), None):
        return DRAFTERS[models[max((width for width in models if width <= hidden_size), default=min(models))]]
    return None


def published_target(drafter: str) -> str | None:
    pairs = [*DRAFTERS.items(), *_OTHER_DRAFTERS.items()]
    return next((model for model, known in pairs if is_copy_of(drafter, known)), None)


def trained_without_thinking(drafter: str) -> bool:
    return any(is_copy_of(drafter, known) for known in _THINKING_OFF)


def is_copy_of(name: str, original: str) -> bool:
    """Whether `name` is that of `original`, or of a mirror, a local copy or a quantised copy of it."""
    wanted = _plain_name(original)
    owner = PurePath(original).parent.name.casefold()
    # Some publishers put the owner in front: Qwen_Qwen3-4B-GGUF, Meta-Llama-3.1-8B-Instruct-GGUF.
    return _plain_name(name) in (wanted, f"{owner}-{wanted}", f"{owner.partition('-')[0]}-{wanted}")


def _plain_name(name: str) -> str:
    """The last part of a path or a hub name, without a `:TAG` or the suffixes of a quantised copy."""
    last = PurePath(name).name.partition(":")[0].casefold()
    return _COPY_SUFFIXES.sub("", re.sub(r"[ _]", "-", last[:200]))
