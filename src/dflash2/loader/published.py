"""Which published drafter belongs to which model."""

import re
from pathlib import PurePath

from dflash2.models.families import FAMILIES
from dflash2.models.family import Published

PUBLISHED = (
    *(each for family in FAMILIES.values() for each in family.published),
    # For models that run through transformers:
    Published("Qwen/Qwen3-Coder-Next", "z-lab/Qwen3-Coder-Next-DFlash"),
    Published("moonshotai/Kimi-K2.6", "nvidia/Kimi-K2.6-DFlash"),
    Published("moonshotai/Kimi-K3", "modal-labs/Kimi-K3-DFlash"),
    Published("XiaomiMiMo/MiMo-V2.5-Pro", "XiaomiMiMo/MiMo-V2.5-Pro-FP4-DFlash"),
)

# What quantisers append to a model's name, in any number and order.
_COPY_SUFFIXES = re.compile(
    r"([-.](gguf|awq|gptq|mlx|bnb|dwq|ud|i1|mtp|dynamic|block|quantized|unsloth|kquant|\d+gb"
    r"|(nv|mx)?fp\d+|b?f\d\d|int\d|\d-?bits?|w\da\d+|g\d+|i?q\d(-[0-9a-z]{1,3})*|\d{5}-of-\d{5}))+$"
)


def published_drafter(model: str) -> str | None:
    return next((each.drafter for each in PUBLISHED if is_copy_of(model, each.model)), None)


def drafter_copies(drafter: str | None, *, quantised: bool) -> list[str]:
    """The names to try in turn for a published drafter. A `quantised` model gets a quantised one, if there is one."""
    small = [each.gguf for each in PUBLISHED if quantised and each.drafter == drafter]
    return [name for name in (*small, drafter) if name]


def drafter_of_base(model: str) -> str | None:
    """The drafter of a known model whose name is a part of this one's, as in Qwen3-4B-sql or Tulu-Qwen3-8B."""
    name = f"-{_plain_name(model)}-"
    return next((each.drafter for each in PUBLISHED if f"-{_plain_name(each.model)}-" in name), None)


def drafter_of_relative(vocab_size: int, hidden_size: int) -> str | None:
    """The drafter of the widest known model with this vocabulary that is no wider. A wider one's would be too slow."""
    families = (family for family in FAMILIES.values() if vocab_size in family.vocab_sizes)
    donors = {each.width: each.drafter for family in families for each in family.published if each.width}
    return donors.get(max((width for width in donors if width <= hidden_size), default=0))


def published_target(drafter: str) -> str | None:
    return next((each.model for each in PUBLISHED if is_copy_of(drafter, each.drafter)), None)


def trained_without_thinking(drafter: str) -> bool:
    return any(is_copy_of(drafter, each.drafter) for each in PUBLISHED if not each.thinking)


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
