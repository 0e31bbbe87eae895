"""The official clients against a real server, whose model says what each test tells it to."""

import contextlib
import functools
import json
import shutil

import anthropic
import openai
import pytest
from helpers.chat_formats import CALLS, FAMILIES, SCHEMA, TEXT, THOUGHT
from helpers.serving import HI, Actor, serving

from dflash2.server import worker

FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function"} | FUNCTION]
MESSAGE_TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": SCHEMA}]


@pytest.fixture(scope="module")
def servers(saved, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            folder = shutil.copytree(saved("llama")[1], tmp_path_factory.mktemp("served") / name)
            client = stack.enter_context(serving(Actor(FAMILIES[name].save(folder))))
            client.family = FAMILIES[name]
            return client

        yield start


@pytest.fixture
def server(servers, monkeypatch):
    """Gives a family's server, which streams every pass by itself."""
    monkeypatch.setattr(worker, "_DELIVERY_SECONDS", 0)

    def server(name="qwen3", says=None, right=5):
        client = servers(name)
        client.llm.says = client.family.reply if says is None else says
        client.llm.right = right
        client.llm.before_pass = lambda: None
        return client

    return server


def chat(client, stream, messages=HI, **options):
    if not stream:
        return client.chat(messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat(messages, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk.model_copy(update={"choices": [c for c in chunk.choices if not c.finish_reason]}))
        for choice in (choice for choice in chunk.choices if choice.finish_reason):  # the helper raises on "length"
            state.current_completion_snapshot.choices[choice.index].finish_reason = choice.finish_reason
    return state.current_completion_snapshot


def respond(client, stream, **options):
    if not stream:
        return client.openai.responses.create(model="any", **options)
    with client.openai.responses.stream(model="any", **options) as events:
        events = list(events)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    assert [e.item.id for e in events if e.type == "response.output_item.done"] == [item.id for item in response.output]
    return response


def message(client, stream, messages=HI, max_tokens=999, **options):
    options |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return client.anthropic.messages.create(**options)
    with client.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
each_family = pytest.mark.parametrize("name", FAMILIES)


def assert_heard_the_results(client):
    family = client.family
    heard = client.llm.heard
    assert heard.index("The forecast.") < heard.index(TEXT) < heard.index("Köln") < heard.index("Rain 0")
    assert (THOUGHT in heard) == bool(family.thought)
    assert heard.count("Rain") == len(family.calls)


@both_ways
@each_family
def test_a_tool_round_trip_through_chat_completions(server, name, stream):
    client = server(name)
    (choice,) = chat(client, stream, tools=CHAT_TOOLS).choices
    said = choice.message
    calls = choice.message.tool_calls
    assert (choice.finish_reason, said.content) == ("tool_calls", TEXT)
    assert getattr(said, "reasoning_content", None) == (THOUGHT if client.family.thought else None)
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS[: len(client.family.calls)]

    client.llm.says = client.family.thought + client.family.text
    results = [{"role": "tool", "tool_call_id": call.id, "content": f"Rain {i}"} for i, call in enumerate(calls)]
    answer = chat(client, stream, [*HI, said.model_dump(), *results], tools=CHAT_TOOLS)
    assert (answer.choices[0].finish_reason, answer.choices[0].message.content) == ("stop", TEXT)
    assert answer.usage.prompt_tokens_details.cached_tokens > 300
    assert_heard_the_results(client)


@both_ways
@each_family
def test_a_tool_round_trip_through_responses(server, name, stream):
    client = server(name)
    first = respond(client, stream, input="Hi", instructions="Be brief.", tools=RESPONSE_TOOLS)
    calls = [item for item in first.output if item.type == "function_call"]
    thoughts = [item.content[0].text for item in first.output if item.type == "reasoning"]
    assert (first.status, first.output_text, thoughts) == ("completed", TEXT, [THOUGHT] * bool(client.family.thought))
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS[: len(client.family.calls)]
    assert "Be brief." in client.llm.heard
    count = client.openai.responses.input_tokens.count(input="Hi", instructions="Be brief.", tools=RESPONSE_TOOLS)
    assert count.input_tokens == first.usage.input_tokens

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": f"Rain {i}"} for i, c in enumerate(calls)
    ]
    respond(client, stream, input=[*HI, *first.output, *results], tools=RESPONSE_TOOLS, store=False)
    assert_heard_the_results(client)


@both_ways
@each_family
def test_a_tool_round_trip_through_messages(server, name, stream):
    client = server(name)
    first = message(client, stream, tools=MESSAGE_TOOLS, system="Be brief.")
    calls = [block for block in first.content if block.type == "tool_use"]
    prose = [getattr(block, block.type) for block in first.content if block not in calls]
    assert (first.stop_reason, prose) == ("tool_use", [THOUGHT] * bool(client.family.thought) + [TEXT])
    assert [(call.name, call.input) for call in calls] == CALLS[: len(client.family.calls)]

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"Rain {i}"} for i, c in enumerate(calls)]
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    usage = message(client, stream, history, tools=MESSAGE_TOOLS, system="Be brief.").usage
    assert_heard_the_results(client)
    count = client.anthropic.messages.count_tokens(
        model="any", messages=history, tools=MESSAGE_TOOLS, system="Be brief."
    )
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens > usage.input_tokens


@both_ways
def test_a_limit_inside_a_call_finishes_as_length_without_the_call(server, stream):
    client = server()
    limit = len(client.llm._loaded.tokenizer.encode(client.family.thought + TEXT)) + 40
    (choice,) = chat(client, stream, tools=CHAT_TOOLS, max_tokens=limit).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("length", TEXT, None)
    response = respond(client, stream, input="Hi", tools=RESPONSE_TOOLS, max_output_tokens=limit)
    assert (response.incomplete_details.reason, response.output[-1].type) == ("max_output_tokens", "message")
    answer = message(client, stream, max_tokens=limit, tools=MESSAGE_TOOLS)
    assert (answer.stop_reason, answer.content[-1].type) == ("max_tokens", "text")


@both_ways
@pytest.mark.parametrize("right", [0, 3, 5])
def test_a_stop_inside_reasoning_leaves_tokens_logprobs_and_usage_in_step(server, stream, right):
    client = server(says="<think>abcdefgh stop here</think>answer", right=right)
    answer = chat(client, stream, stop=" stop", logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    details = answer.usage.completion_tokens_details
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("abcdefgh", "", "stop")
    assert "".join(each.token for each in choice.logprobs.content) == "<think>abcdefgh stop"
    assert len(choice.logprobs.content) == answer.usage.completion_tokens == 14 >= details.reasoning_tokens >= 13
    assert details.accepted_prediction_tokens == 13 - 13 // (right + 1)
    stopped = message(client, stream, stop_sequences=["never", " stop"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.usage.output_tokens) == ("stop_sequence", " stop", 14)


@pytest.mark.parametrize("offset", range(6))
def test_the_first_token_after_reasoning_is_constrained_at_every_offset(server, offset, caplog):
    client = server(says=f'<think>{"x" * offset}</think>\n\n`"a": 1}} and more')
    schema = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}
    answer = client.chat(response_format=schema)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ('{"a": 1}', "stop")
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens >= 8
    assert answer.usage.completion_tokens_details.rejected_prediction_tokens > 0
    assert not caplog.text


def test_each_api_enforces_a_schema_and_a_forced_tool(server):
    client = server("taught", "Never mind.")
    schema = {"const": {"a": 1}}
    answers = [
        respond(client, False, input="Hi", text={"format": {"type": "json_schema", "name": "n", "schema": schema}}),
        message(client, False, output_config={"format": {"type": "json_schema", "schema": schema}}),
    ]
    assert json.loads(answers[0].output_text) == json.loads(answers[1].content[0].text) == {"a": 1}
    named = {"name": "weather"}
    calls = [
        client.chat(tools=CHAT_TOOLS, tool_choice={"type": "function", "function": named})
        .choices[0]
        .message.tool_calls,
        respond(client, False, input="Hi", tools=RESPONSE_TOOLS, tool_choice={"type": "function"} | named).output,
        message(client, False, tools=MESSAGE_TOOLS, tool_choice={"type": "tool"} | named).content,
    ]
    assert [getattr(call, "function", call).name for (call,) in calls] == ["weather"] * 3
    assert client.chat(tools=CHAT_TOOLS, tool_choice="none").choices[0].message.content == "Never mind."
    assert "weather" not in client.llm.heard


@pytest.mark.parametrize("kind", ["json_schema", "json_object"])
@pytest.mark.parametrize("place", [{"schema": {"const": 7}}, {"json_schema": {"schema": {"const": 7}}}])
def test_a_schema_is_enforced_in_either_place(server, kind, place):
    client = server("taught", "{}")
    form = {"type": kind} | place
    assert client.chat(response_format=form).choices[0].message.content == "7"
    assert respond(client, False, input="Hi", text={"format": form}).output_text == "7"
    assert client.chat(response_format={"type": "json_object"}).choices[0].message.content == "{}"


def test_empty_parameters_mean_none_and_anthropics_key_for_them_is_read(server):
    client = server("taught", '<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>')
    tool = {"type": "function", "name": "now", "parameters": {}}
    assert respond(client, False, input="Hi", tools=[tool], tool_choice=tool).output[0].arguments == "{}"
    tools = [{"name": "now", "input_schema": {}}]
    forced = {"type": "tool", "name": "now"}
    assert message(client, False, tools=tools, tool_choice=forced).content[0].input == {}
    client.chat(tools=[{"type": "function", "function": MESSAGE_TOOLS[0]}])
    assert json.dumps(next(iter(SCHEMA["properties"]))) in client.llm.heard


def test_reasoning_options_and_a_begun_reply_reach_the_prompt(server):
    client = server("qwen3.5", " blue.")
    for ask in (
        lambda: client.chat(reasoning_effort="none"),
        lambda: client.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}}),
        lambda: message(client, False, thinking={"type": "disabled"}),
    ):
        client.chat()
        assert client.llm.heard.endswith("<think>\n")
        ask()
        assert client.llm.heard.endswith("</think>\n\n")
    assert message(client, True, [*HI, {"role": "assistant", "content": "It is"}]).content[0].text == " blue."
    assert client.llm.heard.endswith("</think>\n\nIt is")
    respond(server("muse"), False, input="Hi", reasoning={"effort": "low"})
    assert server("muse").llm.heard.startswith("Strength: low")
    with pytest.raises(openai.BadRequestError, match="`reasoning_effort` asks for reasoning"):
        server("taught").chat(reasoning_effort="high")


@both_ways
@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_and_logprobs_of_split_characters(server, stream):
    client = server("taught", "a東b")
    answer = client.openai.completions.create(model="any", prompt="x", logprobs=1)
    table = answer.choices[0].logprobs
    assert (answer.choices[0].text, table.text_offset, table.tokens[1]) == ("a東b", [0, 1, 2, 2, 2, 3], "\\xe6")
    assert [max(top.values()) for top in table.top_logprobs] == table.token_logprobs
    (part,) = respond(client, stream, input="Hi", top_logprobs=1).output[0].content
    assert bytes(byte for each in part.logprobs for byte in each.bytes).decode() == part.text == "a東b"


def test_an_internal_failure_and_a_long_prompt_are_told_apart(server, caplog):
    client = server()
    long = [{"role": "user", "content": "x" * 5000}]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat(long, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        message(client, True, long)
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)

    client.llm.before_pass = lambda: 1 / 0
    with pytest.raises(openai.InternalServerError, match="The server failed"):
        client.chat()
    with pytest.raises(openai.APIError, match="The server failed"):
        chat(client, True)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message(client, True)
    *_, last = client.openai.responses.create(model="any", input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "ZeroDivisionError" in caplog.text
    assert server().chat().choices[0].finish_reason == "stop"


def test_both_clients_list_the_model(server):
    client = server()
    (ours,) = client.openai.models.list()
    (theirs,) = client.anthropic.models.list()
    assert ours.id == theirs.id == client.openai.models.retrieve("a/b").id == client.chat().model
