"""The 135M's exported drafter in the DFlash authors' MLX loop, by way of scripts/check_mlx.py."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from inputs import SCRIPTS, Inputs
from peer import failure


def mlx_loop(inputs: Inputs) -> Iterator[dict[str, Any]]:
    command: list[object] = [sys.executable, SCRIPTS / "check_mlx.py", "--mlx-python", inputs.mlx_python]
    if inputs.quick:
        command += ["--prompts", 1, "--max-tokens", 4]
    if inputs.data_dir:
        command += ["--data-dir", inputs.data_dir]
    # It also fails when the two differ, which is a result like any other.
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if not run.stdout.endswith("}\n"):
        raise failure(command, run.stdout + run.stderr)
    yield json.loads(run.stdout.splitlines()[-1])
