"""Random prompts, and one request run to its end."""

import random

from dflash2 import SamplingParams

GREEDY = SamplingParams(max_tokens=13)


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def answer(engine, prompt, params=GREEDY, **options):
    request_id = engine.submit(prompt, params, **options)
    updates = []
    while request_id in engine:
        updates += engine.step()
    return updates
