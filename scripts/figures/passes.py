"""Parts that time single passes on a GGUF file, beside llama.cpp. Figures are in seconds and bytes, by engine."""

import json
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median

from headline import PEER
from inputs import HEADLINE, Inputs
from peer import FLASH_ATTENTION, LlamaCpp

from dflash2.config.options import SamplingParams, Speculation
from dflash2.engine.contracts import Target
from dflash2.engine.engine import Engine
from dflash2.measure.bench.costs import dummy_prompt, pass_costs, prefill_costs
from dflash2.runner.runner import load_model
from dflash2.util.system import peak_bytes

Figures = dict[str, float]

OURS = "dflash2"
WIDTHS = (4, 8)
CONTEXT = 32  # tokens in the KV cache when decoding starts
LONG_CONTEXT = 1024
PREFILL = 64
_DECODED = 8  # tokens in one timing
_REPEATS = 3


def costs(inputs: Inputs, model: str) -> Iterator[dict[str, Figures]]:
    """The engines take turns, for as long as time allows."""
    path = inputs.path(model)
    with path.open("rb") as file:  # so that neither engine waits for the disk
        while file.read(1 << 24):
            pass
    started = time.perf_counter()
    target = load_model(Speculation("plain"), path, device="cpu").target
    sizes = {"load": time.perf_counter() - started, "layers": target.layer_count, "file": path.stat().st_size}
    prefill = 20 if inputs.quick else PREFILL
    rounds: dict[str, list[Figures]] = {}
    for _ in inputs.repeats(most=5):
        figures = {OURS: _our_costs(target, prefill) | sizes}
        if inputs.llama_cpp:
            figures |= _llama_cpp_costs(inputs.llama_cpp, path, prefill)
        for key, each in figures.items():
            rounds.setdefault(key, []).append(each)
        yield side_by_side(rounds)


def side_by_side(rounds: dict[str, list[Figures]]) -> dict[str, Figures]:
    """Medians over our rounds and over those of each of llama.cpp's settings. It gets its best for each figure."""
    medians = {key: {name: median(each[name] for each in runs) for name in runs[0]} for key, runs in rounds.items()}
    ours = medians.pop(OURS) | {"timings": len(rounds[OURS]) * _REPEATS}
    settings = list(medians.values())
    peer = {name: min(figures[name] for figures in settings) for name in settings[0]} if settings else {}
    return {OURS: ours, PEER: peer}


def _our_costs(target: Target, prefill: int) -> Figures:
    engine = _prefilled(target, CONTEXT)
    figures = {"decode": median(fmean(_time_step(engine) for _ in range(_DECODED)) for _ in range(_REPEATS))}
    engine.cancel(0)
    _, *wider = pass_costs(target, 1, widths=(1, *WIDTHS), context=CONTEXT, rounds=_REPEATS)
    figures |= {f"pass {cost.tokens}": cost.seconds for cost in wider}
    prefills = prefill_costs(target, [prefill] * _REPEATS)
    return figures | {"prefill": median(cost.seconds for cost in prefills) / prefill, "memory": peak_bytes() or 0}


def _llama_cpp_costs(llama_cpp: LlamaCpp, path: Path, prefill: int) -> dict[str, Figures]:
    """With flash attention and without. Filling the context is the warm-up."""
    lengths = ",".join(map(str, [*WIDTHS, prefill]))
    tests = ["-fa", ",".join(FLASH_ATTENTION), "-d", CONTEXT, "-p", lengths, "-n", _DECODED]
    run = llama_cpp.bench(path, *tests, "-r", _REPEATS, "--no-warmup")
    settings: dict[str, Figures] = {}
    for test in run.tests:
        figures = settings.setdefault(str(test["flash_attn"]), {"load": run.load_seconds, "memory": run.peak_bytes})
        seconds = median(test["samples_ns"]) / 1e9
        if test["n_gen"]:
            figures["decode"] = seconds / _DECODED
        elif test["n_prompt"] == prefill:
            figures["prefill"] = seconds / prefill
        else:
            figures[f"pass {test['n_prompt']}"] = seconds
    return settings


def long_context(inputs: Inputs) -> Iterator[dict[str, Figures]]:
    """Seconds a token of a long prefill, and of decoding behind a short prompt and behind the long one."""
    path = inputs.path(HEADLINE)
    target = load_model(Speculation("plain"), path, device="cpu").target
    length = 2 * CONTEXT if inputs.quick else LONG_CONTEXT
    engines = {"short": _prefilled(target, CONTEXT)}
    started = time.perf_counter()
    engines["long"] = _prefilled(target, length)
    ours = {"prefill": (time.perf_counter() - started) / length}
    tokens = inputs.length(32)
    ours |= {name: fmean(_time_step(engine) for _ in range(tokens)) for name, engine in engines.items()}
    figures = {OURS: ours}
    if inputs.llama_cpp:
        for setting in FLASH_ATTENTION:
            with inputs.llama_cpp.server(path, "-fa", setting, "-c", length + 2 * tokens) as url:
                short, long = (_complete(url, dummy_prompt(target, each), tokens) for each in (CONTEXT, length))
            figures[f"{PEER}, flash attention {setting}"] = {
                "prefill": 1 / long["prompt_per_second"],
                "short": short["predicted_ms"] / 1e3 / tokens,
                "long": long["predicted_ms"] / 1e3 / tokens,
            }
    yield figures


def _complete(url: str, prompt: Sequence[int], tokens: int) -> Figures:
    """llama-server's own timings of that many decode steps. The reply's first token is the prefill's."""
    body = {"prompt": prompt, "n_predict": tokens + 1, "temperature": 0, "ignore_eos": True}
    with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as response:
        return json.load(response)["timings"]


def _prefilled(target: Target, length: int) -> Engine:
    engine = Engine(target, None)
    engine.submit(dummy_prompt(target, length), SamplingParams(64))
    while not engine.step():
        pass
    return engine


def _time_step(engine: Engine) -> float:
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started
