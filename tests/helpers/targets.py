"""Checks of a target against transformers."""

from functools import lru_cache

import torch
from torch.testing import assert_close

from dflash2.backends.segments import Segment
from helpers import tiny

TAPS = (0, 2, tiny.LAYERS - 1)
ROUNDING = {"rtol": 1e-4, "atol": 1e-4}


def random_tokens(count):
    return torch.randint(tiny.VOCAB, (count,)).tolist()


def chain(slot, tokens):
    return Segment.of(slot, tokens, range(-1, len(tokens) - 1))


def prefill(target, tokens, taps=()):
    slot = target.open(256)
    (output,) = target.forward([Segment.of(slot, tokens)], taps)
    target.commit(slot, range(len(tokens)))
    return slot, output


@lru_cache(128)  # a test asks for the same texts with each set of kernels
def _reference(model, text):
    return model(torch.tensor([text]), output_hidden_states=True, use_cache=False)


def assert_matches(model, text, output, rows):
    """`rows` of a pass's output equal what `model` gives, without a KV cache, for the last tokens of `text`."""
    fresh = _reference(model, tuple(text))
    assert_close(output.logits[rows], fresh.logits[0, -len(rows) :], **ROUNDING)
    features = torch.cat([fresh.hidden_states[tap + 1][0, -len(rows) :] for tap in TAPS], 1)
    assert_close(output.features[rows], features, rtol=1e-4, atol=1e-5 * features.abs().max().item())


def check_every_rejection(target, model):
    """Accept 1 to 6 tokens of six-token passes, before and after a sliding window of 6 fills."""
    text = random_tokens(3)
    slot, _ = prefill(target, text)
    for kept in (2, 1, 6, 1, 5, 3, 4, 1):
        tokens = random_tokens(6)
        (output,) = target.forward([chain(slot, tokens)], TAPS)
        assert_matches(model, text + tokens, output, list(range(6)))
        target.commit(slot, range(kept))
        text += tokens[:kept]
