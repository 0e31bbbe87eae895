"""Proposers and a target that do as a test says, and a way to run an engine to the end."""

import itertools

import torch

from dflash2.core import Capabilities, Draft, TargetOutput
from dflash2.engine.engine import Engine


class Scripted:
    """Proposes whatever `script(request)` returns."""

    taps = ()

    def __init__(self, script):
        self.script = script

    def propose(self, requests):
        return [self.script(request) for request in requests]

    def open(self, request): ...
    def rewind(self, request, length): ...
    def observe(self, request, features): ...
    def timed(self, seconds): ...
    def close(self, request): ...


def right_for(count, text, drafts=5):
    """Knows the whole `text`, prompt included, and spoils every draft after the first `count`."""

    def script(request):
        truth = [*text[len(request.tokens) :], *[0] * drafts][:drafts]
        return Draft.chain([token if i < count else token ^ 1 for i, token in enumerate(truth)])

    return Scripted(script)


class FunctionTarget:
    """A target whose logits are `function(tokens so far)`."""

    kernels = "torch"
    device = torch.device("cpu")
    dtype = torch.float32
    capabilities = Capabilities()
    layer_count = 1
    context_length = 4096
    supports_trees = False

    def __init__(self, function, vocab_size):
        self.function = function
        self.vocab_size = vocab_size
        self.slots = {}
        self._tentative = {}
        self._ids = itertools.count()

    @classmethod
    def reciting(cls, text, vocab_size):
        """Says `text`, which begins with the prompt, whatever it is given."""
        rows = torch.eye(vocab_size)
        return cls(lambda tokens: rows[text[min(len(tokens), len(text) - 1)]], vocab_size)

    def open(self, capacity):
        slot = next(self._ids)
        self.slots[slot] = []
        return slot

    def forward(self, segments, taps):
        outputs = []
        for slot, _, parents, tokens, *_ in segments:
            self._tentative[slot] = list(tokens)
            ends = range(1, len(tokens) + 1) if parents else [len(tokens)]
            logits = [self.function(self.slots[slot] + list(tokens[:end])) for end in ends]
            outputs.append(TargetOutput(torch.stack(logits), None))
        return outputs

    def commit(self, slot, rows):
        self.slots[slot] += [self._tentative[slot][row] for row in rows]

    def rewind(self, slot, length, capacity):
        del self.slots[slot][length:]
        return length

    def close(self, slot):
        del self.slots[slot]


def run_all(engine, requests):
    """Each (prompt, params) request's updates."""
    updates = {engine.submit(*request): [] for request in requests}
    while any(request_id in engine for request_id in updates):
        for update in engine.step():
            updates.get(update.request_id, []).append(update)
    return list(updates.values())


def run(target, proposer, prompt, params, end_tokens=(), **options):
    return run_all(Engine(target, proposer, end_tokens, **options), [(prompt, params)])[0]


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]
