"""The commands, and what they import."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import tiny

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli import main


@pytest.fixture
def folder(saved):
    return str(saved("llama")[1])


def in_new_process(*arguments, before="", **variables):
    """The finished process, and the heavy libraries that it imported."""
    script = f"""import sys; {before}
from dflash2.cli import main
try: sys.exit(main())
finally: print(*[name for name in ("torch", "numpy", "transformers") if name in sys.modules])"""
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)
    return process, process.stdout.splitlines()[-1].split()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["bench", "--help"], 0), ([], 2), (["generate"], 2), (["chat", "--top-p", "7"], 1)],
)
def test_help_and_usage_errors_import_nothing_heavy(arguments, status):
    process, heavy = in_new_process(*arguments)
    assert (process.returncode, heavy) == (status, [])


def test_the_builtin_path_does_without_transformers(folder):
    process, heavy = in_new_process("generate", "Hi", "--model", folder, "--max-tokens", "3")
    assert (process.returncode, heavy) == (0, ["torch", "numpy"])


def test_without_the_extension_torch_ops_run_and_say_so(folder):
    hidden = "sys.modules['dflash2.backends.cpu._kernels'] = None"
    process, _ = in_new_process(
        "generate", "Hi", "--model", folder, "--max-tokens", "9", "--json", "--device", "cpu", before=hidden
    )
    reply = json.loads(process.stdout.splitlines()[0])
    assert reply["stats"]["kernels"] == "torch"
    assert reply["token_ids"] == LLM(folder).chat([{"role": "user", "content": "Hi"}], SamplingParams(9)).token_ids
    assert process.stderr.count("native kernels are not installed") == 1


def test_an_unreachable_hub_gives_one_message(tmp_path):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        process, _ = in_new_process("generate", "Hi", HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path))
    assert process.returncode == 1
    assert re.fullmatch(r"error: Cannot get \S+ from the Hugging Face hub .* local folder\.\n", process.stderr)


def test_generate_streams_the_reply_with_its_speed_under_it(folder, capsys, monkeypatch):
    options = ["--model", folder, "--max-tokens", "30", "--frequency-penalty", "-2", "--strategy", "lookup"]
    options += ["--width", "8"]  # or else the passes would follow the clock
    assert main(["generate", "Hi", *options, "--json"]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert list(reply) == ["text", "token_ids", "finish_reason", "stats", "content", "reasoning"]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    assert main(["generate", "-", *options]) == 0
    printed = capsys.readouterr()
    assert printed.out == reply["text"] + "\n"
    figures = rf"[\d.]+ tokens per second, {reply['stats']['acceptance_length']:.2f} tokens per pass"
    assert re.fullmatch(rf"\[30 tokens \(cut at the limit\), {figures}, {tiny.BEST} kernels\]\n", printed.err)


def test_a_reply_of_one_token_has_no_speed(folder, capsys):
    assert main(["generate", "Hi", "--model", folder, "--strategy", "lookup", "--max-tokens", "1"]) == 0
    assert capsys.readouterr().err == f"[1 token (cut at the limit), {tiny.BEST} kernels]\n"


def test_chat_keeps_history_colours_drafts_and_survives_a_long_message(folder, capsys, monkeypatch):
    asked = []
    stream = LLM.stream
    monkeypatch.setattr(
        LLM, "stream", lambda self, prompt, params, **more: asked.append(prompt) or stream(self, prompt, params, **more)
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"one\n\n{'x' * 300}\ntwo\n/clear\n/claer\nthree\n/exit\nfour\n"))
    options = ["--max-tokens", "30", "--frequency-penalty", "-2", "--system", "S", "--color"]
    assert main(["chat", "--model", folder, *options]) == 0
    assert [[m["content"] for m in messages if m["role"] != "assistant"] for messages in asked[2:]] == [
        ["S", "one", "two"],
        ["S", "three"],
    ]
    printed = capsys.readouterr()
    assert "\x1b[32m" in printed.out
    assert re.sub(r"\x1b\[(32|0)m", "", printed.out).startswith(asked[2][2]["content"] + "\n")
    assert "Shorten the prompt. Or type /trim or /clear." in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "x" * 300], "context holds 256"),
        (["generate", ""], "empty"),
        (["generate", "Hi", "--temperature", "-1"], "temperature must be"),
        (["bench"], "--dataset"),
        (["bench", "--dataset", "gsm9k"], "gsm9k is no file.*gsm8k"),
        (["bench", "--costs", "--out", "/no/such/folder/out.json"], "cannot be written"),
        (["bench", "--costs", "--url", "localhost:80"], "not a URL"),
    ],
)
def test_a_mistake_gives_one_line_and_a_failing_status(folder, capsys, arguments, message):
    assert main([*arguments, "--model", folder, "--strategy", "lookup"]) == 1
    printed = capsys.readouterr()
    assert re.fullmatch(f"error: .*{message}.*\n", printed.err)
    assert not printed.out


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_gives_one_line(folder):
    command = [sys.executable, "-m", "dflash2", "generate", "Hi", "--model", folder, "--strategy", "plain", "--json"]
    with Path("/dev/full").open("w") as full:
        process = subprocess.run([*command, "--max-tokens", "2"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert re.fullmatch(r"error: The output cannot be written \(No space left on device\).*\n", process.stderr)


def test_escape_codes_from_files_are_spelled_out_in_errors_and_notes(model_folder, capsys):
    folder = model_folder.rename(model_folder.with_name("red\x1b[31m"))
    tiny.save_tokenizer(folder, template="{{ raise_exception('\x1b]0;title\x07') }}")
    assert main(["generate", "Hi", "--model", str(folder)]) == 1
    printed = capsys.readouterr().err
    assert re.fullmatch(r"note: [ -~]*red\\x1b\[31m[ -~]*\nerror: [ -~]*\\x1b]0;title\\x07[ -~]*\n", printed)


@pytest.mark.parametrize("device", ["cuda:x", "cuda:N"])
def test_a_misspelt_device_is_told_how_to_number_one(device, capsys):
    with pytest.raises(SystemExit):
        main(["generate", "Hi", "--device", device])
    assert "cuda:N" in capsys.readouterr().err.rpartition("choose from")[2]
    with pytest.raises(DFlash2Error, match="cuda, cuda:N, mps"):
        LLM("unread", device=device)
