"""Chat templates in the manner of each family, and the histories whose rendered prompts are recorded."""

import shutil
from pathlib import Path

# It shows every key of a message, so a key that is dropped, added or renamed changes the prompt.
_MESSAGES = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
    "{% for key in m | sort if key not in ('role', 'content') and m[key] %}"
    "[{{ key }}={{ m[key] | tojson(sort_keys=true) }}]{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
_TOOLS = "{% if tools %}<start>tools\n{{ tools | tojson }}<end>{% endif %}{{ custom }}"
_THINKING_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
# The comments hold the markers by which a family is recognised.
TEMPLATES = {
    "no tools": _MESSAGES,
    "qwen3": '{# <tool_call> "arguments" #}' + _TOOLS + _MESSAGES + _THINKING_OFF + "{% endif %}",
    "qwen3.5": "{# <tool_call><function= #}" + _TOOLS + _MESSAGES + _THINKING_OFF + "{% else %}<think>\n{% endif %}",
    "llama3": '{# ipython "parameters" #}' + _TOOLS + _MESSAGES,
    "muse": "{# <atem:invoke #}Strength: {{ reasoning_strength }}" + _TOOLS + _MESSAGES,
}


def _say(role, content, **more):
    return {"role": role, "content": content} | more


_HI = _say("user", "Hi")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "weather", "description": "Today's", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}


def _call_and_result(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [_HI, _say("assistant", None, tool_calls=[call]), _say("tool", "Rain", tool_call_id="call_1")]


HISTORIES = {
    "one message": [_HI],
    "several turns": [_say("system", "Be brief."), _HI, _say("assistant", " Hello \n"), _say("user", "Größe 東")],
    "two leading system messages": [_say("system", "One."), _say("system", "Two."), _HI],
    "a later system message": [_HI, _say("system", "Late."), _HI],
    "two user messages in a row": [_HI, _HI],
    "a developer message": [_say("developer", "Rules."), _HI],
    "an unusual role": [_say("narrator", "Once."), _HI],
    "a name": [_say("user", "Hi", name="ann")],
    "an unknown key": [_say("user", "Hi", mood="calm")],
    "content in parts": [_say("user", [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])],
    "parts without a type": [_say("user", [{"text": "One"}])],
    "empty content": [_say("user", ""), _say("assistant", None), _HI],
    "a final assistant message": [_HI, _say("assistant", "Well")],
    "special tokens in the text": [_say("user", "a<end><start>b")],
    "earlier reasoning": [_HI, _say("assistant", "Yes", reasoning_content="Hm"), _HI],
    "earlier reasoning in the text": [_HI, _say("assistant", "<think>\nHm\n</think>\n\nYes"), _HI],
    "a call with an object": _call_and_result({"city": "Köln"}),
    "a call with JSON text": _call_and_result('{"city": "Köln"}'),
}

_CHAT = {name: {"messages": messages} for name, messages in HISTORIES.items()} | {
    "tools": {"messages": [_HI], "tools": [_TOOL]},
    "tools after a system message": {"messages": [_say("system", "Be brief."), _HI], "tools": [_TOOL]},
    "tools that are switched off": {"messages": [_HI], "tools": [_TOOL], "tool_choice": "none"},
    "tools and a call": {"messages": _call_and_result('{"city": "Köln"}'), "tools": [_TOOL]},
    "no reasoning": {"messages": [_HI], "reasoning_effort": "none"},
    "low effort": {"messages": [_HI], "reasoning_effort": "low"},
    "high effort": {"messages": [_HI], "reasoning_effort": "high"},
    "template variables": {"messages": [_HI], "chat_template_kwargs": {"custom": "X", "enable_thinking": False}},
}
_MESSAGES_API = {
    "system blocks": {
        "system": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}],
        "messages": [_HI],
    },
    "a final assistant message": {"messages": [_HI, _say("assistant", "Well")]},
    "thinking disabled": {"messages": [_HI], "thinking": {"type": "disabled"}},
    "tools and a call": {
        "tools": [{"name": "weather", "description": "Today's", "input_schema": _PARAMETERS}],
        "messages": [
            _HI,
            _say(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm", "signature": ""},
                    {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Köln"}},
                ],
            ),
            _say("user", [{"type": "tool_result", "tool_use_id": "call_1", "content": "Rain"}]),
        ],
    },
}
_RESPONSES_API = {
    "instructions": {"instructions": "One.", "input": [_say("developer", "Two."), _HI]},
    "tools and a call": {
        "tools": [{"type": "function"} | _FUNCTION],
        "input": [
            _HI,
            {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Köln"}'},
            {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
        ],
    },
}
REQUESTS = {
    f"{path}: {name}": (path, body | {"model": "any", limit: 1})
    for path, limit, bodies in [
        ("/v1/chat/completions", "max_tokens", _CHAT),
        ("/v1/messages", "max_tokens", _MESSAGES_API),
        ("/v1/responses", "max_output_tokens", _RESPONSES_API),
    ]
    for name, body in bodies.items()
}


def model_with_template(family):
    """A copy of the dense model, in the current folder."""
    folder = Path(shutil.copytree("dense", f"with-{family}"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    return folder
