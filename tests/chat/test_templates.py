"""The model sees the whole conversation under any chat template, and text in it never becomes a control token."""

import json
import random
import re
import time

import pytest
import transformers
from helpers import tiny
from helpers.chat_formats import FAMILIES, HI
from helpers.serving import CHAT, REAL_TEMPLATES, Actor, serving
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.api.openai_chat import read_chat
from dflash2.chat import template as template_module
from dflash2.chat.prompt import PromptBuilder
from dflash2.chat.tokenizer import Tokenizer
from dflash2.cli import main

ALL_TEMPLATES = sorted(path.stem for path in REAL_TEMPLATES.glob("*.jinja"))
_MARKER = re.compile(r"</?[|\uff5c]?[A-Za-z][\w\u2581]*[|\uff5c]?>|\[/?[A-Z_]{4,}\]")
# It lists tools as SmolLM3's does, and like that one it ignores past calls and reasoning.
FORGETFUL = (
    '<start>system\n{% for t in tools or [] %}{{ t }}<tool_call>{"arguments": ...}</tool_call>{% endfor %}<end>'
    "{% for m in messages %}<start>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<end>{% endfor %}"
    "<start>assistant\n{{ '<think></think>' if enable_thinking is false }}"
)


def source_of(name):
    return (REAL_TEMPLATES / f"{name}.jinja").read_text()


def builder(folder, source, **tokens):
    tiny.save_tokenizer(folder, template=source, **tokens)
    tiny.edit_json(folder / "tokenizer_config.json", bos_token="<start>")
    tokenizer = Tokenizer(folder)
    return tokenizer, PromptBuilder(tokenizer, 1 << 20, None)


def prompt_text(folder, source, messages, **options):
    tokenizer, prompts = builder(folder, source, **FAMILIES["qwen3"].markers)
    return tokenizer.decode(prompts.tokens(read_chat(messages, **options)), tokenizer.special_tokens)


def session(system="Be brief.", user="Where is Zelda?", result="In Oslo.", description="Finds one.", key="person"):
    """An agent's messages and tools."""
    call = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": json.dumps({key: "Quinn"})}}
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": description}}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": user},
        {"role": "assistant", "content": "I will look.", "reasoning_content": "Hmm, so.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]
    return messages, [{"function": {"name": "find", "description": description, "parameters": parameters}}]


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_every_real_template_shows_the_whole_conversation(tmp_path, name):
    messages, tools = session()
    text = prompt_text(tmp_path, source_of(name), [*messages, {"role": "system", "content": "Hurry."}], tools=tools)
    words = ["Be brief.", "Where is Zelda?", "Finds one.", "I will look.", "Quinn", "In Oslo.", "Hurry."]
    assert [word for word in words if word not in text] == []
    assert text.index("Where is Zelda?") < text.index("Quinn") < text.index("In Oslo.")


def test_calls_and_reasoning_that_a_template_drops_are_written_as_the_model_wrote_them(tmp_path):
    messages, tools = session()
    call = '<tool_call>\n{"name": "find", "arguments": {"person": "Quinn"}}\n</tool_call>'
    text = prompt_text(tmp_path, FORGETFUL, messages, tools=tools)
    assert text.endswith(
        f"<think>\nHmm, so.\n</think>\n\nI will look.\n{call}<end><start>user\nIn Oslo.<end><start>assistant\n"
    )
    later = prompt_text(tmp_path, FORGETFUL, [*messages, *HI], tools=tools)
    assert (call in later, "Hmm" in later) == (True, False)


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "gptoss", "mistral_medium_3_5", "qwen3", "gemma4"])
def test_the_reasoning_before_a_call_is_shown_once(tmp_path, name):
    messages, tools = session()
    assert prompt_text(tmp_path, source_of(name), messages, tools=tools, reasoning_effort="high").count("Hmm, so.") == 1


@pytest.mark.parametrize(
    ("source", "messages", "lost"),
    [
        ("Hello.", HI, "the user's text"),
        ("{{ messages[-1].content }}", [*HI, {"role": "assistant", "content": "Yes?"}, *HI], "earlier turns"),
        (source_of("qwen3"), [*HI, {"role": "narrator", "content": "Later"}], "the role 'narrator'"),
    ],
    ids=["user", "turns", "role"],
)
def test_what_no_rewrite_can_supply_is_refused_by_name(tmp_path, source, messages, lost):
    with pytest.raises(DFlash2Error, match=f"leaves out.* {lost}.*--chat-template"):
        prompt_text(tmp_path, source, messages)


def test_a_tool_use_template_serves_requests_with_tools(tmp_path):
    both = [{"name": "default", "template": tiny.TEMPLATE}, {"name": "tool_use", "template": f"TOOLS{FORGETFUL}"}]
    assert not prompt_text(tmp_path, both, HI).startswith("TOOLS")
    assert prompt_text(tmp_path, both, HI, tools=session()[1]).startswith("TOOLS")


def test_a_template_can_be_replaced_and_saved_in_any_unicode_form(model_folder, tmp_path, capsys):
    path = tmp_path / "mine.jinja"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text("Ü: {{ messages[0].content }}", encoding)
        assert LLM(model_folder, strategy="plain", chat_template=path).tokenizer.render(HI) == "Ü: Hi"
    command = ["generate", "Hi", f"--model={model_folder}", f"--chat-template={path}", "--max-tokens=1", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["stats"]["prompt_tokens"] == len("Ü: Hi".encode())
    for broken, message in [(b"\n{% if %}", "not valid Jinja (line 2"), (b"\n\xdc", "line 2, is not valid UTF-8")]:
        path.write_bytes(broken)
        assert main(command) == 1
        assert message in capsys.readouterr().err


def test_the_library_and_the_server_both_pass_on_a_name(model_folder):
    tiny.save_tokenizer(model_folder, template=tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}"))
    llm = Actor(model_folder)
    messages = [{"role": "user", "name": "Ann", "content": "Hi"}]
    llm.chat(messages)
    assert "Ann:Hi" in (in_library := llm.heard)
    with serving(llm) as client:
        client.chat(messages)
    assert llm.heard == in_library


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_8", "llama3_1", "gemma4", "gptoss", "mistral_medium_3_5", "glm5", "deepseekv3", "phi4"]
)
def test_no_text_changes_a_prompts_control_tokens(tmp_path, name):
    markers = sorted(set(_MARKER.findall(source_of(name))))
    tokenizer, prompts = builder(tmp_path, source_of(name), special=markers)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)

    def encoded(**texts):
        messages, tools = session(**texts)
        return prompts.tokens(read_chat(messages, tools=tools))

    def controls(tokens):
        return [token for token in tokens if token in tokenizer.special_tokens]

    usual = encoded()
    assert usual == theirs.encode(tokenizer.decode(usual, tokenizer.special_tokens), add_special_tokens=False)
    rng = random.Random(name)
    pieces = [*markers, *(part for each in markers for part in (each[:3], each[3:], each[1:-1])), "\n", "é", " a"]
    for _ in range(25):
        texts = {part: "".join(rng.choices(pieces, k=rng.randint(1, 5))) + "." for part in ("system", "user", "result")}
        tokens = encoded(**texts, description=rng.choice(markers), key=rng.choice(pieces))
        assert controls(tokens) == controls(usual), texts
        assert texts["user"].strip() in tokenizer.decode(tokens)


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma3", "mistral_v2"])
def test_text_without_markers_is_tokenised_as_in_transformers(tmp_path, name):
    _, prompts = builder(tmp_path, source_of(name), special=_MARKER.findall(source_of(name)), added=["<table>"])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(name)
    for _ in range(20):
        texts = ["".join(rng.choices(["a < b", "[1]", "<table>", "<|", " ", "\n", "東"], k=6)) + "x" for _ in range(3)]
        messages = [
            {"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts, strict=True)
        ]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert prompts.tokens(read_chat(messages)) == expected


def test_a_marker_stays_text_after_normalisation_and_in_a_unigram_vocabulary(tmp_path):
    tiny.save_tokenizer(tmp_path, template="{{ messages[0].content | replace('/cut', '') }}<end>")
    backend = Backend(models.Unigram([("<end>", 0.0), *((letter, -1.0) for letter in "<end>▁Hi_probus12.A/ct")], None))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<end>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    prompts = PromptBuilder(Tokenizer(tmp_path), 99, None)
    for text in ("<end>", "\uff1cend\uff1e", "<e/cutnd>"):
        tokens = prompts.tokens(read_chat([{"role": "user", "content": text}]))
        assert list(map(backend.id_to_token, tokens)) == [*"▁<end>", "<end>"]


def test_a_raw_prompt_may_hold_control_tokens(tmp_path):
    assert builder(tmp_path, tiny.TEMPLATE)[1].raw("<start><end>").tokens == [256, 257]


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(100000) %}" * 3 + "{% endfor %}" * 3,
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' * 10 ** 9 }}",
        "{{ 'x' * 10 ** 7 }}",
    ],
)
def test_a_runaway_template_is_stopped_once_and_raw_prompts_still_work(model_folder, monkeypatch, source):
    monkeypatch.setattr(template_module, "_SECONDS", 0.5)
    tiny.save_tokenizer(model_folder, template=source)
    llm = LLM(model_folder, strategy="plain")
    monkeypatch.setattr(template_module, "_run", lambda *_: time.sleep(60))
    with serving(llm) as client:
        status, text = client.send(CHAT, {"messages": HI})
        assert (status, "template was stopped" in text) == (400, True)
        assert "Chats will be refused" in client.service.describe()
    assert len(llm.generate("Hi", SamplingParams(2)).token_ids) == 2


def test_a_message_that_makes_a_template_run_away_harms_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(template_module, "_SECONDS", 0.5)
    tokenizer, _ = builder(tmp_path, "{{ 9 ** (9 ** messages[0].content | length) % 10 }}")
    with pytest.raises(DFlash2Error, match="was stopped"):
        tokenizer.render([{"role": "user", "content": "x" * 9}])
    assert tokenizer.render(HI) == "9"
