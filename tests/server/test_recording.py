"""`serve --record`: what it writes, and that `train` and `bench` read it."""

import json
import shutil

import pytest
from helpers.serving import HI, real_actor, serving, tagged_call

from dflash2 import DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.api.prompt_files.traffic import TrafficLog, recorded_files
from dflash2.measure.bench.remote import Server
from dflash2.measure.datasets import load_datasets
from dflash2.train.prompts.data import read_data

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def exchange(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]


def test_every_api_is_recorded_as_the_prompt_that_the_model_saw(model_folder, tmp_path):
    folder = tmp_path / "traffic"
    llm = real_actor(model_folder, "qwen3_6")
    llm.says = f"Hm.\n</think>\n\n{tagged_call('weather', city='Köln')}"
    prompts = []
    with serving(llm, record=folder) as client:
        function = {"name": "weather", "parameters": SCHEMA}
        list(client.chat(tools=[{"type": "function", "function": function}], stream=True))
        prompts.append(llm._prompt)
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        client.anthropic.messages.create(model="any", max_tokens=200, system="Be brief.", messages=HI, tools=tools)
        prompts.append(llm._prompt)
        client.openai.responses.create(model="any", input="Grüße\r\n", tools=[{"type": "function", **function}])
        prompts.append(llm._prompt)
        client.send("/v1/completions", {"prompt": ["Once", "Twice"], "n": 2}, {"Content-Type": "application/json"})
        Server(client.url, "any", llm.tokenizer.encode).answer(user_turns("A benchmark"), SamplingParams())
    conversations = read_data([str(folder)], None)
    chats = [each for each in conversations if each.tools]
    assert sorted(llm._runner.prompt(each).tokens for each in chats) == sorted(prompts)
    for each in chats:
        assert each.reply["reasoning_content"] == "Hm."
        assert each.reply["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Köln"}}
    assert [each.messages[0]["content"] for each in conversations if not each.tools] == 2 * ["Once"] + 2 * ["Twice"]
    assert len(load_datasets([str(folder)], 10)["traffic"]) == 5
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_the_oldest_records_go_across_restarts_and_other_files_stay(tmp_path, caplog):
    (tmp_path / "mine.jsonl").write_text("Mine")
    for start in (0, 100):
        log = TrafficLog(tmp_path, 8000)
        for number in range(start, start + 100):
            log.add("model", exchange(f"Prompt {number}"), [])
            assert sum(path.stat().st_size for path in recorded_files(tmp_path)) <= 8000
    log.add("model", exchange(8000 * "x"), [])
    kept = sorted(int(each.messages[0]["content"][7:]) for each in load_datasets([str(tmp_path)], 999)[tmp_path.name])
    assert kept == list(range(200 - len(kept), 200))
    assert len(kept) > 40
    assert "larger than --record-gb" in caplog.text
    assert (tmp_path / "mine.jsonl").read_text() == "Mine"


def test_a_line_that_a_kill_cut_short_costs_no_other(tmp_path):
    log = TrafficLog(tmp_path, 10**6)
    for number in range(2):
        log.add("model", exchange(f"Prompt {number}"), [])
    (path,) = recorded_files(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    TrafficLog(tmp_path, 10**6).add("model", exchange("After the restart"), [])
    assert len(read_data([str(tmp_path)], None)) == 2
    assert len(load_datasets([str(tmp_path)], 9)[tmp_path.name]) == 2


def test_a_later_version_and_an_unusable_folder_are_refused_and_a_lost_folder_costs_one_note(tmp_path, caplog):
    folder = tmp_path / "traffic"
    log = TrafficLog(folder, 10**6)
    log.add("model", exchange("Hello there"), [])
    (path,) = recorded_files(folder)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dflash2_record": 2}) + "\n")
    with pytest.raises(DFlash2Error, match=r"version 2.*Upgrade"):
        read_data([str(folder)], None)
    with pytest.raises(DFlash2Error, match=r"--record .* cannot be used"):
        TrafficLog(path, 10**6)
    shutil.rmtree(folder)
    for _ in range(2):
        log.add("model", exchange("Hello there"), [])
    assert caplog.text.count("not recorded") == 1
