"""What the comparisons with llama.cpp share: their arguments, and a llama-server on loopback."""

import argparse
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from dflash2.checkpoint.drafter import DrafterFiles


class RunningServer(NamedTuple):
    url: str
    log: Path


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, metavar="BIN", help="the folder with llama.cpp's programs")
    parser.add_argument("model", type=Path, metavar="MODEL.gguf")
    return parser


def command(options: argparse.Namespace, program: str, *arguments: object) -> list[str]:
    """llama.cpp gets the same file as dflash2, and as many threads."""
    path = options.llama_cpp / program
    if not path.is_file():
        raise SystemExit(f"error: {path} does not exist. Build it, or give the folder that holds it.")
    return [str(part) for part in (path, "-m", options.model, "-t", torch.get_num_threads(), *arguments)]


def draft_type(drafter: Path) -> str:
    """llama.cpp's --spec-type for a drafter's GGUF file."""
    return "draft-dflash2" if DrafterFiles(drafter).config.selector_rank else "draft-dflash"


def failure(program: str, output: str) -> SystemExit:
    return SystemExit(f"error: {program} failed. Its last lines:\n" + "\n".join(output.splitlines()[-15:]))


@contextmanager
def llama_server(options: argparse.Namespace, *arguments: object) -> Iterator[RunningServer]:
    """For one request at a time, without a prefix cache."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    settings = ["--host", "127.0.0.1", "--port", port, "-np", 1, "--jinja", "--no-cache-prompt", "--cache-ram", 0]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command(options, "llama-server", *settings, *arguments), stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    raise failure("llama-server", Path(log.name).read_text(errors="replace"))
                time.sleep(0.1)
            yield RunningServer(url, Path(log.name))
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=10):
            return True
    except OSError:  # not listening yet, or still loading
        return False
