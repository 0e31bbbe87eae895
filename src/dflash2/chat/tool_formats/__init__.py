"""How each family of models writes its reasoning and its tool calls."""

from dflash2.chat.tool_formats.addressed import HarmonyFormat, MuseFormat
from dflash2.chat.tool_formats.base import ToolFormat
from dflash2.chat.tool_formats.gemma import GemmaFormat
from dflash2.chat.tool_formats.json_calls import JsonFormat, LlamaFormat, PromptedFormat
from dflash2.chat.tool_formats.tagged import GlmFormat, QwenXmlFormat

__all__ = ["ToolFormat", "format_of"]


def format_of(template: str) -> ToolFormat:
    """Detected from the source of a chat template."""
    if "<atem:invoke" in template:
        return MuseFormat(template)
    if "<|channel|>" in template and "<|call|>" in template:
        return HarmonyFormat(template)
    if "<|tool_call>call:" in template:
        return GemmaFormat(template)
    if "<tool_call>" in template and "<arg_key>" in template:
        return GlmFormat(template)
    if "<tool_call>" in template and "<function=" in template:
        return QwenXmlFormat(template)
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return JsonFormat(template)
    if "ipython" in template and '"parameters"' in template:
        return LlamaFormat(template)
    return PromptedFormat(template)
