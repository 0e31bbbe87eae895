"""Write a release's files. Run it from this repository's root, with the Python of a checkout of that release:

    ../release/.venv/bin/python -m tests.compat.record COMMIT

When a release adds a format or a version of one, add the command that writes it.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from . import stored
from .common import RELEASES
from .server import with_server


class _StopNearTheEnd(io.StringIO):
    def write(self, text):
        if text.startswith("step ") and int(text.split()[2].replace(",", "")) > 20_000:
            signal.raise_signal(signal.SIGTERM)
        return len(text)


def record_drafters():
    from dflash2.checkpoint.rounded import rounded  # where that release has it
    from safetensors.torch import load_file, save_file

    with contextlib.redirect_stderr(_StopNearTheEnd()):
        assert stored.carry("stopped-run") == 130
    shutil.copytree("stopped-run", "carried")
    assert stored.carry("carried") == 0
    Path("carried-int8").mkdir()  # as the bundled drafters are stored
    shutil.copy("carried/config.json", "carried-int8")
    save_file(rounded(load_file("carried/compact.safetensors")), "carried-int8/compact.safetensors", {"format": "pt"})


def record_server():
    def visit(client):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": json.dumps({"at": "sky"})}}
        history = [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Dry"},
        ]
        tools = [{"type": "function", "function": {"name": "look"}}]
        client.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8})
        client.post("/v1/chat/completions", {"messages": history, "tools": tools, "max_tokens": 8})

    drafter = f"--draft={stored.DENSE}-drafter"
    with_server([*stored.SERVE, drafter, "--record=traffic", "--learn=learned"], visit)
    with_server(
        [*stored.SERVE, drafter, "--cache-dir=cache"], lambda client: client.post("/v1/completions", stored.LONG_PROMPT)
    )


if __name__ == "__main__":
    (RELEASES / sys.argv[1]).mkdir()
    os.chdir(RELEASES / sys.argv[1])
    record_drafters()
    record_server()
    for pattern in ("*/README.md", "*/*.png", "*/*.svg", "*/run/lock", "*/.lock"):  # nothing reads these
        for path in Path().glob(pattern):
            path.unlink()
    for run in Path().glob("*/run"):
        for older in sorted(run.glob("step-*"))[:-1]:
            older.unlink()
