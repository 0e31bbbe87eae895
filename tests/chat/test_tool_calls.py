"""Tool calls as real models write them, on real chat templates. docs/tools.md states the rules."""

import functools
import json
import random
import sys
from typing import NamedTuple

import jsonschema
import pytest
from helpers.chat_formats import HI, SCHEMA, Family, Model, split
from helpers.serving import REAL_TEMPLATES, real_actor

from dflash2 import DFlash2Error, SamplingParams
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.tools import Tool

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
WORDS = {"type": "array", "items": STRING}


class Real(NamedTuple):
    markers: list[str]  # that are tokens of their own
    opener: str  # of a call
    closer: str
    end: str  # what the template writes after the last call
    tags: list[str]  # others, which an argument may quote
    lead: str = ""  # from the end of the prompt through the reasoning "Hm."
    join: str = "\n"  # between calls


_QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_XML = ["</parameter>", "\n</parameter>\n", "</function>", "<parameter=x>", "<function=run>"]
_GLM = [*_QWEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
_NEXT = "<|start|>assistant"
_TAGGED = "<tool_call>", "</tool_call>"
REAL = {
    "qwen3": Real(_QWEN, *_TAGGED, "<|im_end|>", [], "<think>\nHm.\n</think>\n\n"),
    "qwen3_8": Real(_QWEN, *_TAGGED, "<|im_end|>", _XML, "Hm.\n</think>\n\n"),
    "qwen3_coder": Real(_QWEN, *_TAGGED, "<|im_end|>", _XML),
    "llama3_1": Real(["<|python_tag|>"], '{"name": "', "}", "<|eot_id|>", [], join="; "),
    "muse_glimmer": Real(
        ["<|start|>", "<|message|>", "<|eom|>"],
        " to=",
        "</atem:function_calls>",
        "<|eot|>",
        ["</atem:parameter>", "</atem:invoke>", '<atem:parameter name="x">', '<atem:invoke name="run">'],
        f" to=self<|message|>Hm.<|eom|>{_NEXT}",
        f"<|eom|>{_NEXT}",
    ),
    "gptoss": Real(
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
        " to=functions.",
        "}",
        "<|call|>",
        ["<|call|>"],
        f"<|channel|>analysis<|message|>Hm.<|end|>{_NEXT}",
        f"<|end|>{_NEXT}",
    ),
    "gemma4_v10": Real(_GEMMA, *_GEMMA[2:4], "<|tool_response>", [], "<|channel>thought\nHm.\n<channel|>", ""),
    "glm4moe": Real(_GLM, *_TAGGED, "<|assistant|>", [], "\n<think>Hm.</think>\n"),
    "glm5_3": Real(_GLM, *_TAGGED, "<|assistant|>", [], "Hm.</think>", ""),
    "laguna_v4": Real(_QWEN, *_TAGGED, "</assistant>", [], "Hm.</think>", ""),
    "nemotron_3_5_lightning": Real(_QWEN, *_TAGGED, "<|im_end|>", _XML, "Hm.</think>\n"),
}
BARE = ["qwen3_8", "qwen3_coder", "muse_glimmer", "glm4moe", "glm5_3"]  # arguments are text between tags
BARE += ["laguna_v4", "nemotron_3_5_lightning"]


def tool(name, *, optional=(), strict=False, **properties):
    required = [key for key in properties if key not in optional]
    return Tool(name, "A tool.", {"type": "object", "properties": properties, "required": required}, strict)


RUN = tool("run", cmd=STRING)
SAVE = tool("save", path=STRING, text=STRING, mode=INTEGER, optional=["mode"])
LS = ("run", {"cmd": "ls"})
HELLO = ("save", {"path": "a.py", "text": "hello"})


def past_call(name, arguments, call_id="1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class RealModel(Model):
    def __init__(self, folder, name):
        self.name = name
        self.real = REAL[name]
        template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
        super().__init__(folder, Family(template, {"special": self.real.markers}, "", "", []))
        self.usual = self.prompt([RUN, SAVE])

    def written(self, name, arguments):
        """A call as the template writes it."""
        text = self.tokenizer.render([*HI, {"role": "assistant", "tool_calls": [past_call(name, arguments)]}])
        return text[text.index(self.real.opener, text.index("Hi")) : text.rindex(self.real.end)].rstrip()

    def parts(self, text, tools=None, *, lead=None, cut_off=False, **options):
        """What follows the usual reasoning. The reply must split alike whole and by character."""
        prompt = self.prompt(tools or [RUN, SAVE], **options) if tools or options else self.usual
        reply = (self.real.lead if lead is None else lead) + text
        parts = split(prompt, [reply], cut_off=cut_off)
        assert split(prompt, reply, cut_off=cut_off) == parts
        if lead is None and self.real.lead:
            assert parts.pop(0) == ("reasoning", "Hm.")
        return parts

    def is_text(self, text, tools=None):
        parts = self.parts(text, tools)
        return [kind for kind, _ in parts] == ["text"] and parts[0][1].endswith(text.strip())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: RealModel(tmp_path_factory.mktemp("tokenizer"), name))


@pytest.fixture(params=REAL)
def model(request, models):
    return models(request.param)


def only(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def random_string(rng, tags):
    bits = ["a", "word ", " ", "\n", "\n\n", "\t", '"', "'", "\\", "\\n", "<", "</", "{", "}", "[", "],", ":", "```"]
    bits += ["12", "null", "True", "é東🙂", "\x00", "\u2028", "x" * 90]
    return "".join(rng.choice(tags if tags and rng.random() < 0.3 else bits) for _ in range(rng.randrange(8)))


def random_value(rng, tags, depth=0):
    """A value and its schema."""
    kind = rng.choice(["string"] * 4 + ["integer", "number", "boolean", "null"] + ["array", "object"] * (depth < 3))
    members = [random_value(rng, tags, depth + 1)[0] for _ in range(rng.randrange(4) * (kind in ("array", "object")))]
    values = {
        "string": random_string(rng, tags),
        "integer": rng.randrange(-(10**20), 10**20) // 10 ** rng.randrange(21),
        "number": rng.uniform(-1, 1) * 10.0 ** rng.randrange(-20, 20),
        "boolean": rng.random() < 0.5,
        "null": None,
        "array": members,
        "object": dict(zip(["a", "b c", "é-1"], members, strict=False)),
    }
    return values[kind], {"type": kind}


def random_pieces(rng, text):
    cuts = sorted(rng.sample(range(len(text)), rng.randrange(len(text) // 2)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def random_calls(model, rng, tags):
    """A prompt, a reply with one or two calls, and those calls."""
    tools = []
    calls = []
    for name in ["run", "ns.save"][: rng.randint(1, 2)]:
        arguments = {
            key: random_value(rng, tags) for key in rng.sample(["path", "text", "-n", "été"], rng.randrange(5))
        }
        tools.append(tool(name, optional=["-n", "text"], **{key: each[1] for key, each in arguments.items()}))
        calls.append((name, {key: each[0] for key, each in arguments.items()}))
    return model.prompt(tools), model.real.lead + model.real.join.join(model.written(*each) for each in calls), calls


def same(calls, expected):
    """Python's own equality takes True for 1."""
    return json.dumps(calls, sort_keys=True) == json.dumps(expected, sort_keys=True)


def calls_of(parts):
    return [part for part in parts if part[0] not in ("reasoning", "text")]


def test_any_arguments_parse_back_equal_in_any_pieces(model):
    """A string quotes one of the tags, any number of times. Only Gemma's quote can then be ambiguous."""
    rng = random.Random(0)
    tags = [each for each in [*model.real.markers, model.real.closer, *model.real.tags] if each != '<|"|>']
    for _ in range(40):
        prompt, reply, calls = random_calls(model, rng, [rng.choice(tags)])
        for pieces in ([reply], random_pieces(rng, reply)):
            assert same(split(prompt, pieces)[bool(model.real.lead) :], calls), reply


def test_arguments_full_of_tags_are_right_or_text(model):
    """A call's end and then another's start is left out, since the template writes two calls just so."""
    tags = [each for each in [*model.real.markers, model.real.closer, *model.real.tags] if "run" not in each]
    rng = random.Random(1)
    right = 0
    for _ in range(25):
        prompt, reply, calls = random_calls(model, rng, tags)
        parts = split(prompt, random_pieces(rng, reply))
        assert parts == split(prompt, [reply])
        assert all(any(same(call, each) for each in calls) for call in calls_of(parts)), reply
        assert calls_of(parts) == calls or "text" in dict(parts)
        right += calls_of(parts) == calls
    assert right >= 20


@only(*(name for name in REAL if name != "gemma4_v10"))
def test_a_file_may_quote_whole_calls_or_the_end_of_one(model):
    example = model.written("save", {"path": "b.py", "text": "no"})
    for text in (example, f"Like this:\n{example}\n{example}\nand so on", example[example.index("no") :] + "\nmore"):
        call = ("save", {"path": "a.md", "text": text, "mode": 1})
        assert model.parts(model.written(*call) + model.real.join + model.written(*LS)) == [call, LS]


@only(*BARE)
def test_a_value_may_quote_the_opening_tag_of_a_later_argument(model):
    example = model.written("save", {"text": "no"})
    opening = example[example.index("save", example.rindex("save")) : example.index("no")].partition("<")
    call = ("save", {"path": f"a\n<{opening[2]}b", "text": "hello"})
    assert model.parts(model.written(*call)) == [call]


def test_whichever_tag_or_mark_is_left_out_the_call_is_right_or_text(model):
    arguments = {"path": "a.py", "text": "hello", "mode": 7}
    prompt = model.prompt([RUN, tool("save", path=STRING, text=STRING, mode=INTEGER)])
    tags = [*model.real.markers, *model.real.tags, model.real.closer, "{", "}", '"', ","]
    tags += [form.format(key) for key in arguments for form in ("<parameter={}>", '<atem:parameter name="{}">')]
    tags += ["<function=save>", '<atem:invoke name="save">', "<atem:function_calls>"]
    for second in ("", model.real.join + model.written(*LS)):
        first = model.written("save", arguments)
        for at, tag in ((at, tag) for tag in set(tags) for at in range(len(first)) if first.startswith(tag, at)):
            reply = first[:at] + first[at + len(tag) :] + second
            parts = split(prompt, [model.real.lead + reply])
            assert all(call in (("save", arguments), LS) for call in calls_of(parts)), reply
            assert ("save", arguments) in parts or "hello" in dict(parts)["text"], reply


@pytest.mark.parametrize(
    ("model", "dropped"),
    [
        *((name, tag) for name in ("qwen3", "qwen3_8", "qwen3_coder", "glm4moe", "glm5_3") for tag in _TAGGED),
        ("qwen3_8", "</function>"),
        ("qwen3_8", "</parameter>\n"),
        ("qwen3_8", "\n</function>\n</tool_call>"),
        ("qwen3", "}"),
        ("glm5_3", "</arg_value>"),
        ("glm5_3", "<arg_value>"),
        ("gemma4_v10", "<|tool_call>"),
        ("gemma4_v10", "<tool_call|>"),
        ("muse_glimmer", " to=save<|message|>"),
        ("muse_glimmer", "<atem:function_calls>"),
        ("muse_glimmer", "</atem:parameter>"),
        ("muse_glimmer", "</atem:invoke>"),
        ("muse_glimmer", "</atem:function_calls>"),
    ],
    indirect=["model"],
)
def test_a_missing_opener_or_closer_is_supplied(model, dropped):
    call = model.written(*HELLO)
    for before, _, after in (call.partition(dropped), call.rpartition(dropped)):
        assert model.parts(before + after)[-1:] == [HELLO]


@only("qwen3_8")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a.py\n</parameter>", "a.py\n</path>"),
        ("hello\n</parameter>", "hello\n</text>"),
        ("<parameter=text>", "<parameter=path>"),
        ("<parameter=text>", '<parameter name="text">'),
        ("<function=save>", "<function=rm>"),
        ("hello", "hello\n</parameter>\n<parameter=other>\nmore"),
        ("hello\n</parameter>", "hello\n</function>\n</tool_call>\n<tool_call>\n<function=run>"),
        ("hello\n</parameter>", "hello\n<parameter=mode>\n1\n</parameter>"),
    ],
)
def test_what_could_be_read_in_two_ways_is_text(model, old, new):
    assert model.is_text(model.written(*HELLO).replace(old, new))


@only("qwen3", "llama3_1", "gptoss")
@pytest.mark.parametrize(
    "wrong", ['"a.py"}}, "x": "', r'"C:\dir\new"', r'"\ud800"', "1e999", '"a", "path": "b"', "[" * 99]
)
def test_malformed_json_is_text(model, wrong):
    assert model.is_text(model.written(*HELLO).replace('"a.py"', wrong))


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("qwen3", "<tool_call>{'name': 'run', 'arguments': {'cmd': 'ls',},}</tool_call>"),
        ("qwen3", '<tool_call>{"arguments": {"cmd": "l\\u0073"}, "name": "run"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": "{\\"cmd\\": \\"ls\\"}"}</tool_call>'),
        ("qwen3_8", "<tool_call><function=run><parameter=cmd>ls</parameter></function></tool_call>"),
        ("llama3_1", '{"type": "function", "name": "run", "parameters": {"cmd": "ls"}};'),
        ("gptoss", '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"cmd":"ls"}<|call|>'),
        ("gptoss", '<|channel|>analysis to=functions.run code<|message|>{"cmd":"ls"}'),
        ("gemma4_v10", '<|tool_call>call:run{ cmd: "ls" }<tool_call|>'),
    ],
    indirect=["model"],
)
def test_other_spellings_of_a_call(model, reply):
    assert model.parts(reply) == [LS]


@only("muse_glimmer")
def test_muse_may_name_a_tool_twice(model):
    assert model.parts(model.written("run.run", {"cmd": "ls"})) == [LS]
    assert model.is_text(model.written("save.run", {"cmd": "ls"}))
    assert model.parts(model.written("run.run", {}), [RUN, tool("run.run")]) == [("run.run", {})]


def test_several_calls_and_text_between_and_after_them(model):
    text = {
        "muse_glimmer": f"<|eom|>{_NEXT} to=user<|message|>Next.<|eom|>{_NEXT}",
        "gptoss": f"<|end|>{_NEXT}<|channel|>commentary<|message|>Next.<|end|>{_NEXT}",
    }.get(model.name, "\n\nNext.\n")
    reply = model.written(*LS) + model.real.join + model.written(*HELLO) + text + model.written(*LS)
    parts = model.parts(reply + text.removesuffix(_NEXT).rstrip())
    if model.name == "llama3_1":  # it has no marker, so JSON between two texts is a quotation
        assert parts == [LS, HELLO, ("text", f"Next.\n{model.written(*LS)}\n\nNext.")]
    else:
        assert parts == [LS, HELLO, ("text", "Next."), LS, ("text", "Next.")]
    assert model.parts(reply, parallel_calls=False) == [LS]


@only("qwen3", "qwen3_8", "glm4moe", "glm5_3", "gemma4_v10")
def test_calls_in_reasoning_count_only_if_they_end_the_reply(model):
    thought, _, closing = model.real.lead.partition("Hm.")
    call = model.written(*LS)
    mention = f"Hm. It opens with {model.real.opener} or '{{'."
    assert model.parts(f"{mention}\n{call}{call}\n", lead=thought) == [("reasoning", mention), LS, LS]
    assert model.parts(f"{call}{closing}Done.", lead=thought) == [("reasoning", call), ("text", "Done.")]
    assert model.parts(f"{call[:-25]}x{closing}{call}", lead=thought) == [("reasoning", f"{call[:-25]}x"), LS]
    assert model.parts(f"{call} No.", lead=thought) == [("reasoning", f"{call} No.")]
    assert model.parts(call, lead=thought, cut_off=True) == [("reasoning", call)]


@pytest.mark.parametrize(
    ("model", "closing"),
    [("muse_glimmer", "<|eom|>"), ("muse_glimmer", f"<|eom|>{_NEXT}"), ("gptoss", "<|end|>")],
    indirect=["model"],
)
def test_a_header_ends_unclosed_reasoning(model, closing):
    assert model.parts(model.written(*LS), lead=model.real.lead.replace(closing, "")) == [("reasoning", "Hm."), LS]


@only("qwen3", "qwen3_8", "llama3_1", "gemma4_v10", "glm5_3")
def test_an_unmarked_call_that_is_only_quoted_stays_text(model):
    call = model.written(*LS).removeprefix("<tool_call>").removeprefix("<|tool_call>").strip()
    assert model.is_text(f"Write {call} to list them.")
    assert model.is_text(f"Like this:\n```\n{call}\n```")
    assert model.parts(f"Now {call}") == [("text", "Now"), LS]
    assert model.is_text(call, [tool("run", strict=True, cmd=STRING)]) == (model.name != "llama3_1")


@pytest.mark.parametrize("long", ["a line\n" * 300, ["word"] * 300, {"k": "word " * 400}], ids=type)
def test_arguments_stream_as_they_are_written(model, long):
    schema = {"anyOf": [{"type": {str: "string", list: "array", dict: "object"}[type(long)]}, {"type": "null"}]}
    parser = model.prompt([tool("save", text=schema)]).new_parser()
    reply = model.real.lead + model.written("save", {"text": long})
    streamed = ""
    for start in range(0, len(reply), 200):
        new = "".join(each.text for each in parser.feed(reply[start : start + 200]) if each.name == "save")
        assert new or not 200 <= start < len(reply) - 200
        streamed += new
    assert json.loads(streamed + "".join(each.text for each in parser.finish(cut_off=False))) == {"text": long}


def test_a_call_that_is_cut_off_or_never_finished_is_not_presented(model):
    long = model.written("save", {"path": "a.py", "text": "word " * 40})
    first = model.real.lead + model.written(*LS) + model.real.join
    for end in range(long.index("save") + 5, long.rindex("word") + 5, 3):
        assert split(model.usual, [first + long[:end]], cut_off=True)[bool(model.real.lead) :] == [LS], long[:end]
    assert model.is_text(long[: long.rindex("word") + 4])


def test_the_start_of_a_reply_that_the_prompt_holds_is_not_repeated(model):
    assert split(model.prompt([RUN], answer_prefix='See {"na'), ['me": "Ada"}']) == [("text", 'me": "Ada"}')]


@pytest.mark.parametrize(
    ("model", "unit"),
    [
        *(("qwen3_8", unit) for unit in (" ", "tags", "end", "call", "sloppy")),
        *(("qwen3", unit) for unit in ('{"name": "', '{"arguments": ', "call")),
        *((name, unit) for name in ("muse_glimmer", "gptoss", "gemma4_v10") for unit in ("tags", "end")),
    ],
    indirect=["model"],
)
def test_the_work_is_linear_in_the_reply(model, unit):
    call = model.written(*HELLO)
    start, _, end = call.partition("hello")
    units = {"tags": "".join(model.real.markers + model.real.tags), "end": end + "x", "call": call}
    units["sloppy"] = call.replace("</parameter>\n", "", 1).replace("</function>", "")
    unit = units.get(unit, unit)

    def work(reply):
        counted = []
        sys.setprofile(lambda *event: counted.append(None))
        try:
            split(model.usual, [reply])
        finally:
            sys.setprofile(None)
        return len(counted)

    for before in ("", model.real.lead, model.real.lead + start):
        assert work(before + unit * 32 + end) < 5 * work(before + unit * 8 + end)


DEFINITIONS = {"$defs": {"word": STRING, "a/b c": {"$ref": "#/$defs/word"}, "loop": {"$ref": "#/$defs/loop"}}}
LEFT_OUT = object()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "[1]", "[1]"),
        (STRING, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["auto", 1]}, "1", 1),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "boolean"}, "True", True),
        (INTEGER, "3.0", 3),
        ({"type": "number"}, "many", "many"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
        (WORDS, "['red', \"it's\", 'a\\x00',]", ["red", "it's", "a\x00"]),
        ({"type": "object"}, "{'a': (True, None), 1: '\\U0001f642'}", {"a": [True, None], "1": "🙂"}),
        ({"$ref": "#/$defs/word"}, "1", "1"),
        ({"$ref": "#/$defs/a~1b%20c"}, "1", "1"),
        ({"$ref": "#/properties/other/anyOf/1/items"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"$ref": "#"}, "{'a': {}}", {"a": {}}),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "true", "true"),
        ({"oneOf": [{"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, {"type": "boolean"}]}, "1", "1"),
        ({"anyOf": [STRING, WORDS]}, '["a"]', ["a"]),
        ({"anyOf": [STRING, WORDS]}, "[a] " * 30, "[a] " * 30),
        ({"anyOf": [STRING, {"type": "number"}]}, "1.5", 1.5),
        ({"anyOf": [STRING, {"type": "number"}]}, "1.10", "1.10"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 30}, "1", 1),
        (INTEGER, "", LEFT_OUT),
        (INTEGER, "None", LEFT_OUT),
        (WORDS, " ", LEFT_OUT),
        ({"enum": ["C", "F"]}, "", LEFT_OUT),
        ({"type": "string", "minLength": 1}, "", LEFT_OUT),
    ],
)
def test_the_schema_gives_a_bare_argument_its_type(models, schema, text, value):
    tools = [Tool("f", "", {"properties": {"a": schema, "other": {"anyOf": [INTEGER, WORDS]}}} | DEFINITIONS)]
    for model in map(models, ["qwen3_8", "muse_glimmer", "glm5_3"]):
        expected = {} if value is LEFT_OUT else {"a": value}
        assert same(model.parts(model.written("f", {"a": text}), tools), [("f", expected)])


def test_arguments_of_another_type_are_converted_where_that_is_exact(model):
    tools = [tool("f", a=INTEGER, b=STRING, c=WORDS, d=INTEGER, e=INTEGER, optional="de")]
    call = model.written("f", {"a": "2", "b": 12, "c": '["x"]', "d": "", "e": None})
    assert same(model.parts(call, tools), [("f", {"a": 2, "b": "12", "c": ["x"]})])


@only("qwen3_8")
def test_an_optional_string_without_a_line_is_left_out(model):
    call = model.written("f", {"a": "", "b": ""}).replace("\n\n", "\n")
    assert model.parts(call, [tool("f", a=STRING, b=STRING, optional="b")]) == [("f", {"a": ""})]


def shape(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 2}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
UNION = {
    "oneOf": [{"$ref": "#/$defs/count"}, shape(op={"const": "word"}, value=SHORT), shape(op={"const": "all"})],
    "$defs": {"count": shape(op={"const": "count"}, value=DIGIT)},
}
POINTERS = shape(
    a={"type": "array", "items": shape(n=DIGIT, w=SHORT), "minItems": 1, "maxItems": 2},
    b={"type": "array", "items": {"$ref": "#/properties/a/items/properties/n"}, "maxItems": 1},
    c={"anyOf": [{"type": "null"}, {"$ref": "#/properties/a/items"}]},
)


def test_an_earlier_argument_picks_among_a_unions_shapes(model):
    for call in [("f", {"op": "count", "value": 1}), ("f", {"op": "word", "value": "1"})]:
        assert same(model.parts(model.written(*call), [Tool("f", "", UNION)]), [call])


@pytest.mark.parametrize("schema", [SCHEMA, UNION, POINTERS], ids=["plain", "union", "pointers"])
def test_whatever_a_forced_model_writes_matches_the_schema(model, schema):
    prompt = model.prompt([Tool("f", "", schema, strict=True)], forced_tool="f")
    for seed in range(6):
        ((name, arguments),) = [part for part in split(prompt, [model.babble(prompt, seed)]) if part[0] != "reasoning"]
        assert name == "f"
        jsonschema.validate(arguments, schema)


def test_the_grammar_allows_what_the_template_writes(model):
    arguments = {"a": [{"n": 1, "w": "<"}, {"n": 2, "w": ""}], "b": [], "c": None}
    prompt = model.prompt(
        [Tool("f", "", POINTERS, strict=True), SAVE], reasoning=Reasoning("thinking", True) if model.real.lead else None
    )
    assert model.allows(prompt, model.real.lead + model.written("f", arguments)) == 0
    assert model.allows(prompt, model.real.lead + model.written("f", arguments | {"b": [10]}))
    quoting = {"path": "", "text": "a\n</parameter>\n  b</atem:parameter>\nc"}
    assert model.allows(prompt, model.real.lead + model.written("save", quoting)) == 0


@pytest.mark.parametrize(
    "unenforceable",
    [
        {"type": "array", "items": {"type": "string", "pattern": "^(?!-)[a-z]+$"}},
        {
            "type": "array",
            "items": {"type": "string", "pattern": r"^(\w)\1$", "format": "nickname"},
            "uniqueItems": True,
        },
        {"type": "array", "items": {"anyOf": [STRING, {"type": "object", "patternProperties": {"(?<=a)": {}}}]}},
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(model, unenforceable):
    prompt = model.prompt([tool("mail", pattern=unenforceable)], tool_choice="required")
    assert model.allows(prompt, model.real.lead + model.written("mail", {"pattern": ["aa"]})) == 0
    assert model.allows(prompt, model.real.lead + model.written("mail", {"pattern": [1]}))
    with pytest.raises(DFlash2Error, match="cannot be enforced"):
        model.prompt([tool("mail", strict=True, pattern=unenforceable)])


def test_a_broken_schema_is_relaxed_too(model):
    broken = tool("f", a={"type": "array", "items": {"$ref": "#/absent"}}, b={"type": "integer", "minimum": "1"})
    prompt = model.prompt([broken], tool_choice="required")
    assert model.allows(prompt, model.real.lead + model.written("f", {"a": [1], "b": 2})) == 0


def test_a_history_keeps_each_of_several_calls_with_its_result(model):
    calls = [past_call("run", {"cmd": "first"}, "a"), past_call("run", {"cmd": "second"}, "b")]
    history = [*HI, {"role": "assistant", "content": "Two.", "reasoning_content": "Ponder.", "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": each, "content": f"result {each}"} for each in "ba"]
    prompt = model.prompt([RUN], history)
    text = model.tokenizer.decode(prompt.tokens, model.tokenizer.special_tokens)
    text = text[text.index("Hi") :]
    assert text.rindex("first") < text.index("result a")
    assert text.rindex("second") < text.index("result b")
    assert "Two." in text
    assert ("Ponder." in text) == (model.name != "llama3_1")


@pytest.mark.parametrize(
    ("model", "start"),
    [("gptoss", "<|channel|>final<|message|>"), ("gemma4_v10", ""), ("glm4moe", "")],
    indirect=["model"],
)
def test_reasoning_is_set_apart_and_free_of_the_answers_schema(model, start):
    prompt = model.prompt(schema=shape(n=DIGIT), reasoning=Reasoning("thinking", True))
    reply = model.real.lead + start + '{"n": 1}'
    assert model.allows(prompt, reply) == 0
    assert split(prompt, reply) == [("reasoning", "Hm."), ("text", '{"n": 1}')]


@only("qwen3_8")
def test_beside_a_custom_tool_long_calls_come_whole_in_any_order_and_stop_after_one_if_asked(model, model_folder):
    llm = real_actor(model_folder, model.name)
    long = ("save", {"text": "word " * 40, "path": "a.py"})  # not in the declared order
    broken = model.written(*long).replace("=path", "=text")
    llm.says = model.real.lead + "\n".join([broken, model.written(*long), model.written(*LS)])
    for parallel, calls in ((True, [long, LS]), (False, [long])):
        tools = [RUN.described(), SAVE.described(), {"type": "custom", "custom": {"name": "patch"}}]
        *pieces, last = llm.stream(HI, SamplingParams(1000), tools=tools, parallel_tool_calls=parallel)
        assert [(call.name, call.arguments) for call in last.reply.tool_calls] == calls
        assert [call for piece in [*pieces, last] for call in piece.tool_calls] == last.reply.tool_calls
        assert (last.reply.content, last.reply.finish_reason) == (broken, "stop")
        assert (last.reply.text == llm.says) == parallel
