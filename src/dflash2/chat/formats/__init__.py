"""How each family of models writes its reasoning and its tool calls."""

from dflash2.chat.formats.addressed import HarmonyFormat, MuseFormat
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.formats.gemma import GemmaFormat
from dflash2.chat.formats.json_calls import JsonFormat, LlamaFormat, MistralFormat
from dflash2.chat.formats.tagged import GlmFormat, QwenXmlFormat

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
