"""`chat`'s commands, `batch`, `models`, and what a mistyped word gets."""

import io
import json
import shutil
import subprocess
import sys
import time

import pytest
from helpers import gguf_files
from helpers.serving import serving

from dflash2 import LLM, SamplingParams
from dflash2.cli import main, parse
from dflash2.cli.printing import ReplyPrinter


@pytest.fixture
def folder(saved):
    return str(saved("llama")[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["srve"], "did you mean serve?"),
        (["chat", "--temprature=1"], "did you mean --temperature?"),
        (["serve", "a", "--model", "b"], "named twice"),
        (["serve", "--allow-origin", "*"], "must name one site"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(capsys, arguments, message):
    with pytest.raises(SystemExit):
        parse(arguments)
    assert message in capsys.readouterr().err


def test_reasoning_goes_to_standard_error(capsys):
    printer = ReplyPrinter()
    printer.add("", "Hm")
    printer.add("Yes", ".")
    assert capsys.readouterr() == ("Yes", "Hm.\n\n")


def test_generate_takes_a_system_message_and_names_its_drafter(model_folder, drafter_folder, capsys):
    options = ["--model", str(model_folder), "--draft", str(drafter_folder), "--max-tokens", "9"]
    assert main(["generate", "Hi", "--system", "S", *options]) == 0
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    printed = capsys.readouterr()
    assert printed.out == LLM(model_folder).chat(messages, SamplingParams(9)).content + "\n"
    assert f"drafter {drafter_folder}," in printed.err


def test_chats_commands_change_what_is_asked_and_a_mistyped_one_is_never_sent(folder, tmp_path, capsys, monkeypatch):
    asked = []
    stream = LLM.stream

    def spy(self, prompt, params, **more):
        asked.append(
            ("".join(each["content"][0] for each in prompt if each["role"] != "assistant"), params.temperature)
        )
        return stream(self, prompt, params, **more)

    monkeypatch.setattr(LLM, "stream", spy)
    saved = tmp_path / "chat.json"
    lines = ["a", "/sytem Be brief", "/system S", "/temperature hot", "/temperature .5", "/retry", "//b", "c" * 190]
    lines += ["/trim", "/think off", f"/save {saved}", f"/save {saved}"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", folder, "--max-tokens", "4"]) == 0
    assert asked == [("a", None), ("Sa", 0.5), ("Sa/", 0.5), ("Sa/c", 0.5), ("S/c", 0.5)]
    assert [each["content"][0] for each in json.loads(saved.read_text())["messages"][1::2]] == ["/", "c"]
    printed = capsys.readouterr().err
    assert all(each in printed for each in ("Write /system TEXT", "Write /temperature X", "type /trim", "exists"))


def test_chat_attaches_to_a_server(folder, capsys, monkeypatch):
    llm = LLM(folder)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    with serving(llm, api_keys=["key"]) as client:
        assert main(["chat", "--url", client.url]) == 1
        assert "401" in capsys.readouterr().err
        monkeypatch.setenv("DFLASH2_URL_KEY", "key")
        assert main(["chat", "--url", client.url, "--max-tokens", "9", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(9)).content + "\n"


def test_a_killed_batch_resumes_with_no_row_lost_or_doubled(folder, tmp_path):
    prompts = [f"Prompt {index}" for index in range(150)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    out = tmp_path / "out.jsonl"
    command = ["batch", str(tmp_path / "prompts.txt"), "--out", str(out), "--model", folder, "--max-tokens", "60"]
    with subprocess.Popen([sys.executable, "-m", "dflash2", *command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.001)
        process.kill()
    assert 0 < out.read_bytes().count(b"\n") < len(prompts)
    out.write_bytes(out.read_bytes()[:-5])  # as if it was killed within a write
    assert main(command) == 0
    expected = LLM(folder).batch([[{"role": "user", "content": each}] for each in prompts], SamplingParams(60))
    rows = list(map(json.loads, out.read_bytes().splitlines()))
    assert [(row["prompt"], row["reply"]) for row in rows] == [
        (prompt, reply.content) for prompt, reply in zip(prompts, expected, strict=True)
    ]


def test_batch_marks_a_prompt_that_fails_and_leaves_another_file_alone(folder, tmp_path, capsys):
    prompts, out = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text(f"One\n{'x' * 300}\nThree")
    command = ["batch", str(prompts), "--model", folder, "--max-tokens", "3", "--out"]
    assert main([*command, str(out)]) == 1
    assert ["error" in json.loads(line) for line in out.read_bytes().splitlines()] == [False, True, False]
    prompts.write_text("Other")
    for path in (out, prompts):
        before = path.read_bytes()
        assert main([*command, str(path)]) == 1
        assert f"Line 1 of {path}" in capsys.readouterr().err
        assert path.read_bytes() == before


def test_models_lists_each_store_by_names_that_load(saved, drafter_folder, tmp_path, monkeypatch, capsys):
    folder = saved("llama")[1]
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def place(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return tmp_path / name

    for name, source in {"fast": folder, "slow": saved("gpt2")[1], "drafter": drafter_folder}.items():
        shutil.copytree(source, place(f"hub/models--me--{name}/snapshots/{'a' * 40}"))
        place(f"hub/models--me--{name}/refs/main").write_text("a" * 40)
    gguf = gguf_files.of_model(folder).write(place(".lmstudio/models/me/tiny/Qwen3-4B-F32.gguf"))
    shutil.copy(gguf, place(f"OLLAMA_MODELS/blobs/sha256-{'5e' * 32}"))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'5e' * 32}"}
    place("OLLAMA_MODELS/manifests/registry.ollama.ai/library/tiny/latest").write_text(json.dumps({"layers": [layer]}))
    place("LLAMA_CACHE/torn.gguf").write_text("GGUF")

    assert main(["models"]) == 0
    *rows, torn = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert [(row[0], row[3], row[5]) for row in rows] == [
        ("me/fast", "builtin", "none;"),
        ("me/slow", "transformers", "none;"),
        ("ollama://tiny:latest", "builtin", "none;"),
        (str(gguf), "builtin", "z-lab/Qwen3-4B-DFlash-b16"),
    ]
    assert torn[1:4] == ["does", "not", "run:"]
    for name, *_ in rows:
        assert main(["generate", "Hi", "--model", name, "--strategy", "plain", "--max-tokens", "2"]) == 0
    assert main(["generate", "Hi", "--model", "me/fsat"]) == 1
    assert "Did you mean me/fast" in capsys.readouterr().err


def test_bench_ends_with_its_verdict(folder, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("One\nTwo")
    files = ["--dataset", str(tmp_path / "prompts.txt"), "--out", str(tmp_path / "out.json")]
    assert main(["bench", "--model", folder, "--strategy", "lookup", "--max-tokens", "9", *files]) == 0
    speedup = json.loads((tmp_path / "out.json").read_text())["summary"][-1]["total_speedup"]
    assert f"lookup ran at {speedup:.2f}x the speed of plain decoding, and 2 of its 2 " in capsys.readouterr().out


def test_context_limits_the_prompt_and_the_reply(folder, capsys):
    command = ["generate", "--raw", "abc", "--model", folder, "--ignore-eos", "--json", "--context"]
    assert main([*command, "10"]) == 0
    assert len(json.loads(capsys.readouterr().out)["token_ids"]) == 7
    for context, message in (("3", "context holds 3"), ("99999999", "and the model takes")):
        assert main([*command, context]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["chat", "serve", "bench", "analyze", "train", "agents", "export --out x", "batch x --out y"]
)
def test_every_command_takes_a_context(command):
    assert parse([*command.split(), "--context", "99"]).context == 99
