"""How each family of models writes its reasoning and its tool calls."""

from dflash2.chat.tool_formats.addressed import HarmonyFormat, MuseFormat
from dflash2.chat.tool_formats.base import ToolFormat
from dflash2.chat.tool_formats.gemma import GemmaFormat
from dflash2.chat.tool_formats.json_calls import JsonFormat, LlamaFormat, MistralFormat
from dflash2.chat.tool_formats.tagged import GlmFormat, QwenXmlFormat

# The first whose `signs` all stand in a rendered conversation with tools is the model's.
FORMATS: tuple[type[ToolFormat], ...] = (
    MuseFormat,
    HarmonyFormat,
    GemmaFormat,
    MistralFormat,
    GlmFormat,
    QwenXmlFormat,
    JsonFormat,
    LlamaFormat,
)
