"""Small chat templates in the manner of each family, what its models would say, and a model's prompts and parser."""

import itertools
import json
import random
from typing import NamedTuple

import numpy as np

from dflash2.chat.grammar import Vocabulary
from dflash2.chat.prompt import PromptBuilder
from dflash2.chat.request import ChatRequest
from dflash2.chat.tokenizer import Tokenizer
from dflash2.chat.tools import parse_json
from helpers import tiny

HI = [{"role": "user", "content": "Hi"}]
_TOOLS = "{% if tools %}<start>tools\n{{ tools | tojson }}<end>{% endif %}"
_OPENING = "{% for m in messages %}<start>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
_EACH_CALL = "{% for c in m.tool_calls %}"
_CLOSING = "{% endfor %}<end>{% endfor %}<start>assistant\n"
_QWEN_MARKERS = {"added": ["<think>", "</think>", "<tool_call>", "</tool_call>"]}
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "hours": {"anyOf": [{"$ref": "#/$defs/hours"}, {"type": "null"}]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
CALLS = [("weather", {"city": "Köln\n<b>", "days": 2, "hours": [True]}), ("weather", {"city": "12", "days": 0})]
THOUGHT = "It is <b>far."
TEXT = "I will look: 東."


class Family(NamedTuple):
    template: str
    markers: dict
    thought: str  # as the model writes each
    text: str
    calls: list[str]
    answer_start: str = ""

    @property
    def reply(self):
        return self.thought + self.text + "".join(self.calls)

    def save(self, folder):
        tiny.save_tokenizer(folder, template=self.template, **self.markers)
        return folder


_JSON = '{"city": "Köln\\n<b>", "days": 2, "hours": [true]}', '{"city": "12", "days": 0}'
_JSON_CALLS = [f'\n<tool_call>\n{{"name": "weather", "arguments": {each}}}\n</tool_call>' for each in _JSON]
_BARE = {"city": "Köln\n<b>", "days": "2", "hours": "[true]"}, {"city": "12", "days": "0"}

FAMILIES = {
    "qwen3": Family(
        _TOOLS
        + _OPENING
        + _EACH_CALL
        + '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
        + _CLOSING
        + _NO_THOUGHT
        + "{% endif %}",
        _QWEN_MARKERS,
        f"<think>\n{THOUGHT}\n</think>\n\n",
        TEXT,
        _JSON_CALLS,
    ),
    "qwen3.5": Family(
        _TOOLS
        + _OPENING
        + _EACH_CALL
        + "<tool_call><function={{ c.function.name }}>{{ c.function.arguments | items | list }}</tool_call>"
        + _CLOSING
        + _NO_THOUGHT
        + "{% else %}<think>\n{% endif %}",
        _QWEN_MARKERS,
        f"{THOUGHT}\n</think>\n\n",
        TEXT,
        [
            "\n<tool_call>\n<function=weather>\n"
            + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in each.items())
            + "</function>\n</tool_call>"
            for each in _BARE
        ],
    ),
    "llama3": Family(
        "{% if tools %}Environment: ipython{% endif %}"
        + _TOOLS
        + _OPENING
        + _EACH_CALL
        + '{"parameters": {{ c.function.arguments | tojson }}}'
        + _CLOSING,
        {"special": ["<|python_tag|>"]},
        "",
        TEXT,
        [f'{{"name": "weather", "parameters": {_JSON[0]}}}'],
    ),
    "muse": Family(
        "Strength: {{ reasoning_strength }}"
        + _TOOLS
        + _OPENING
        + _EACH_CALL
        + "<atem:invoke {{ c | tojson }}>"
        + _CLOSING,
        {"special": ["<|start|>", "<|message|>", "<|eom|>"]},
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant",
        f" to=user<|message|>{TEXT}",
        [
            '<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
            + "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in each.items())
            + "</atem:invoke>\n</atem:function_calls>"
            for each in _BARE
        ],
        " to=user<|message|>",
    ),
    "taught": Family(tiny.TEMPLATE, {}, "", TEXT, _JSON_CALLS),
}


class Model:
    def __init__(self, folder, family):
        self.family = family
        self.tokenizer = Tokenizer(family.save(folder))
        vocabulary = Vocabulary(self.tokenizer, self.tokenizer.size, {tiny.END})
        self.prompts = PromptBuilder(self.tokenizer, 1 << 16, lambda: vocabulary)

    def prompt(self, tools=(), messages=HI, schema=None, **options):
        return self.prompts.chat(ChatRequest(messages, tools, **options), schema)

    def allows(self, prompt, text):
        """How many tokens of the text and its end the grammar refuses: 0 if it allows all."""
        matcher = prompt.matcher.copy()
        tokens = [*self.tokenizer.encode(text), tiny.END]
        for at, token in enumerate(tokens):
            if not matcher.allowed()[token]:
                return len(tokens) - at
            matcher.advance(token)
        return 0

    def babble(self, prompt, seed):
        """A random reply within the grammar, which leans to markers and to its end."""
        rng = random.Random(seed)
        matcher = prompt.matcher.copy()
        tokens = []
        while tiny.END not in tokens:
            allowed = np.flatnonzero(matcher.allowed()).tolist()
            tokens += rng.choices(allowed, [30 if token > 255 else 1 for token in allowed])
            matcher.advance(tokens[-1])
        return self.tokenizer.decode(tokens[:-1], self.tokenizer.special_tokens)


def split(prompt, pieces, *, cut_off=False):
    """The reply's parts in order: ("reasoning", text), ("text", text), and (name, arguments) for each call."""
    parser = prompt.new_parser()
    fragments = [each for piece in pieces for each in parser.feed(piece)] + parser.finish(cut_off=cut_off)
    parts = []
    streamed = ""
    for kind, run in itertools.groupby(fragments, lambda each: each.kind):
        if kind == "call":
            for each in run:
                parts.append((each.name, json.loads(streamed + each.text)))
                streamed = ""
        elif kind == "partial_call":
            streamed = "".join(each.text for each in run)
            assert parse_json(streamed) is None
        elif kind == "withdrawn_call":
            assert streamed
            streamed = ""
        else:
            assert not streamed
            earlier = parts.pop()[1] if parts and parts[-1][0] == kind else ""
            parts.append((kind, earlier + "".join(each.text for each in run)))
    assert not streamed
    return parts
