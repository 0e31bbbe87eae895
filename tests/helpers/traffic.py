"""Random conversations that share openings, and a check that the pool accounts for every block."""

from collections import Counter

import torch

from dflash2.backends.segments import blocks_for
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from helpers import tiny
from helpers.requests import text
from helpers.scripted import FunctionTarget

ROWS = torch.eye(tiny.VOCAB)
OPENING = [7, 8, 9]  # of the reply's turn


def checksum_target(recurrent=False):
    """Its next token depends on every token in its blocks."""
    target = FunctionTarget(lambda tokens: ROWS[hash(tuple(tokens)) % 256], tiny.VOCAB, recurrent=recurrent)
    target.context_length = 8192
    return target


def cached_engine(target, proposer=None, prefill_rows=96, **limits):
    limits = KVLimits(**{"prefix_entries": 16} | limits)
    return Engine(target, proposer, {tiny.END}, limits=limits, prefill_rows=prefill_rows)


def turn(length, seed):
    return [*text(length, seed), tiny.END]


def random_prompt(rng, earlier, longest=200):
    """A new conversation under one of two system prompts, or an earlier text: repeated, continued or rewritten."""
    if earlier and rng.random() < 0.7:
        prompt = rng.choice(earlier[-6:])
        prompt = prompt[: rng.choice([len(prompt), len(prompt), 64, rng.randrange(1, len(prompt) + 1)])]
    else:
        prompt = turn(rng.choice([40, 63]), 0)
    return [*prompt, *rng.choice([[], turn(rng.randrange(1, 40), rng.random()), [*turn(5, rng.random()), 1, 2]])][
        :longest
    ]


def assert_accounted(engine):
    """Each block's reference count is the number of tables that hold it, and the limits are kept."""
    manager = engine._cache
    cache = manager.prefix_cache
    assert (
        Counter(block for prefix in cache.running + cache.finished for block in prefix.blocks)
        == manager.pool.ref_counts
    )
    assert all(len(prefix.blocks) == blocks_for(prefix.length) > 0 for prefix in cache.finished)
    assert len(cache.running) == len(engine._scheduler.running)
    assert len(cache.finished) <= manager._limits.prefix_entries
    assert engine.used_blocks <= manager.pool.capacity
    assert cache.states <= (manager._limits.states or cache.states)
