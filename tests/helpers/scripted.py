"""Proposers and a target that do as a test says, and a way to run an engine to the end."""

from collections import defaultdict
from itertools import chain

import torch

from dflash2.backends.base import Capabilities
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.segments import KV_BLOCK_SIZE, TargetOutput
from dflash2.engine.contracts import Draft, Proposer
from dflash2.engine.engine import Engine
from dflash2.models.targets.base import PagedTarget


class Scripted(Proposer):
    """Proposes whatever `script(request)` returns."""

    def __init__(self, script):
        self.script = script

    def propose(self, requests):
        return [self.script(request) for request in requests]


def right_for(count, text, drafts=5):
    """Knows the whole `text`, prompt included, and spoils every draft after the first `count`."""

    def script(request):
        truth = [*text[len(request.tokens) :], *[0] * drafts][:drafts]
        return Draft.chain([token if i < count else token ^ 1 for i, token in enumerate(truth)])

    return Scripted(script)


class TokenStorage:
    """Its KV cache is the tokens themselves."""

    layout = "tokens"
    block_bytes = 8 * KV_BLOCK_SIZE

    def __init__(self):
        self.blocks = defaultdict(lambda: [-1] * KV_BLOCK_SIZE)

    def reserve(self, blocks): ...

    def copy_block(self, source, destination):
        self.blocks[destination] = list(self.blocks[source])

    def read_block(self, block):
        return torch.tensor(self.blocks[block]).view(torch.uint8)

    def write_block(self, block, data):
        self.blocks[block] = data.clone().view(torch.int64).tolist()

    def store(self, blocks, start, tokens):
        for position, token in enumerate(tokens, start):
            self.blocks[blocks[position // KV_BLOCK_SIZE]][position % KV_BLOCK_SIZE] = token

    def read(self, blocks, length):
        return list(chain.from_iterable(self.blocks[block] for block in blocks))[:length]


class FunctionTarget(PagedTarget):
    """A target whose logits are `function(tokens so far)`. If `recurrent`, it checks its state against its blocks."""

    kernels = "torch"
    device = torch.device("cpu")
    dtype = torch.float32
    ops = EagerOps()
    capabilities = Capabilities()
    layer_count = 1
    context_length = 4096
    supports_trees = False
    portable_states = True

    def __init__(self, function, vocab_size, *, recurrent=False):
        super().__init__()
        self.function = function
        self.vocab_size = vocab_size
        self.storage = TokenStorage()
        self.computed = 0  # prefilled tokens
        self._recurrent = recurrent
        self._sums = {}

    @classmethod
    def reciting(cls, text, vocab_size):
        """Says `text`, which begins with the prompt, whatever it is given."""
        rows = torch.eye(vocab_size)
        return cls(lambda tokens: rows[text[min(len(tokens), len(text) - 1)]], vocab_size)

    def state_bytes(self, length):
        return 4 * self._recurrent

    def forward(self, segments, taps):
        outputs = []
        for slot, rows, parents, tokens, blocks, start in map(self._place, segments):
            self.storage.store(blocks, start, tokens)
            text = self.storage.read(blocks, start + rows)
            assert not self._recurrent or self._sums[slot] == sum(text[:start])
            self.computed += 0 if parents else rows
            ends = range(start + 1, start + rows + 1) if parents else [start + rows]
            outputs.append(TargetOutput(torch.stack([self.function(text[:end]) for end in ends]), None))
        return outputs

    def snapshot(self, slot):
        return torch.tensor([float(self._sums[slot])])

    def state_to_bytes(self, state):
        return [state.view(torch.uint8)]

    def state_from_bytes(self, length, data):
        return data.clone().view(torch.float32)

    def _start(self, slot, length, state):
        self._sums[slot] = 0 if state is None else int(state)

    def _keep(self, segment, rows):
        self._sums[segment.slot] += sum(segment.tokens[row] for row in rows)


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
