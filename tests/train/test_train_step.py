"""A training step's gradients, however it is split up, and its memory at full size."""

import random
import weakref

import pytest
import torch
from helpers import published, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dflash2.backends.eager.ops import EagerOps
from dflash2.config.training import Recipe
from dflash2.models.modules import Linear
from dflash2.speculation.drafter.network import Drafter
from dflash2.train import loss
from dflash2.train.blocks import DraftBlocks, draw_anchors
from dflash2.train.loss import LossVocabulary, Objective, micro_batch_size
from dflash2.train.matmul import TrainingOps
from dflash2.train.recorder import Sample


def parts(config, recipe, device, dtype, length):
    """A random drafter, its objective, and one step's anchors."""
    vocab_size = config.backbone.vocab_size
    width = config.target_width
    table = Linear(EagerOps(device, dtype), width, vocab_size)
    table.load(lambda _: torch.randn(vocab_size, width, device=device))
    model = Drafter(TrainingOps(device, dtype), config, table.rows)
    shapes = model.shapes()
    model.load(lambda name: torch.randn(shapes[name], device=device) * 0.2)
    objective = Objective(model.requires_grad_(), (table, table), torch.ones(1, device=device), recipe, dtype)
    reply = min(256, length // 2)
    sizes = (length - 1, len(config.taps) * width), (reply - 1, width)
    states = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in sizes)
    sample = Sample(torch.randint(5, (length,)), length - reply, *states)
    return model, objective, draw_anchors([sample], recipe.step_sequences, recipe.sequence_anchors, random.Random(0))


def micro_batches(anchored, size, config, device):
    return ((DraftBlocks.of(anchored[i : i + size], config, device), None) for i in range(0, len(anchored), size))


def test_the_sampled_softmax_estimates_the_whole_one():
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(50, (30_000,), generator=generator)
    logits = torch.randn(len(counts), generator=generator)
    present = counts.argsort()[:6].view(2, 3)  # the rarest
    estimates = []
    for _ in range(20):
        sampled = LossVocabulary.draw(present, counts, 2000, generator)
        assert len(sampled.tokens) < 2600
        assert (counts[sampled.tokens] >= 47).sum() == (counts >= 47).sum() < 2000
        estimates.append(
            sampled.log_probs(logits[sampled.tokens].expand(2, -1), torch.searchsorted(sampled.tokens, present))
        )
    torch.testing.assert_close(torch.stack(estimates).mean(0), logits.log_softmax(0)[present], rtol=0, atol=0.06)
    assert LossVocabulary.draw(present, counts, len(counts), generator) is None


def test_chunks_and_micro_batches_change_no_gradient(monkeypatch):
    config = published.parse(tiny.drafter_config())
    model, objective, anchored = parts(
        config, Recipe(1, step_sequences=3, sequence_anchors=6), "cpu", torch.float32, 40
    )

    def step(size):
        model.zero_grad()
        losses = objective.backward(micro_batches(anchored, size, config, "cpu"))
        return losses, {name: parameter.grad for name, parameter in model.named_parameters()}

    whole = step(3)
    assert all(whole[0] > 0)
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 1)
    torch.testing.assert_close(step(2), whole, rtol=1e-3, atol=1e-4)

    # Against finite differences. Position weights count as constants, so they are made so.
    monkeypatch.setattr(loss, "_position_weights", lambda _, valid: valid.float())
    gradient = step(3)[1]["fc.weight"]
    totals = []
    for distance in (1e-3, -2e-3):
        model.fc.weight.data += distance * gradient / gradient.norm()
        totals.append(step(3)[0].sum())
    assert float(totals[0] - totals[1]) / 2e-3 == pytest.approx(float(gradient.norm()), rel=0.05)


class PeakMemory(TorchDispatchMode):
    """The most bytes of new tensors that were alive at once."""

    peak = 0
    alive = 0

    def __init__(self):
        super().__init__()
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self._seen.update(storages((arguments, options)))
        result = function(*arguments, **options or {})
        for storage in storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


def storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_meta]


@pytest.mark.parametrize(("name", "limit"), [("Qwen3-4B-DFlash-b16", 8e9), ("Qwen3.8-27B-DFlash2", 16e9)])
def test_a_default_step_fits_a_gpu(name, limit):
    """Gradients are counted, and on meta tensors attention is not fused. Later micro-batches take as much."""
    stated = published.NATIVE[name][0]
    stated = stated | {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": stated["dflash_config"] | published.SELECTOR,
    }
    config = published.parse(stated)
    recipe = Recipe.default(config.backbone.hidden_size, config.target_width, on_cpu=False, start="nothing")
    model, objective, anchored = parts(config, recipe, "meta", torch.bfloat16, 2048)
    size = micro_batch_size(config, recipe, 2048, 80e9)
    assert micro_batch_size(config, recipe, 2048, 4e9) == 1
    with PeakMemory() as memory:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        objective.backward(micro_batches(anchored[:size], size, config, "meta"))
    print(name, size, memory.peak / 1e9)
    assert limit / 4 < memory.peak < limit
