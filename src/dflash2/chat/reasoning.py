"""How much a request wants the model to reason, and which levels of effort a chat template knows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from dflash2.chat.template import ChatTemplate
from dflash2.config.options import EFFORTS, Effort
from dflash2.errors import DFlash2Error

EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")  # the second is Muse Glimmer's


class Reasoning(NamedTuple):
    option: str  # what the request calls it, for error messages
    enabled: bool
    effort: Effort | None = None
    max_tokens: int | None = None

    @classmethod
    def at(cls, effort: Effort | None, option: str) -> Self | None:
        if effort is None:
            return None
        if effort not in EFFORTS:
            raise DFlash2Error(f"{option} cannot be {effort!r:.60}. Choose from: {', '.join(EFFORTS)}.")
        return cls(option, enabled=False) if effort == "none" else cls(option, enabled=True, effort=effort)


def known_efforts(template: ChatTemplate) -> list[Effort]:
    """The levels that a template tells apart, found by rendering it. There are none if it reads no level.

    Some templates raise an error for an unknown level (Qwen3.8), and others silently use their default (GLM).
    So a level is known if it renders, and either renders unlike a nonsense level or is named in the source.
    """
    if not any(variable in template.source for variable in EFFORT_VARIABLES):
        return []

    def render(effort: str) -> str:
        variables = {"enable_thinking": True} | dict.fromkeys(EFFORT_VARIABLES, effort)
        return template.probe([{"role": "user", "content": "Hi"}], None, variables)

    def is_named(effort: str) -> bool:
        return f"'{effort}'" in template.source or f'"{effort}"' in template.source

    unknown = render("unknown")
    return [effort for effort in EFFORTS if (text := render(effort)) and (text != unknown or is_named(effort))]


def nearest_effort(effort: Effort, known: Sequence[Effort]) -> Effort:
    """The nearest known level, and the higher of two that tie. Asking for any reasoning never gives `none`."""
    candidates = [level for level in reversed(known) if level != "none" or effort == "none"]
    return min(candidates, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=effort)
