"""Time dflash2 and llama.cpp on one GGUF file: loading, prefill, plain decoding, and a pass by its number of tokens.

The engines take turns, each in a new process, so that the model is in memory only once. A figure is the median over
the rounds. llama.cpp's is with flash attention on or off, whichever is better for that figure.
"""

import json
import multiprocessing
import re
import subprocess
import sys
import time
import urllib.request
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from common import command, draft_type, failure, llama_server, new_parser

from dflash2 import SamplingParams
from dflash2.bench.costs import TimedProposer, dummy_prompt, pass_costs, prefill_costs
from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.cli.arguments import count
from dflash2.cli.terminal import run_command
from dflash2.config.drafter import MAX_BLOCK_SIZE
from dflash2.config.options import Speculation
from dflash2.core import Proposer, Target
from dflash2.engine.engine import Engine
from dflash2.loader.drafter import build_proposer
from dflash2.runner import load_model
from dflash2.speculation.null import NullProposer
from dflash2.system import peak_bytes

Figures = dict[str, float]  # by name; lower is better

LOAD = "Load, s"
MEMORY = "Peak memory, GB"
PREFILL = "Prefill, ms a token"
DECODE = "Plain decoding, ms a token"
DRAFT = "A draft of a whole block, ms"
STEP = "A step that drafts and verifies a whole block, ms"
AUTO_DRAFT = "A draft of strategy auto, ms"


def pass_name(width: int) -> str:
    return f"A {width}-token pass, ms"


def time_dflash2(options: Namespace) -> Figures:
    started = time.perf_counter()
    speculation = Speculation("auto" if options.draft else "plain")
    loaded = load_model(speculation, options.model, options.draft, device="cpu")
    target = loaded.target
    auto = build_proposer(speculation, target, loaded.drafter)
    figures = {LOAD: time.perf_counter() - started}

    costs = pass_costs(target, 1, widths=options.widths, context=options.context, rounds=options.repeats)
    figures |= {pass_name(cost.tokens): 1e3 * cost.seconds for cost in costs}
    steps, _ = _time_steps(target, NullProposer(), options.context, options.decode * options.repeats)
    figures[DECODE] = 1e3 * fmean(steps)
    for prefill in prefill_costs(target, [options.prefill] if options.prefill else []):
        figures[PREFILL] = 1e3 * prefill.seconds / prefill.tokens
    if auto:
        _time_steps(target, auto, options.context, options.repeats)
    figures[MEMORY] = (peak_bytes() or 0) / 1e9  # of the default strategy, before chain loads anything more

    if loaded.drafter:
        # The first draft also takes in the whole prompt, so it is left out.
        _, drafts = _time_steps(target, loaded.drafter.proposer(published=False), options.context, options.repeats + 1)
        figures[AUTO_DRAFT] = 1e3 * median(drafts[1:])
        chain = loaded.drafter.proposer(published=True)
        steps, drafts = _time_steps(target, chain, options.context, options.repeats + 1)
        figures[DRAFT] = 1e3 * median(drafts[1:])
        figures[STEP] = 1e3 * median(steps[1:])
    return figures


def _time_steps(target: Target, proposer: Proposer, context: int, count: int) -> tuple[list[float], list[float]]:
    """The seconds of `count` decode steps, and of the drafting in each."""
    timed = TimedProposer(proposer)
    engine = Engine(target, timed)
    request = engine.submit(dummy_prompt(target, context), SamplingParams(count * MAX_BLOCK_SIZE + 2))
    while not engine.step():
        pass
    steps = []
    drafts = []
    for _ in range(count):
        started = time.perf_counter()
        engine.step()
        steps.append(time.perf_counter() - started)
        drafts.append(timed.seconds["drafting"])
    engine.cancel(request)
    return steps, drafts


def time_llama_cpp(options: Namespace, flash_attention: str) -> Figures:
    """llama-bench samples nothing, and computes logits for a pass's last token only. dflash2's figures include both."""
    settings = ["-fa", int(flash_attention == "on"), *(["--load-mode", options.load_mode] if options.load_mode else [])]
    widths = ",".join(map(str, options.widths))
    figures, tests = _llama_bench(
        options, *settings, "-d", options.context, "-p", widths, "-n", options.decode, "-r", options.repeats
    )
    for test in tests:
        if test["n_gen"]:
            figures[DECODE] = test["avg_ns"] / 1e6 / test["n_gen"]
        else:
            figures[pass_name(test["n_prompt"])] = median(test["samples_ns"]) / 1e6
    if options.prefill:
        # Above, filling the context was the warm-up. Here a prompt of one token is.
        _, (_, prefill) = _llama_bench(options, *settings, "-p", f"1,{options.prefill}", "-n", 0, "-r", 1)
        figures[PREFILL] = prefill["avg_ns"] / 1e6 / options.prefill
    return figures | (_time_llama_drafts(options, *settings) if options.draft else {})


def _llama_bench(options: Namespace, *arguments: object) -> tuple[Figures, list[dict[str, Any]]]:
    """Its load time and peak memory, and a record for each test."""
    started = time.perf_counter()
    figures: Figures = {}
    lines = []
    full = command(options, "llama-bench", "-o", "jsonl", "--progress", "--no-warmup", *arguments)
    with subprocess.Popen(full, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if re.match(r"llama-bench: .* run \d", line):
                figures.setdefault(LOAD, time.perf_counter() - started)
            # Linux only. getrusage would count this process's memory too, which the child had until exec.
            with suppress(OSError):
                if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                    figures[MEMORY] = int(peak[1]) * 1024 / 1e9
    if process.returncode:
        raise failure("llama-bench", "".join(lines))
    return figures, [json.loads(line) for line in lines if line.startswith("{")]


def _time_llama_drafts(options: Namespace, *settings: object) -> Figures:
    """llama-bench runs no drafter, so these come from llama-server's timings and from its log."""
    drafts = DrafterFiles(options.draft).config.drafts
    speculation = ["-md", options.draft, "--spec-type", draft_type(options.draft)]
    speculation += ["--spec-draft-n-max", drafts, "--spec-draft-n-min", drafts]
    tokens = options.repeats + drafts + 2  # it stops drafting when a whole block no longer fits
    body = {"prompt": list(range(options.context)), "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "timings_per_token": True}
    with llama_server(options, *settings, *speculation, "-c", options.context + 2 * tokens, "-lv", 4) as server:
        with urllib.request.urlopen(f"{server.url}/completion", json.dumps(body).encode()) as response:
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data:")]
        log = server.log.read_text(errors="replace")
    timings = [event["timings"] for event in events if "timings" in event]
    steps = [
        after["predicted_ms"] - before["predicted_ms"]
        for before, after in pairwise(timings)
        if after.get("draft_n", 0) - before.get("draft_n", 0) == drafts
    ]
    drafting = re.search(r"#calls\(b,g,a\) = +\d+ +(\d+).*dur\(b,g,a\) = [\d.]+, ([\d.]+)", log)
    if not steps or not drafting:
        raise failure("Drafting in llama-server", log)
    return {DRAFT: float(drafting[2]) / int(drafting[1]), STEP: median(steps)}


def report(rounds: dict[str, list[Figures]]) -> str:
    medians = {
        engine: {name: median(figures[name] for figures in runs) for name in runs[0]} for engine, runs in rounds.items()
    }
    ours = medians.pop("dflash2")
    lines = ["| | dflash2 | llama.cpp | Its flash attention | dflash2 over llama.cpp |", "|---|---:|---:|---|---:|"]
    for name, value in ours.items():
        if peers := [(figures[name], setting) for setting, figures in medians.items() if name in figures]:
            best, setting = min(peers)
            lines.append(f"| {name} | {value:.4g} | {best:.4g} | {setting} | {value / best:.2f} |")
        else:
            lines.append(f"| {name} | {value:.4g} | | | |")
    return "\n".join(lines)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--draft", type=Path, metavar="DRAFTER.gguf", help="also time this drafter")
    add("--widths", type=count, nargs="+", default=[1, 6], metavar="N", help="the tokens in a pass")
    add("--context", type=count, default=128, metavar="N", help="the tokens in the KV cache when decoding starts")
    add("--prefill", type=int, default=256, metavar="N", help="the length of the prompt that is timed; 0 for none")
    add("--decode", type=count, default=8, metavar="N", help="the tokens of plain decoding in each repeat")
    add("--repeats", type=count, default=4, metavar="N", help="of each pass, in one round")
    add("--rounds", type=count, default=3, metavar="N", help="the turns that each engine takes")
    add("--flash-attn", nargs="+", choices=["on", "off"], default=["on", "off"], help="llama.cpp's settings to try")
    add("--load-mode", help="for llama.cpp. With `none`, its peak memory holds no mapped copy of repacked weights")
    options = parser.parse_args()
    options.widths = sorted({1, *options.widths})

    engines = ["dflash2", *options.flash_attn]
    rounds = defaultdict(list)
    for turn in range(options.rounds):
        for engine in reversed(engines) if turn % 2 else engines:
            if engine == "dflash2":
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(time_dflash2, options).result()
            else:
                figures = time_llama_cpp(options, engine)
            rounds[engine].append(figures)
            label = engine if engine == "dflash2" else f"llama.cpp, flash attention {engine}"
            print(label, {name: round(value, 2) for name, value in figures.items()}, file=sys.stderr)
    print(f"{options.model.name}, threads: {torch.get_num_threads()}\n\n{report(rounds)}")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
