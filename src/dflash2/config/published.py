"""Which published drafter belongs to which model."""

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
}
_OTHER_DRAFTERS = {"meta-models/Muse-Glimmer-30B": "meta-models/Muse-Glimmer-30B-assistant"}


def published_drafter(model: str) -> str | None:
    return next((drafter for known, drafter in DRAFTERS.items() if _last_part(known) == _last_part(model)), None)


def published_target(drafter: str) -> str | None:
    pairs = [*DRAFTERS.items(), *_OTHER_DRAFTERS.items()]
    return next((model for model, known in pairs if _last_part(known) == _last_part(drafter)), None)


def _last_part(name: str) -> str:
    """Only it counts, so that a mirror or a local copy is known too."""
    return PurePath(name).name.casefold()
