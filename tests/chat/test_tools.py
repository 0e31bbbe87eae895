"""Reasoning, tool calls and schemas in each family's format."""

import functools
import json

import jsonschema
import pytest
from helpers.chat_formats import CALLS, FAMILIES, HI, SCHEMA, TEXT, THOUGHT, Model, split

from dflash2 import DFlash2Error
from dflash2.api.openai_chat import read_chat
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.tools import Tool

WEATHER = Tool("weather", "The forecast.", SCHEMA)
STRICT = Tool("weather", "The forecast.", SCHEMA, strict=True)
CLOCK = Tool("clock", "", {"type": "object", "properties": {}})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: Model(tmp_path_factory.mktemp("tokenizer"), FAMILIES[name]))


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


def meaning(family):
    return [("reasoning", THOUGHT)] * bool(family.thought) + [("text", TEXT)] + CALLS[: len(family.calls)]


def test_a_reply_splits_alike_whole_by_character_and_cut_anywhere(model):
    prompt = model.prompt([WEATHER])
    reply = model.family.reply
    assert prompt.matcher is None
    assert model.tokenizer.decode(model.tokenizer.encode(reply), model.tokenizer.special_tokens) == reply
    for pieces in [list(reply), *([reply[:at], reply[at:]] for at in range(len(reply)))]:
        assert split(prompt, pieces) == meaning(model.family)


def test_a_call_that_is_cut_off_is_not_presented(model):
    assert split(model.prompt([WEATHER]), [model.family.reply[:-25]], cut_off=True) == meaning(model.family)[:-1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("taught", "  Spaces stay, and so does <tool_c \n"),
        ("taught", 'Broken: <tool_call>{"name": </tool_call> and on'),
        ("taught", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen3", "Only an opening <think> is reasoning."),
        ("llama3", 'She is {"name": "Ada", "parameters": {}}'),
    ],
)
def test_what_is_no_call_stays_text(models, name, text):
    assert split(models(name).prompt([WEATHER]), list(text)) == [("text", text)]


def test_strict_tools_allow_what_the_model_would_write_and_no_wrong_argument(model):
    prompt = model.prompt([STRICT, CLOCK])
    reply = model.family.reply
    assert model.allows(prompt, reply) == model.allows(prompt, model.family.thought + model.family.text) == 0
    assert model.allows(prompt, reply.replace("2", "x", 1))
    single = model.prompt([WEATHER], parallel_calls=False)
    assert model.allows(single, reply) == sum(len(model.tokenizer.encode(c)) + 1 for c in model.family.calls[1:])


@pytest.mark.parametrize("choice", [{"forced_tool": "weather"}, {"tool_choice": "required"}])
def test_whatever_a_forced_model_writes_is_a_valid_call(model, choice):
    prompt = model.prompt([WEATHER, CLOCK], **choice)
    names = set()
    for seed in range(12):
        calls = [part for part in split(prompt, [model.babble(prompt, seed)]) if part[0] != "reasoning"]
        assert calls
        for name, arguments in calls:
            jsonschema.validate(arguments, {"weather": SCHEMA, "clock": {"const": {}}}[name])
            names.add(name)
    assert names == ({"weather"} if "forced_tool" in choice else {"weather", "clock"})


def test_a_schema_binds_the_answer_from_its_first_token_and_not_the_reasoning(model):
    prompt = model.prompt(schema=SCHEMA)
    lead = model.family.thought + model.family.answer_start
    assert model.allows(prompt, lead + '{"city": "Oslo", "days": 1}') == 0
    assert model.allows(prompt, lead + "```") == 4
    assert model.allows(prompt, lead + '{"city": "Oslo", "days": 1}!') == 2
    for seed in range(8):
        jsonschema.validate(json.loads(dict(split(prompt, [model.babble(prompt, seed)]))["text"]), SCHEMA)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "muse"])
def test_reasoning_can_be_switched_off_or_given_a_budget(models, name):
    model = models(name)
    off = model.prompt(reasoning=Reasoning("thinking", enabled=False))
    if name == "muse":
        assert (model.allows(off, model.family.text), bool(model.allows(off, model.family.reply))) == (0, True)
    else:
        assert model.tokenizer.decode(off.tokens).endswith("</think>\n\n")
        assert split(off, [TEXT]) == [("text", TEXT)]
    brief = model.prompt(reasoning=Reasoning("thinking", True, max_tokens=3))
    assert model.allows(brief, model.family.thought + model.family.text)
    for seed in range(20):
        assert len(dict(split(brief, [model.babble(brief, seed)])).get("reasoning", "")) <= 3


def test_a_template_without_tools_is_taught_them(models):
    model = models("taught")
    call = {"id": "1", "function": {"name": "clock", "arguments": {}}}
    results = [{"role": "tool", "content": time} for time in ("noon", "one")]
    rules = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}]
    history = [*rules, *HI, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]
    text = model.tokenizer.decode(model.prompt([CLOCK], read_chat(history).messages).tokens)
    assert text.startswith('system\nBe brief.\n\nBe kind.\n\nYou can call these tools:\n{"name": "clock"')
    assert text.endswith(
        'assistant\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>user\n'
        "<tool_response>\nnoon\n</tool_response>\n<tool_response>\none\n</tool_response>assistant\n"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": functools.reduce(lambda s, _: {"items": s}, range(40), {})}, "deeper than 32"),
        ({"schema": {"description": "x" * 200_000}}, "longer than"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"schema": {"$ref": "#/$defs/absent"}}, "cannot be enforced"),
        ({"tools": [Tool('a"b', "", {})]}, "named"),
        ({"tools": [CLOCK], "forced_tool": "weather"}, "asks for 'weather'"),
        ({"tools": [Tool("f", "", {"properties": {"a": {"type": "string", "pattern": "a"}}}, True)]}, "`pattern`"),
    ],
)
def test_what_cannot_be_enforced_is_refused(models, options, message):
    with pytest.raises(DFlash2Error, match=message):
        models("qwen3.5").prompt(**options)
