"""Time a long prefill, and plain decoding behind it and behind a short prompt, in dflash2 and in llama.cpp.

Each engine prefills the long prompt once, since that takes minutes.
"""

import json
import time
import urllib.request
from argparse import Namespace
from statistics import fmean
from typing import NamedTuple

import torch
from common import llama_server, new_parser

from dflash2 import SamplingParams
from dflash2.bench.costs import dummy_prompt
from dflash2.cli.arguments import count
from dflash2.cli.terminal import run_command
from dflash2.config.options import Speculation
from dflash2.core import Target
from dflash2.engine.engine import Engine
from dflash2.runner import load_model


class Speeds(NamedTuple):
    """In tokens a second."""

    prefill: float
    long_decoding: float
    short_decoding: float


def time_dflash2(target: Target, prompts: list[list[int]], tokens: int) -> Speeds:
    """The `prompts` are the short one and the long one. Their decode steps take turns."""
    engines = [Engine(target, None) for _ in prompts]
    for engine, prompt in zip(engines, prompts, strict=True):
        started = time.perf_counter()
        engine.submit(prompt, SamplingParams(tokens + 2))
        while not engine.step():
            pass
    prefill = len(prompts[-1]) / (time.perf_counter() - started)
    steps = [[_time_step(engine) for engine in engines] for _ in range(tokens)]
    short, long = (1 / fmean(seconds) for seconds in zip(*steps, strict=True))
    return Speeds(prefill, long, short)


def _time_step(engine: Engine) -> float:
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def time_llama_cpp(options: Namespace, prompts: list[list[int]], flash_attention: str) -> Speeds:
    timings = []
    with llama_server(options, "-fa", flash_attention, "-c", options.context + 2 * options.decode) as server:
        for prompt in prompts:
            body = {"prompt": prompt, "n_predict": options.decode + 1, "temperature": 0, "ignore_eos": True}
            with urllib.request.urlopen(f"{server.url}/completion", json.dumps(body).encode()) as response:
                timings.append(json.load(response)["timings"])
    short, long = (1e3 * options.decode / each["predicted_ms"] for each in timings)  # the first token is the prefill's
    return Speeds(timings[-1]["prompt_per_second"], long, short)


def report(name: str, speeds: Speeds, ours: Speeds) -> str:
    cells = [
        f"{speed:.1f}" + ("" if speeds is ours else f" (ours: {own / speed:.2f}x)")
        for speed, own in zip(speeds, ours, strict=True)
    ]
    return f"| {name} | {' | '.join(cells)} | {speeds.long_decoding / speeds.short_decoding:.0%} |"


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--context", type=count, default=3300, metavar="N", help="the tokens of the long prompt")
    add("--short", type=count, default=32, metavar="N", help="the tokens of the short prompt")
    add("--decode", type=count, default=32, metavar="N", help="the tokens to decode after each")
    settings = ["auto", "off"]
    add("--flash-attn", nargs="*", choices=settings, default=settings, help="llama.cpp's; auto is its default")
    options = parser.parse_args()

    target = load_model(Speculation("plain"), options.model, device="cpu").target
    prompts = [dummy_prompt(target, length) for length in (options.short, options.context)]
    ours = time_dflash2(target, prompts, options.decode)
    print(f"{options.model.name}, threads: {torch.get_num_threads()}, in tokens a second\n")
    print(f"| | Prefill | Decoding behind {options.context:,} | Behind {options.short:,} | Speed kept |")
    print("|---|---:|---:|---:|---:|")
    print(report("dflash2", ours, ours), flush=True)
    for setting in options.flash_attn:
        print(report(f"llama.cpp, `-fa {setting}`", time_llama_cpp(options, prompts, setting), ours), flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
