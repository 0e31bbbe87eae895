"""Simulate how a decode pass of the CPU kernels scales over threads, from the measured time of each work item.

Items are timed on one thread and dealt out as `Program::run` deals them. Memory bandwidth is taken to grow with the
threads, so this shows only what idle threads and their meetings after each kernel cost.
"""

import argparse
import heapq
from collections.abc import Sequence

import numpy as np
import torch
from full_size import PAIRS, random_target

from dflash2.backends.cpu.graph import CapturedFunction
from dflash2.backends.segments import Segment
from dflash2.engine.contracts import Target
from dflash2.models.targets.builtin import BuiltinTarget

# Assumed, since they cannot be measured on few cores. A cache line takes about 100 ns between the cores of a server.
CACHE_LINE_SECONDS = 100e-9
LINES_PER_STEP = 4  # from the last item's end until the next step's first inputs have arrived
COUNTER_SECONDS = 30e-9  # for each thread that reports its items, one after another
REPEATS = 3


def step_seconds(items: Sequence[float], threads: int) -> float:
    """Each thread takes its own share in order, and then what is left of its neighbours'."""
    ends = [len(items) * (thread + 1) // threads for thread in range(threads)]
    taken = [0, *ends[:-1]]
    free = [(0.0, thread, 0) for thread in range(threads)]  # when, who, and how far away the share that it looks at is
    finished = 0.0
    while free:
        now, thread, distance = heapq.heappop(free)
        owner = (thread + distance) % threads
        if taken[owner] < ends[owner]:
            now += items[taken[owner]]
            finished = max(finished, now)
            taken[owner] += 1
            heapq.heappush(free, (now, thread, distance))
        elif distance + 1 < threads:
            heapq.heappush(free, (now + CACHE_LINE_SECONDS, thread, distance + 1))
    if threads == 1 or not items:
        return finished
    return finished + LINES_PER_STEP * CACHE_LINE_SECONDS + COUNTER_SECONDS * min(threads, len(items))


@torch.inference_mode()
def item_seconds(target: Target, rows: int, context: int, threads: int) -> list[list[float]]:
    """Of each kernel call in a pass that is planned for so many threads. Cached keys and values are zeros."""
    assert isinstance(target, BuiltinTarget)
    torch.set_num_threads(threads)
    blocks = list(range((context + rows) // 32 + 1))
    slot = target.attach(blocks, context, None)
    target.forward([Segment.of(slot, list(range(rows)), range(-1, rows - 1))], ())
    captured = target._graphs[(), True]
    assert isinstance(captured, CapturedFunction)
    assert captured._graph
    runs = [captured._graph.program.time_items(rows) for _ in range(REPEATS)]
    target.close(slot)
    return [np.median(step, axis=0).tolist() for step in zip(*runs, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PAIRS, default="qwen3.8-27b")
    parser.add_argument("--layers", type=int, default=8, help="fewer than the model has, to save memory")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    config = PAIRS[options.model][0]
    depth = config["num_hidden_layers"]
    config["num_hidden_layers"] = layers = min(options.layers, depth)
    model = random_target(options.model, torch.device("cpu"))
    for width in (1, 8):
        for count in options.threads:
            *body, head = item_seconds(model, width, options.context, count)
            alone, together = (
                sum(step_seconds(step, each) for step in body) * depth / layers + step_seconds(head, each)
                for each in (1, count)
            )
            print(f"Simulated: {width} rows on {count} threads, {alone / together / count:.0%} efficient")
