"""The real SmolLM3-3B finishes an agent's task of two dependent tool calls. It takes a few minutes on two cores:

    SMOLLM3=SmolLM3-3B-Q4_K_M.gguf ./test tests/real_smollm3.py

The server gets no flag but its port, so it samples as the model's file says. Each request has a seed.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys

import anthropic
import openai
import pytest

MODEL = os.environ.get("SMOLLM3", "ggml-org/SmolLM3-3B-GGUF:Q4_K_M")
SEED = int(os.environ.get("SEED", 0))
TASK = "What is the status of the latest order of the customer ann@example.com?"
TOOLS = {
    "latest_order": ("Get the id of a customer's latest order", "email"),
    "order_status": ("Get the status of an order by its id", "order_id"),
}
RESULTS = {
    ("latest_order", "ann@example.com"): '{"order_id": "A-7391"}',
    ("order_status", "A-7391"): '{"status": "shipped", "carrier": "DHL"}',
}
MAX_TURNS = 4


def schema(argument):
    return {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}


def run_tool(name, arguments):
    return RESULTS.get((name, *arguments.values()), '{"error": "unknown"}')


@contextlib.contextmanager
def served(*flags):
    command = [sys.executable, "-m", "dflash2", "serve", "--model", MODEL, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "Serving" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            assert "transformers" not in log
            yield log.split()[-1]
        finally:
            process.terminate()
            process.wait()


@pytest.fixture(scope="module")
def url():
    with served() as url:
        yield url


@functools.cache
def through_openai(url, thinking, stream):
    """The calls as (name, arguments), the reasoning of each turn, and the answer."""
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    tools = [
        {"type": "function", "function": {"name": name, "description": text, "parameters": schema(argument)}}
        for name, (text, argument) in TOOLS.items()
    ]
    options = {"model": "any", "tools": tools, "seed": SEED} | ({} if thinking else {"reasoning_effort": "none"})
    messages = [{"role": "user", "content": TASK}]
    calls, reasoning = [], []
    for _ in range(MAX_TURNS):
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(messages=messages, stream=True, **options):
                state.handle_chunk(chunk)
            message = state.get_final_completion().choices[0].message
        else:
            message = completions.create(messages=messages, **options).choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        reasoning.append(getattr(message, "reasoning_content", ""))
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(*calls[-1])})
    return calls, reasoning, message.content


def through_anthropic(url, thinking, stream):
    api = anthropic.Anthropic(base_url=url, api_key="none").messages
    tools = [
        {"name": name, "description": text, "input_schema": schema(argument)}
        for name, (text, argument) in TOOLS.items()
    ]
    options = {"model": "any", "tools": tools, "max_tokens": 4096, "extra_body": {"seed": SEED}}
    options["thinking"] = {"type": "adaptive" if thinking else "disabled"}
    messages = [{"role": "user", "content": TASK}]
    calls, reasoning = [], []
    for _ in range(MAX_TURNS):
        if stream:
            with api.stream(messages=messages, **options) as events:
                blocks = events.get_final_message().content
        else:
            blocks = api.create(messages=messages, **options).content
        reasoning.append("".join(block.thinking for block in blocks if block.type == "thinking"))
        if not (uses := [block for block in blocks if block.type == "tool_use"]):
            break
        calls += [(use.name, use.input) for use in uses]
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": run_tool(use.name, use.input)} for use in uses
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return calls, reasoning, "".join(block.text for block in blocks if block.type == "text")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [through_openai, through_anthropic])
@pytest.mark.parametrize("thinking", [False, True])
def test_two_dependent_calls_lead_to_the_right_answer(url, thinking, agent, stream):
    calls, reasoning, answer = agent(url, thinking, stream)
    assert calls == [("latest_order", {"email": "ann@example.com"}), ("order_status", {"order_id": "A-7391"})]
    assert "shipped" in answer.lower()
    assert "<" not in answer
    assert any(reasoning) == thinking


def test_speculation_equals_plain_decoding(url):
    with served("--strategy", "plain") as plain:
        for thinking in (False, True):
            assert through_openai(url, thinking, False) == through_openai(plain, thinking, False)
