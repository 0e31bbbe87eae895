"""DFlash 2 speculative decoding: the same output, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dflash2.util import VERSION

if TYPE_CHECKING:
    from dflash2.config.options import SamplingParams
    from dflash2.errors import ContextLengthError, DFlash2Error
    from dflash2.llm import LLM
    from dflash2.replies import Piece, Reply, Stats, TokenLogprob, ToolCall

__version__ = VERSION
__all__ = [
    "LLM",
    "ContextLengthError",
    "DFlash2Error",
    "Piece",
    "Reply",
    "SamplingParams",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]

# Imported on first use, so that `dflash2 --help` does not wait for torch.
_MODULES = {
    "ContextLengthError": "errors",
    "DFlash2Error": "errors",
    "LLM": "llm",
    "Piece": "replies",
    "Reply": "replies",
    "SamplingParams": "config.options",
    "Stats": "replies",
    "TokenLogprob": "replies",
    "ToolCall": "replies",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dflash2' has no attribute {name!r}")
    return getattr(import_module(f"dflash2.{_MODULES[name]}"), name)
