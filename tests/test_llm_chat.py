"""Tools, reasoning, schemas and histories in the library, which shares its request path with the server."""

import importlib.util
import io
import json
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from helpers import tiny
from helpers.chat_formats import CALLS, FAMILIES, SCHEMA, TEXT, THOUGHT
from helpers.serving import CHAT, HI, Actor, serving

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli import main
from dflash2.config.options import Speculation

WEATHER = {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}}
REAL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln", "days": 1}'}}
AGENT_HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "reasoning": "I must look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Dry"},
    {"role": "assistant", "content": "No.", "tool_calls": None},
    {"role": "user", "content": "Sure?"},
]


@pytest.fixture
def actor(model_folder):
    """A scripted model with a family's small template, or with the real template of that name."""

    def make(name, **options):
        FAMILIES.get(name, FAMILIES["muse" if "muse" in name else "qwen3"]).save(model_folder)
        if name not in FAMILIES:
            shutil.copy(REAL_TEMPLATES / f"{name}.jinja", model_folder / "chat_template.jinja")
        return Actor(model_folder, **options)

    return make


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_split_into_reasoning_content_and_calls(actor, name):
    llm = actor(name)
    family = FAMILIES[name]
    llm.says = family.reply
    params = SamplingParams(1000)
    pieces = list(llm.stream(HI, params, tools=[WEATHER]))
    streamed = pieces[-1].reply
    for reply in (streamed, llm.chat(HI, params, tools=[WEATHER]), llm.batch([HI], params, tools=[WEATHER])[0]):
        assert (reply.content, reply.reasoning) == (TEXT, THOUGHT if family.thought else "")
        assert [(call.name, call.arguments) for call in reply.tool_calls] == CALLS[: len(family.calls)]
        assert reply.text == llm.tokenizer.decode(reply.token_ids[:-1], llm.tokenizer.special_tokens)
        assert reply.stats.acceptance_length > 4
    assert "".join(piece.content for piece in pieces) == streamed.content
    assert "".join(piece.reasoning for piece in pieces) == streamed.reasoning
    assert [call for piece in pieces for call in piece.tool_calls] == streamed.tool_calls


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_8", "muse_glimmer"])
def test_the_library_and_the_server_render_a_history_alike(actor, name):
    llm = actor(name)
    llm.says = FAMILIES.get(name, FAMILIES["qwen3.5"]).reply
    message = llm.chat(HI, tools=[WEATHER]).message
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in message.get("tool_calls", ())]
    with serving(llm) as client:
        for history in (AGENT_HISTORY, [*HI, message, *results, *HI]):
            llm.chat(history, SamplingParams(1), tools=[WEATHER])
            in_library = llm.heard
            assert client.send(CHAT, {"messages": history, "tools": [WEATHER], "max_tokens": 1})[0] == 200
            assert llm.heard == in_library
            assert "weather" in in_library


@pytest.mark.parametrize(
    ("template", "asked", "rendered"),
    [
        ("qwen3_8", "minimal", "set to low"),
        ("qwen3_8", "high", "set to xhigh"),
        ("qwen3_8", "max", "set to xhigh"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("glm5_3", "minimal", "Effort: Low"),  # the template itself would fall back to Max
        ("glm5_3", "medium", "Effort: High"),
        ("mistral_large_4", "max", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "minimal", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("muse_glimmer", "low", "strength: low"),
    ],
)
def test_an_effort_is_mapped_to_the_nearest_level_that_the_template_knows(actor, template, asked, rendered):
    llm = actor(template)
    llm.chat(HI, SamplingParams(1), reasoning_effort=asked)
    assert rendered in llm.heard


def test_a_default_effort_gives_way_to_a_requests_own(actor):
    llm = actor("qwen3_8", reasoning_effort="low")
    with serving(llm, reasoning_effort="low") as client:
        for own, rendered in [
            ({}, "set to low"),
            ({"reasoning_effort": "high"}, "set to xhigh"),
            ({"chat_template_kwargs": {"enable_thinking": False}}, "<think>\n\n</think>"),
        ]:
            llm.chat(HI, SamplingParams(1), **own)
            assert rendered in llm.heard
            client.send(CHAT, {"messages": [*HI, *HI], "max_tokens": 1} | own)
            assert (rendered in llm.heard, llm.heard.count("Hi")) == (True, 2)


def test_the_chat_command_keeps_raw_reasoning_out_of_the_history(actor, monkeypatch):
    llm = actor("qwen3")
    llm.says = FAMILIES["qwen3"].thought + TEXT
    given = {}
    monkeypatch.setattr("dflash2.llm.LLM", lambda **options: given.update(options) or llm)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    assert main(["chat", "--reasoning-effort", "low", "--revision", "v2"]) == 0
    assert (given["reasoning_effort"], given["revision"]) == ("low", "v2")
    assert TEXT in llm.heard
    assert "think>" not in llm.heard


def test_a_drafter_trained_with_thinking_off_is_named_once_when_the_model_reasons(actor, monkeypatch, caplog):
    llm = actor("qwen3")
    monkeypatch.setattr(type(llm._loaded.files), "drafter_trained_without_thinking", True)
    llm._speculation = Speculation("auto")
    with serving(llm) as client:
        client.chat(reasoning_effort="none")
        assert "thinking off" not in caplog.text
        client.chat()
        client.chat()
    assert caplog.text.count("trained with thinking off") == 1


@pytest.mark.parametrize("prompt", [HI, "JSON:"])
def test_a_schema_holds_and_speculation_changes_nothing(saved, prompt):
    params = SamplingParams(150, 1.0, seed=3, json_schema=SCHEMA, ignore_eos=True)
    folder = saved("llama")[1]
    plain, fast = (LLM(folder, strategy=each).batch([prompt], params)[0] for each in ("plain", "lookup"))
    jsonschema.validate(json.loads(plain.content), SCHEMA)
    assert (fast.token_ids, fast.finish_reason) == (plain.token_ids, "stop")


def test_a_forced_tool_is_called(model_folder):
    tiny.edit_json(model_folder / "config.json", max_position_embeddings=1024)
    llm = LLM(model_folder, strategy="plain")
    clock = {"type": "function", "function": {"name": "clock"}}
    (call,) = llm.chat(HI, SamplingParams(70), tools=[clock], tool_choice=clock).tool_calls
    assert (call.name, call.arguments) == ("clock", {})


def test_logprobs_are_the_models_own(saved):
    model, folder = saved("llama")
    llm = LLM(folder, strategy="lookup", width=8)
    prompt = llm.tokenizer.encode("Hi")
    reply = llm.generate(prompt, SamplingParams(30, logprobs=3, frequency_penalty=-2))
    expected = model(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
    assert reply.stats.acceptance_length > 2
    for token, entry, row in zip(reply.token_ids, reply.logprobs, expected, strict=True):
        assert (entry.token_id, list(entry.top_logprobs)) == (token, row.topk(3).indices.tolist())
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
    assert llm.generate(prompt, SamplingParams(2)).logprobs is None


@pytest.mark.parametrize("right", [0, 2, 5])
@pytest.mark.parametrize(
    ("options", "text", "tokens", "reason"),
    [
        ({}, "a.b.", 5, "stop"),
        ({"ignore_eos": True}, "a.b.c.d", 8, "length"),
        ({"min_tokens": 4}, "a.b.", 5, "stop"),
        ({"min_tokens": 5, "logit_bias": {0: 0.5}}, "a.b.!c.d", 8, "length"),
        ({"min_tokens": 1, "stop": "."}, "a", 2, "stop"),
        ({"min_tokens": 2, "stop": "."}, "a.b", 4, "stop"),
    ],
)
def test_min_tokens_and_ignore_eos(actor, right, options, text, tokens, reason):
    llm = actor("taught")
    llm.says = "a.b.<end>c.d"
    llm.right = right
    reply = llm.chat(HI, SamplingParams(8, **options))
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == (text, tokens, reason)
    assert tiny.END not in reply.token_ids[: options.get("min_tokens", 0)]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (HI, {"tools": [{"function": {}}]}, "`tools.0.function.*name` is missing"),
        (HI, {"tools": WEATHER}, "`tools` must be a list"),
        (HI, {"tool_choice": "weather"}, "`tool_choice` cannot be 'weather'"),
        (HI, {"tool_choice": "required"}, "Add that tool"),
        (HI, {"reasoning_effort": "huge"}, "cannot be 'huge'.*minimal"),
        (HI, {"reasoning_effort": "high"}, "which this model cannot do"),
        (HI, {"chat_template_kwargs": "x"}, "must be an object"),
        ([{"role": "assistant", "tool_calls": ["f"]}], {}, "`messages.0.tool_calls.0` must be an object"),
        ("raw", {"tools": [WEATHER]}, "tools applies to a list of messages"),
    ],
)
def test_bad_chat_options_are_named(actor, prompt, options, message):
    with pytest.raises(DFlash2Error, match=message):
        next(actor("taught").stream(prompt, **options))


def test_openais_wrapper_is_not_taken_for_a_schema():
    with pytest.raises(DFlash2Error, match="the schema itself"):
        SamplingParams(json_schema={"name": "answer", "schema": SCHEMA})
