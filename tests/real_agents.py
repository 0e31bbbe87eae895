"""Real agents against a scripted model on Qwen3.8's chat template. scripts/check-agents runs this; ./test does not.

Each agent starts by the command that `dflash2 agents` prints, with a scratch home, an empty environment and a dummy
key, and with telemetry and updates off. Its proxy is a socket of ours that forwards nothing.
"""

import base64
import json
import logging
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from helpers.serving import real_actor, serving, tagged_call
from PIL import Image

from dflash2.cli import main

CONTEXT = 400_000  # a token is a byte here
SECRET = "The word is quince."
THOUGHT = "I should look at the file."
FOLDERS = os.environ.get("AGENTS_PATH", "")
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
CODEX_QUIET = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""
SDK_PROGRAM = """
from pathlib import Path
from agents import Agent, Runner, function_tool

@function_tool
def read(path: str) -> str:
    return Path(path).read_text()

print(Runner.run_sync(Agent(name="Reader", tools=[read]), "Read it.").final_output)
"""


class Session:
    def __init__(self, client, folder, proxy, capsys):
        self.client = client
        self.home = folder / "home"
        self.project = folder / "project"
        self.proxy = proxy
        self.prompts = []
        self._capsys = capsys
        (self.home / ".codex").mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(CODEX_QUIET)
        self.project.mkdir()
        (self.project / "note.txt").write_text(SECRET + "\n")
        Image.new("RGB", (32, 32)).save(self.project / "picture.png")

    def script(self, *steps):
        """The model makes one call after another, each once the last has a result, and then finishes."""

        def says(prompt):
            self.prompts.append(prompt)
            done = prompt.count("<tool_response>\n")
            step = steps[done] if done < len(steps) and "<tools>" in prompt else "All done."
            return f"{THOUGHT}\n</think>\n\n{step}"

        self.client.llm.says = says

    def command(self, agent):
        self._capsys.readouterr()
        assert main(["agents", agent, "--url", self.client.url, "--context", str(CONTEXT)]) == 0
        return self._capsys.readouterr().out.strip()

    def run(self, program, command, *arguments):
        if not shutil.which(program, path=FOLDERS):
            pytest.skip(f"{program} is in no folder of AGENTS_PATH")
        folders = [FOLDERS, str(Path(shutil.which("node")).parent), "/usr/bin", "/bin"]
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], self.proxy)
        environment = {"HOME": str(self.home), "PATH": ":".join(folders), "DFLASH2_API_KEY": "dummy"} | QUIET
        done = subprocess.run(
            ["sh", "-c", f"{command} {shlex.join(arguments)}"],
            env=environment | proxies | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @property
    def last_prompt(self):
        """An agent may also ask for a title, which takes a shorter one."""
        return max(self.prompts, key=len)


@pytest.fixture
def session(model_folder, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "dflash2")
    actor = real_actor(model_folder, "qwen3_8", context=CONTEXT)
    with serving(actor, api_keys=["dummy"]) as client, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it never listens, so it refuses every connection
        yield Session(client, tmp_path, f"http://127.0.0.1:{proxy.getsockname()[1]}", capsys)
    refusals = [line for line in caplog.get_records("call") if "error=" in line.message and "426" not in line.message]
    assert not refusals


def assert_round_trip(session, output, steps):
    assert "All done." in output
    assert SECRET in session.last_prompt
    assert session.last_prompt.count(THOUGHT) == steps


@pytest.mark.parametrize("settings", ["printed", "the URL alone"])
def test_claude_code_reads_a_picture_loads_a_deferred_tool_and_writes_a_file(session, settings):
    text = "a long line\n" * 40 + "</parameter>\nand more"
    steps = [
        tagged_call("Read", file_path=session.project / "picture.png"),
        tagged_call("ToolSearch", query="select:NotebookEdit", max_results=1),
        tagged_call("Read", file_path=session.project / "note.txt"),
        tagged_call("Write", file_path=session.project / "new.txt", content=text),
    ]
    session.script(*steps)
    alone = f"ANTHROPIC_BASE_URL={session.client.url} ANTHROPIC_AUTH_TOKEN=dummy claude"
    command = session.command("claude") if settings == "printed" else alone
    output = session.run("claude", command, "-p", "Go.", "--permission-mode", "acceptEdits")
    assert_round_trip(session, output, len(steps))
    assert "[image omitted" in session.last_prompt
    assert '"name": "NotebookEdit"' in session.last_prompt
    assert "x-anthropic-billing-header" not in session.last_prompt
    assert (session.project / "new.txt").read_text() == text


def test_claude_code_goes_on_after_a_pasted_picture_is_refused(session, caplog):
    data = base64.b64encode((session.project / "picture.png").read_bytes()).decode()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    (session.project / "typed").write_text(
        json.dumps({"type": "user", "message": {"role": "user", "content": [picture]}})
    )
    session.script()
    flags = ["-p", "--input-format=stream-json", "--output-format=stream-json", "--verbose"]
    assert "All done." in session.run("claude", f"{session.command('claude')} <typed", *flags)
    assert caplog.text.count("400 /v1/messages") == 1
    caplog.clear()


CODEX_EXEC = ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Go.")


def test_codex_runs_a_command_views_a_picture_and_calls_a_namespaced_tool(session):
    steps = [
        tagged_call("exec_command", cmd="cat note.txt"),
        tagged_call("view_image", path="picture.png"),
        tagged_call("goals__get_goal"),
    ]
    session.script(*steps)
    assert_round_trip(session, session.run("codex", session.command("codex"), *CODEX_EXEC), len(steps))
    assert "[image omitted" in session.last_prompt
    assert "unsupported call" not in session.last_prompt


def test_codex_with_the_url_alone_runs_its_custom_tool(session):
    program = 'const result = await tools.exec_command({cmd: "cat note.txt"});\ntext(result.output);' + "\n// é" * 40
    session.script(tagged_call("exec", input=program))
    url = json.dumps(f"{session.client.url}/v1")
    output = session.run("codex", "CODEX_API_KEY=dummy codex", "-c", f"openai_base_url={url}", *CODEX_EXEC)
    assert_round_trip(session, output, 1)


def test_codex_searches_for_a_deferred_tool_and_applies_a_patch(session):
    patch = "*** Begin Patch\n*** Add File: new.txt\n" + "+a line\n" * 30 + "*** End Patch"
    session.script(tagged_call("tool_search", query="spawn agent"), tagged_call("apply_patch", input=patch))
    assert "All done." in session.run("codex", session.command("codex"), "-c", "model=gpt-5.5", *CODEX_EXEC)
    assert 'spawn_agent is available: {"name"' in session.last_prompt
    assert (session.project / "new.txt").read_text() == "a line\n" * 30


def test_opencode_reads_a_file_and_a_picture(session):
    session.script(tagged_call("read", filePath="note.txt"), tagged_call("read", filePath="picture.png"))
    assert_round_trip(session, session.run("opencode", session.command("opencode"), "run", "Go."), 2)


def test_aider_edits_a_file(session):
    session.client.llm.says = "Easy.\n</think>\n\nnote.txt\n```\nThe word is medlar.\n```\n"
    flags = ["--no-git", "--yes-always", "--no-show-model-warnings", "--no-show-release-notes"]
    session.run("aider", session.command("aider"), *flags, "--message", "Go.", "note.txt")
    assert (session.project / "note.txt").read_text() == "The word is medlar.\n"


def test_the_agents_sdk_calls_a_function(session):
    session.script(tagged_call("read", path="note.txt"))
    assert_round_trip(session, session.run("python", session.command("agents-sdk"), "-c", SDK_PROGRAM), 1)
