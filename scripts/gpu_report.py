"""The figures of scripts/check-gpu, on random weights at a published pair's size."""

import argparse
import os
import platform
import random
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

import torch
from full_size import (
    DFLASH2,
    IN_FOUR_BITS,
    PAIRS,
    random_drafter,
    random_target,
    random_weights,
    transformers_model,
)

from dflash2 import DFlash2Error, SamplingParams
from dflash2.backends.select import choose_device, torch_ops
from dflash2.config.options import DEVICES, Speculation
from dflash2.config.training import Recipe
from dflash2.engine.acceptance_monitor import without_acceptance_notices
from dflash2.engine.contracts import Proposer, Target
from dflash2.engine.engine import Engine
from dflash2.loader.drafter import build_proposer
from dflash2.measure.bench.costs import CONTEXT, dummy_prompt, pass_costs
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.train.blocks import DraftBlocks, draw_anchors
from dflash2.train.loss import Objective, micro_batch_size
from dflash2.train.matmul import TrainingOps
from dflash2.train.optimiser import Optimiser
from dflash2.train.recorder import Sample
from dflash2.util.fields import Fields
from dflash2.util.system import describe, memory_limit

GREEDY = SamplingParams(4096)
SAMPLED = replace(GREEDY, temperature=0.7, top_k=20, top_p=0.95, seed=0)
BLOCK_OF_EIGHT = DFLASH2 | {"block_size": 8}
PUBLISHED_ACCEPTANCE = 4.8
WIDTHS = (1, 2, 4, 8, 16, 32, 64)
STEPS = 24
TRAINING_CONTEXT = 2048


def median_seconds(work: Callable[[], object], repeats: int = STEPS) -> float:
    """`work` must wait for the device. The median leaves out the first calls, which compile and capture."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, in copies far larger than any cache."""
    source, destination = torch.zeros(2, 1 << (22 if device.type == "cpu" else 28), device=device)

    def copies() -> float:
        for _ in range(10):
            destination.copy_(source)
        return float(destination[0])

    return 10 * 2 * source.nbytes / median_seconds(copies, 5)


def step_seconds(
    target: Target, proposer: Proposer | None, params: SamplingParams = GREEDY, requests: int = 1
) -> float:
    engine = Engine(target, proposer)
    ids = [engine.submit(dummy_prompt(target, CONTEXT), params) for _ in range(requests)]
    if not any(len(engine.step()) == requests for _ in range(8 * requests)):
        raise DFlash2Error(f"{requests} requests do not fit on this device at once.")
    seconds = median_seconds(engine.step)
    for request_id in ids:
        engine.cancel(request_id)
    return seconds


def transformers_seconds(name: str, device: torch.device) -> float:
    """For each token of a greedy `generate`."""
    with device:
        model = transformers_model(name).eval()
    prompt = torch.arange(16, device=device)[None]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": STEPS, "eos_token_id": None}
    return median_seconds(lambda: model.generate(prompt, **options).tolist(), 3) / STEPS


def report_decoding(name: str, target: Target) -> None:
    weights = random_weights(name, target.device)
    # A step looks up one row of an embedding table that is not also the LM head.
    read = weights.size - ("lm_head.weight" in weights.names) * weights.size_of(["model.embed_tokens.weight"])
    speed = bandwidth(target.device)
    plain = step_seconds(target, None)
    print(f"  Bandwidth limit  {speed / read:7.1f} tokens/s: {read / 1e9:.3g} GB of weights at {speed / 1e9:,.0f} GB/s")
    print(f"  Plain            {1 / plain:7.1f} tokens/s: {read / speed / plain:.0%} of the limit (the aim is 70%)")
    if name not in IN_FOUR_BITS:
        print(f"  transformers     {1 / transformers_seconds(name, target.device):7.1f} tokens/s")
    costs = pass_costs(target, requests=1, widths=WIDTHS)
    print("  Cost by width   ", ", ".join(f"{cost.tokens}: {cost.relative:.2f}x" for cost in costs))

    with tempfile.TemporaryDirectory(prefix="dflash2-") as scratch:
        drafter = random_drafter(PAIRS[name][1] | BLOCK_OF_EIGHT, target, Path(scratch, "drafter"))
        chain = build_proposer(Speculation("chain"), target, drafter)
        print(f"  A cycle of eight tokens, drafted on {drafter.model.ops.name} kernels (the aim is 1.4 plain steps):")
    for label, params, requests in (("greedy", GREEDY, 1), ("sampled", SAMPLED, 1), ("16 requests", GREEDY, 16)):
        cycle = step_seconds(target, chain, params, requests)
        cost = cycle / step_seconds(target, None, params, requests)
        print(
            f"    {label:12} {1e3 * cycle:7.2f} ms, {cost:.2f} plain steps: "
            f"{PUBLISHED_ACCEPTANCE / cost:.1f}x projected at {PUBLISHED_ACCEPTANCE} tokens a pass"
        )


def report_training(name: str, target: Target) -> None:
    """Two default steps, since the optimiser's state exists only after the first."""
    device = target.device
    stated = PAIRS[name][1] | DFLASH2 | {"num_target_layers": target.layer_count}
    config = DrafterConfig.parse(Fields(stated, "drafter"))
    recipe = Recipe.default(config.target_width, config.target_width, on_cpu=device.type == "cpu", start="nothing")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tables = target.embedding_and_head()
    shapes = Drafter(torch_ops(), config, tables[0].rows).shapes()
    model = Drafter(TrainingOps(device, dtype), config, tables[0].rows)
    model.load(lambda key: torch.randn(shapes[key], device=device) * 0.02)
    objective = Objective(model.requires_grad_(), tables, torch.ones(1, device=device), recipe, dtype)
    optimiser = Optimiser(model, recipe.learning_rate, dtype)
    length = TRAINING_CONTEXT // (16 if device.type == "cpu" else 1)
    sizes = (length - 1, model.fc.in_features), (length // 2 - 1, config.target_width)
    sample = Sample(torch.randint(500, (length,)), length // 2, *(torch.randn(size).bfloat16() for size in sizes))
    anchored = draw_anchors([sample], recipe.step_sequences, recipe.sequence_anchors, random.Random(0))
    free = memory_limit(device) - 2 * sum(parameter.nbytes for parameter in model.parameters())
    size = micro_batch_size(config, recipe, length, free)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(2):
        started = time.perf_counter()
        objective.backward(
            (DraftBlocks.of(anchored[i : i + size], config, device), None) for i in range(0, len(anchored), size)
        )
        optimiser.step(1)
    seconds = time.perf_counter() - started
    print(f"  A training step of {length:,} tokens of context, in micro-batches of {size}: {seconds:.2f} s")
    if device.type == "cuda":
        print(f"  Its peak memory, with the target: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")


def report_threads(name: str) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    target = random_target(name, torch.device("cpu"))
    print(f"{name} on {target.kernels} kernels, {describe(target.device)['processor']}")
    for threads in sorted({min(2**power, cores) for power in range(1, 8)}, reverse=True):
        torch.set_num_threads(threads)
        single, wide = pass_costs(target, requests=1, widths=(1, 8), context=8, rounds=3)
        print(f"  {threads:3} threads: {1 / single.seconds:6.1f} tokens/s, and 8 tokens cost {wide.relative:.2f}x")


def report_versions(device: torch.device) -> None:
    facts = describe(device) | {"python": platform.python_version()}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["architecture"] = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        facts["memory"] = f"{memory_limit(device) / 1e9:.1f} GB free of {card.total_memory / 1e9:.1f}"
    libraries = {each.name.lower(): each.version for each in distributions()}
    facts |= {name: version for name, version in libraries.items() if re.search("triton|^transformers$", name)}
    print("\n".join(f"{name}: {value}" for name, value in facts.items()))


@without_acceptance_notices()  # a random drafter is never right
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pair", choices=PAIRS, nargs="?", default="qwen3-4b")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--threads", action="store_true", help="time the CPU kernels by their threads instead")
    parser.add_argument("--versions", action="store_true", help="describe the machine and its libraries instead")
    options = parser.parse_args()
    if options.versions:
        report_versions(choose_device(options.device))
        return
    if options.threads:
        report_threads(options.pair)
        return
    started = time.perf_counter()
    target = random_target(options.pair, choose_device(options.device))
    seconds = time.perf_counter() - started
    print(f"{options.pair} on {target.kernels} kernels, {describe(target.device)['device']}: loaded in {seconds:.0f} s")
    report_decoding(options.pair, target)
    report_training(options.pair, target)
    if target.device.type == "cuda" and not target.capabilities.graphs and "DFLASH2_KERNELS" not in os.environ:
        raise DFlash2Error("These are the eager path's figures. The notice above says why.")


if __name__ == "__main__":
    try:
        main()
    except (DFlash2Error, torch.OutOfMemoryError) as error:
        raise SystemExit(f"error: {error}") from None
