"""What coding agents send, on real chat templates. tests/real_agents.py runs the agents themselves."""

import contextlib
import functools
import json
import logging
import re
import shutil
import socket
import subprocess
import threading

import anthropic
import pytest
from helpers.serving import CHAT, HI, REAL_TEMPLATES, real_actor, serving, tagged_call, wait_until
from transformers.utils.chat_template_utils import render_jinja_template

from dflash2 import DFlash2Error
from dflash2.api.base import note_ignored
from dflash2.api.openai_chat import read_chat
from dflash2.api.prompt_files.prompts import read_logged_body
from dflash2.cli import main
from dflash2.server import handler, worker

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
THOUGHT = "Hm.\n</think>\n\n"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
LONG = 'a "long" line, é\\\n' * 20


def function(name, **more):
    return {"type": "function", "name": name, "description": f"About {name}.", "parameters": PATH} | more


def anthropic_tool(name, **more):
    return {"name": name, "description": f"About {name}.", "input_schema": PATH} | more


def anthropic_step(*result, beside=()):
    thought = {"type": "thinking", "thinking": "A thought.", "signature": ""}
    return [
        {"role": "assistant", "content": [thought, {"type": "tool_use", "id": "t", "name": "read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": list(result)}, *beside]},
    ]


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def servers(saved, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(template):
            folder = shutil.copytree(saved("llama")[1], tmp_path_factory.mktemp("served") / template)
            return stack.enter_context(serving(real_actor(folder, template, context=16384)))

        yield start


@pytest.fixture
def server(servers, monkeypatch):
    monkeypatch.setattr(worker, "_DELIVERY_SECONDS", 0)

    def server(says=THOUGHT + "Done.", template="qwen3_8"):
        client = servers(template)
        client.llm.says = says
        client.llm.right = 15
        client.llm.before_pass = lambda: None
        return client

    return server


def post(client, path, body):
    status, answer = client.send(path, body)
    assert status == 200, answer
    return json.loads(answer)


def heard(client, path, body):
    post(client, path, body)
    return client.llm.heard


def streamed(client, path, body):
    lines = client.send(path, body | {"stream": True})[1].splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Of notes.", "tools": [function("find"), PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": PATH}


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_custom_and_search_tools_come_back_as_the_client_knows_them(server, stream):
    calls = [
        tagged_call("mcp__notes__find", path=LONG),
        tagged_call("mcp__notes__patch", input=LONG),
        tagged_call("find", path="a"),
        tagged_call("tool_search", path="b"),
    ]
    client = server(THOUGHT + "\n".join(calls))
    tools = [NOTES, function("find"), SEARCH, {"type": "web_search", "external_web_access": False}]
    if stream:
        with client.openai.responses.stream(model="any", input="Hi", tools=tools) as events:
            events = list(events)
        output = events[-1].response.output
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [item.id for item in output]
        for name, whole in (("function_call_arguments", output[1].arguments), ("custom_tool_call_input", LONG)):
            deltas = [e.delta for e in events if e.type == f"response.{name}.delta" and e.output_index < 3]
            assert (len(deltas) > 5, "".join(deltas)) == (True, whole)
    else:
        output = client.openai.responses.create(model="any", input="Hi", tools=tools).output
    _, find, patch, bare, search = output
    assert (find.namespace, find.name, json.loads(find.arguments)) == ("mcp__notes", "find", {"path": LONG})
    assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", "mcp__notes", "patch", LONG)
    assert (bare.namespace, bare.name) == (None, "find")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"path": "b"})
    first = client.llm.heard
    assert (first.count("Of notes."), first.count("start: X"), "web_search" in first) == (1, 1, False)

    results = [
        {"type": "function_call_output", "call_id": find.call_id, "output": "Found."},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched."},
    ]
    items = [item.model_dump(exclude_none=True) for item in output]
    second = heard(client, RESPONSES, {"input": [*HI, *items, *results], "tools": tools, "max_output_tokens": 1})
    assert second.startswith(first + client.llm.says)
    assert "Patched." in second


def test_a_custom_tool_in_chat_completions_and_in_the_library(server):
    client = server(THOUGHT + tagged_call("patch", input=LONG))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    message = client.chat(tools=tools).choices[0].message
    assert message.tool_calls[0].custom.input == LONG
    deltas = [chunk["choices"][0]["delta"] for chunk in streamed(client, CHAT, {"messages": HI, "tools": tools})]
    pieces = [call["custom"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(piece["input"] for piece in pieces) == LONG
    assert [piece.get("name") for piece in pieces[:2]] == ["patch", None]
    history = [*HI, message.model_dump(), {"role": "tool", "content": "Patched."}]
    served = heard(client, CHAT, {"messages": history, "tools": tools, "max_tokens": 1})
    assert client.llm.says in served
    assert client.llm.chat(history, tools=tools).tool_calls[0].arguments == {"input": LONG}
    assert client.llm.heard == served


LATE = function("late", defer_loading=True)
SEARCHED = [
    {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {}},
    {"type": "tool_search_output", "call_id": "s", "tools": [LATE]},
]
ADDED = [{"type": "additional_tools", "role": "developer", "tools": [function("late")]}]
REFERENCE = {"type": "tool_reference", "tool_name": "late"}
DEFERRED = [anthropic_tool("read"), anthropic_tool("late", defer_loading=True)]


def addition(**tool):
    return [*anthropic_step(), {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]


@pytest.mark.parametrize(
    ("path", "tools", "later"),
    [
        (RESPONSES, [SEARCH, LATE], SEARCHED),
        (RESPONSES, [SEARCH], SEARCHED * 2),
        (RESPONSES, [function("read")], [{"role": "assistant", "content": "Yes?"}, *ADDED, *HI]),
        (MESSAGES, DEFERRED, anthropic_step(REFERENCE, REFERENCE)),
        (MESSAGES, DEFERRED, addition(type="tool_reference", name="late")),
        (MESSAGES, DEFERRED[:1], addition(type="tool_definition", definition=anthropic_tool("late"))),
    ],
)
def test_a_tool_that_arrives_later_is_defined_once_in_place_and_can_be_called(server, path, tools, later):
    client = server(THOUGHT + tagged_call("late", path="1"))
    key = "input" if path == RESPONSES else "messages"
    before = heard(client, path, {key: HI, "tools": tools})
    answer = post(client, path, {key: HI + later, "tools": tools})
    assert client.llm.heard.startswith(before)
    assert (before.count("About late."), client.llm.heard.count("About late.")) == (0, 1)
    call = answer["output" if path == RESPONSES else "content"][-1]
    assert (call["name"], call.get("input") or json.loads(call["arguments"])) == ("late", {"path": "1"})


def test_tools_that_no_search_could_load_and_those_that_open_the_input_are_listed(server):
    client = server()
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    listed = heard(client, RESPONSES, {"input": HI, "tools": [function("read"), function("late")]})
    assert listed == heard(client, RESPONSES, {"input": HI, "tools": [function("read"), LATE, {"type": "tool_search"}]})
    assert listed == heard(client, RESPONSES, {"input": ADDED + HI, "tools": [function("read")]})
    assert listed == heard(client, MESSAGES, {"messages": HI, "tools": [*DEFERRED, hosted]})


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_keep_the_prompt_and_restrict_the_call(server, mode):
    client = server(THOUGHT + tagged_call("bad", path="1"))
    tools = [function("bad"), function("mad")]
    free = heard(client, RESPONSES, {"input": HI, "tools": tools})
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "mad"}]}
    response = client.openai.responses.create(model="any", input=HI, tools=tools, tool_choice=choice)
    assert (response.output[-1].name, client.llm.heard) == ("mad", free)
    nested = [{"type": "function", "function": tool} for tool in tools]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": nested[1:]}}
    assert client.chat(tools=nested, tool_choice=choice).choices[0].message.tool_calls[0].function.name == "mad"


def test_a_forced_tool_is_found_in_its_namespace(server):
    client = server(THOUGHT + tagged_call("mcp__notes__find", path="1"))
    answer = post(
        client, RESPONSES, {"input": HI, "tools": [NOTES], "tool_choice": {"type": "function", "name": "find"}}
    )
    assert answer["output"][-1]["namespace"] == "mcp__notes"


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_streamed_call_that_fails_is_never_presented_as_whole(server, cut_off):
    client = server('<tool_call>\n{"name": "save", "arguments": {"path": "' + "x" * 300 + '" ]]\n</tool_call>', "qwen3")
    limit = 250 if cut_off else 999
    events = streamed(client, RESPONSES, {"input": HI, "tools": [function("save")], "max_output_tokens": limit})
    assert "response.function_call_arguments.delta" in [event["type"] for event in events]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ([] if cut_off else ["message"])
    assert done == events[-1]["response"]["output"]

    tools = [{"type": "function", "function": function("save")}]
    chunks = streamed(client, CHAT, {"messages": HI, "tools": tools, "max_tokens": limit})
    assert chunks[-1]["choices"][0]["finish_reason"] == ("length" if cut_off else "stop")

    ask = {"model": "any", "messages": HI, "tools": [anthropic_tool("save")], "max_tokens": limit}
    assert [block.type for block in client.anthropic.messages.create(**ask).content] == ([] if cut_off else ["text"])
    failure = pytest.raises(anthropic.APIStatusError, match="malformed tool call")
    with contextlib.nullcontext() if cut_off else failure, client.anthropic.messages.stream(**ask) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"


@pytest.mark.parametrize(("path", "event"), [(MESSAGES, b"ping"), (RESPONSES, b"response.in_progress")])
def test_a_silent_stream_gets_real_events(server, monkeypatch, path, event):
    monkeypatch.setattr(handler, "_QUIET_SECONDS", 0.01)
    client = server()
    gate = threading.Event()
    client.llm.before_pass = lambda: gate.wait() and None
    with contextlib.closing(
        client.connect(path, {"messages" if path == MESSAGES else "input": HI, "stream": True})
    ) as c:
        response = c.getresponse()
        lines = [response.readline() for _ in range(12)]
        gate.set()
        response.read()
    assert lines.count(b"event: %b\n" % event) >= 3


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_coder"])
def test_hints_are_passed_over_and_logged_once(server, caplog, template):
    note_ignored.cache_clear()
    client = server("Done.", template)
    claude = {
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
    }
    codex = {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}, "store": False}
    plain = heard(client, CHAT, {"messages": HI})
    for _ in range(2):
        assert heard(client, MESSAGES, {"messages": HI} | claude) == plain
        assert heard(client, RESPONSES, {"input": HI} | codex) == plain
        assert heard(client, CHAT, {"messages": HI, "verbosity": "low"}) == plain
    efforts = ["output_config.effort", "reasoning.effort"] if template == "qwen3_coder" else []
    logged = re.findall("`(.*)` has no effect", caplog.text)
    assert sorted(logged) == sorted(["context_management", "text.verbosity", "store", "verbosity", *efforts])


def test_the_latest_effort_in_a_history_holds(server):
    client = server()
    update = {"role": "system", "output_config": {"effort": "low"}}
    low = heard(client, MESSAGES, {"messages": [*HI, update], "output_config": {"effort": "high"}})
    assert "effort is set to low" in low
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    assert heard(client, RESPONSES, {"input": [*HI, update], "reasoning": {"effort": "high"}}) == low


IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
}
REMINDER = {"role": "system", "content": "Budget left: 900."}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [IMAGES[MESSAGES]]}, REMINDER]},
            "Could not process image",
        ),
        (RESPONSES, {"input": [{"role": "user", "content": [IMAGES[RESPONSES]]}]}, "input.0.content.0"),
        (RESPONSES, {"tools": [function("f"), {"type": "code_interpreter"}]}, "code_interpreter"),
        (
            RESPONSES,
            {"tools": [function("f"), {"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
        ),
        (RESPONSES, {"tools": [NOTES, function("mcp__notes__find")]}, "two tools are named"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "tools": [function("f")]}}, "allows 'f'"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (
            RESPONSES,
            {"input": [*HI, {"type": "configuration_update", "tools": {"remove": []}}]},
            "tools` is not supported",
        ),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
    ],
)
def test_what_was_plainly_asked_for_is_refused_by_name_without_advice_to_ignore_it(server, path, body, name):
    status, answer = server(template="qwen3_coder").send(
        path, {"input" if path == RESPONSES else "messages": HI} | body
    )
    assert (status, name in answer, "--ignore" in answer) == (400, True, False), answer


def test_a_picture_in_a_tool_result_or_an_earlier_turn_becomes_a_placeholder(server):
    client = server()
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}
    item = {"type": "function_call", "call_id": "t", "name": "read", "arguments": "{}"}
    results = [
        (CHAT, [call, {"role": "tool", "content": [IMAGES[CHAT]]}]),
        (CHAT, [call, {"role": "tool", "content": "Read."}, {"role": "user", "content": [IMAGES[CHAT]]}]),
        (MESSAGES, anthropic_step(IMAGES[MESSAGES])),
        (MESSAGES, anthropic_step(beside=[IMAGES[MESSAGES]])),
        (RESPONSES, [item, {"type": "function_call_output", "call_id": "t", "output": [IMAGES[RESPONSES]]}]),
    ]
    earlier = [(path, [{"role": "user", "content": [image]}, *HI]) for path, image in IMAGES.items()]
    for path, later in results + earlier:
        prompt = heard(client, path, {"input" if path == RESPONSES else "messages": HI + later})
        assert prompt.count("[image omitted: this model reads only text]") == 1
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A letter."}}
    assert "A letter." in heard(client, MESSAGES, {"messages": [{"role": "user", "content": [document]}]})


@pytest.mark.parametrize(
    "template",
    ["qwen3", "qwen3_5_think", "qwen3_8", "muse_glimmer", "gptoss", "gemma4", "glm4_7", "llama3_1", "smollm2"],
)
def test_system_messages_in_mid_conversation_add_only_their_own_length(model_folder, template):
    llm = real_actor(model_folder, template, context=16384)

    def prompt(messages):
        request = read_logged_body({"system": "Be brief.", "tools": [anthropic_tool("read")], "messages": messages})
        return llm.tokenizer.decode(llm._runner.prompts.tokens(request), llm.tokenizer.special_tokens)

    step = anthropic_step(text("Dry."))
    bare = prompt(HI + step * 3)
    in_text = anthropic_step(text("Dry."), beside=[text("<system-reminder>Budget left: 900.</system-reminder>")])
    for history in (HI + [*step, REMINDER] * 3, HI + [step[0], REMINDER, step[1]] * 3, HI + in_text * 3):
        reminded = prompt(history)
        assert reminded.count("Budget left: 900.") == 3
        assert reminded.count("A thought.") == bare.count("A thought.")
        assert len(reminded) - len(bare) < 3 * 100
    earlier = prompt([*HI, REMINDER, *step, REMINDER])
    assert prompt([*HI, REMINDER, *step, REMINDER, *step]).startswith(earlier[: earlier.rindex("900.")])
    assert prompt([*HI, {"role": "assistant", "content": "Yes?"}, REMINDER, REMINDER]).count("900.") == 2


def test_a_reminder_drops_no_reasoning_under_the_requests_own_template_variables(server):
    call = {"role": "assistant", "reasoning": "A thought.", "tool_calls": [{"function": {"name": "read"}}]}
    messages = [*HI, call, {"role": "tool", "content": "Dry."}, REMINDER]
    body = {"messages": messages, "chat_template_kwargs": {"preserve_thinking": False}}
    assert "A thought." in heard(server(), CHAT, body)


@pytest.mark.parametrize("joint", ["\n", "\r\n", "\n\n", " ", ""])
def test_the_billing_line_goes_and_the_system_prompt_stays(server, joint):
    client = server()
    line = "x-anthropic-billing-header: cc_version=2.1.358.79a; cc_entrypoint=sdk-cli; cch=1f;"
    system = f"{line}{joint}Be brief; x=1."
    expected = heard(client, MESSAGES, {"messages": HI, "system": "Be brief; x=1."})
    assert heard(client, MESSAGES, {"messages": HI, "system": system}) == expected
    assert heard(client, MESSAGES, {"messages": HI, "system": [text(line), text("Be brief; x=1.")]}) == expected
    assert heard(client, CHAT, {"messages": [{"role": "system", "content": system}, *HI]}) == expected
    assert heard(client, RESPONSES, {"input": HI, "instructions": system}) == expected


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "qwen3_coder", "muse_glimmer"])
@pytest.mark.parametrize("continued", [True, False])
def test_the_last_message_is_continued_as_in_transformers(server, template, continued):
    client = server("blue.", template)
    messages = [*HI, {"role": "assistant", "reasoning_content": "The sky.", "content": "It is "}]
    options = {"add_generation_prompt": False, "continue_final_message": continued}
    answer = post(client, CHAT, {"messages": messages} | options)
    source = (REAL_TEMPLATES / f"{template}.jinja").read_text()
    assert [client.llm.heard] == render_jinja_template([messages], chat_template=source, **options)[0]
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "blue."}


def test_one_conversation_reads_alike_in_the_three_apis():
    call = {"id": "t", "function": {"name": "read", "arguments": "{}"}}
    chat = [{"role": "assistant", "reasoning": "A thought.", "tool_calls": [call]}]
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "A thought."}]},
        {"type": "web_search_call"},
        {"type": "function_call", "call_id": "t", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "t", "output": "Dry."},
    ]
    first, *others = [
        read_logged_body(
            {"messages": HI + anthropic_step(text("Dry.")), "tools": [anthropic_tool("read")], "stream": True}
        ),
        read_logged_body({"input": HI + items, "tools": [function("read")]}),
        read_logged_body(
            {
                "messages": [*HI, *chat, {"role": "tool", "tool_call_id": "t", "content": "Dry."}],
                "tools": [{"type": "function", "function": function("read")}],
            }
        ),
    ]
    assert [message["role"] for message in first.messages] == ["user", "assistant", "tool"]
    assert others == [first, first]
    with pytest.raises(DFlash2Error, match="role` is missing"):
        read_logged_body({"input": [{"content": "Hi"}]})


def test_each_request_and_refusal_is_logged_without_the_users_text(server, caplog):
    caplog.set_level(logging.INFO, "dflash2")
    client = server(THOUGHT + "quince " * 20)
    ask = {"messages": [{"role": "user", "content": "quince " * 30}]}
    post(client, CHAT, ask)
    usage = streamed(client, CHAT, ask | {"stream_options": {"include_usage": True}})[-1]["usage"]
    client.send(CHAT, {"messages": [{"role": "quince"}]})
    client.send(CHAT, ask | {"a quince\n": 1})
    client.send(MESSAGES, {"messages": [{"role": "user", "content": "quince " * 3000}]})
    assert client.send(RESPONSES)[0] == 426
    post(client, "/v1/messages/count_tokens", ask)
    gate = threading.Event()
    client.llm.before_pass = lambda: gate.wait() and None
    with contextlib.closing(client.connect(CHAT, ask | {"stream": True})) as leaving:
        leaving.getresponse().close()
    wait_until(lambda: not client.service.admission.taken)
    gate.set()

    _, reply, *others = caplog.messages
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    acceptance = (usage["completion_tokens"] - 1) / -((usage["completion_tokens"] - 1) // -16)
    counts = f"prompt={usage['prompt_tokens']} cached={cached} generated={usage['completion_tokens']}"
    timed = r"first_token=[\d.]+s speed=[\d.]+tok/s"
    assert cached > 200
    assert re.fullmatch(f"200 {CHAT} {counts} {timed} acceptance={acceptance:.2f} finish=stop", reply)
    assert others == [
        f"400 {CHAT} error=bad_request field=messages.0.role",
        f"400 {CHAT} error=bad_request",
        f"400 {MESSAGES} error=context_length_exceeded",
        f"426 {RESPONSES} error=upgrade_required",
        "200 /v1/messages/count_tokens",
        f"200 {CHAT} prompt={usage['prompt_tokens']} cached=0 generated=0 finish=abandoned",
    ]


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode", "aider", "agents-sdk"])
def test_a_printed_command_hands_its_agent_the_url_as_text(agent, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DFLASH2_API_KEY", "secret")
    url = "http://localhost:1/it's;$(odd)"
    assert main(["agents", agent, "--url", f"{url}/v1/", "--context", "4096"]) == 0
    command = capsys.readouterr().out
    program = tmp_path / agent.replace("agents-sdk", "python")
    program.write_text('#!/bin/sh\n/usr/bin/env; echo "$@"')
    program.chmod(0o755)
    given = subprocess.check_output(["/bin/sh", "-c", command], env={"PATH": str(tmp_path)}, text=True)
    assert (f"{url}\n" if agent == "claude" else f"{url}/v1") in given
    assert ("4096" in given) == (agent in ("claude", "codex", "opencode"))
    assert "secret" not in command


def test_commands_get_their_context_from_the_server_or_come_with_a_note(server, capsys, caplog):
    client = server("Hi")
    assert main(["agents", "claude", "--url", client.url]) == 0
    assert f"CONTEXT_TOKENS={client.service.plan.context}" in capsys.readouterr().out
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        assert main(["agents", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"]) == 0
    assert "add --context" in caplog.text


def test_options_of_other_engines_pass_only_at_values_that_change_nothing(server):
    client = server("Hi")
    idle = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "stop_token_ids": [], "thinking_token_budget": -1}
    assert client.send(CHAT, {"messages": HI} | idle)[0] == 200
    assert client.send(CHAT, {"messages": HI} | idle | {"mirostat": 2})[0] == 400


@pytest.mark.parametrize("name", ["thinking_token_budget", "thinking_budget_tokens"])
def test_a_thinking_budget_limits_the_reasoning_or_turns_it_off(name):
    assert read_chat(HI, **{name: 9}).reasoning == (name, True, None, 9)
    assert read_chat(HI, **{name: 0}).reasoning == (name, False, None, None)
    assert not read_chat(HI, reasoning_effort="none", **{name: 9}).reasoning.enabled


def test_an_option_of_another_engine_is_refused_with_its_equivalent(server):
    status, answer = server("Hi").send(CHAT, {"model": "any", "messages": HI, "n_predict": 5})[:2]
    assert status == 400
    assert "For `n_predict`, use `max_tokens`." in str(answer)
