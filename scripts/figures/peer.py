"""llama.cpp's programs. Each gets the same file as dflash2, and as many threads."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dflash2.errors import DFlash2Error
from dflash2.train.export.gguf import find_converter

FLASH_ATTENTION = ("on", "off")


class BenchRun(NamedTuple):
    load_seconds: float
    peak_bytes: int  # 0 where the system does not report it
    tests: list[dict[str, Any]]


@dataclass(frozen=True)
class LlamaCpp:
    source: Path
    programs: Path

    def commit(self) -> str:
        if not (self.source / ".git").is_dir():
            raise DFlash2Error(f"{self.source} is no git clone, so its version is unknown. Pass --llama-version.")
        return output_of(["git", "-C", self.source, "rev-parse", "--short", "HEAD"]).strip()

    def quantise(self, model: Path, kind: str, out: Path) -> None:
        """From a folder of safetensors."""
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            converted = Path(scratch, "bf16.gguf")
            output_of([sys.executable, find_converter(self.source), model, "--outtype", "bf16", "--outfile", converted])
            output_of([self._program("llama-quantize"), converted, out, kind])

    def command(self, program: str, model: Path, *arguments: object) -> list[str]:
        return [str(part) for part in (self._program(program), "-m", model, "-t", torch.get_num_threads(), *arguments)]

    def bench(self, model: Path, *arguments: object) -> BenchRun:
        command = self.command("llama-bench", model, "-o", "jsonl", "--progress", *arguments)
        started = time.perf_counter()
        load_seconds = 0.0
        peak_bytes = 0
        lines = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            for line in process.stdout or ():
                lines.append(line)
                if not load_seconds and re.match(r"llama-bench: .* run", line):
                    load_seconds = time.perf_counter() - started
                # Linux only. getrusage would count this process's memory too, which the child had until exec.
                with suppress(OSError):
                    if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                        peak_bytes = int(peak[1]) * 1024
        if process.returncode:
            raise failure(command, "".join(lines))
        return BenchRun(load_seconds, peak_bytes, [json.loads(line) for line in lines if line.startswith("{")])

    @contextmanager
    def server(self, model: Path, *arguments: object) -> Iterator[str]:
        """Yields its URL, on loopback. It takes one request at a time, and has no prefix cache."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        settings = ["--host", "127.0.0.1", "--port", port, "-np", 1, "--jinja", "--no-cache-prompt", "--cache-ram", 0]
        settings += ["--load-mode", "none"]  # mapped weights could be paged out while it waits for its turn
        command = self.command("llama-server", model, *settings, *arguments)
        with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while not _is_ready(url):
                    if process.poll() is not None:
                        raise failure(command, Path(log.name).read_text(errors="replace"))
                    time.sleep(0.1)
                yield url
            finally:
                process.kill()

    def _program(self, name: str) -> Path:
        if not (path := self.programs / name).is_file():
            raise DFlash2Error(f"{path} does not exist. Build it, or give --llama-bin the folder that holds it.")
        return path


def output_of(command: Sequence[object], *, errors: bool = False) -> str:
    """A program's standard output, after its standard error if `errors`."""
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        raise failure(command, run.stdout + run.stderr)
    return run.stderr + run.stdout if errors else run.stdout


def failure(command: Sequence[object], output: str) -> DFlash2Error:
    return DFlash2Error("\n".join([f"{' '.join(map(str, command))} failed, with:", *output.splitlines()[-15:]]))


def _is_ready(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=10):
            return True
    except OSError:  # not listening yet, or still loading
        return False
