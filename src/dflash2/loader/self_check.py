"""The check at load: a few passes on the Triton kernels and CUDA graphs must agree with torch ops on the same weights.

These kernels are compiled for the user's own card, driver and model, so that is where they have to be tested. The
passes have every size that has a kernel of its own, so nothing is compiled later, while requests wait.
"""

import copy
import gc
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from dflash2.backends.base import ROW_TILES, Ops
from dflash2.backends.segments import Segment, blocks_for
from dflash2.backends.select import fall_back, torch_ops
from dflash2.errors import FitError, root_cause
from dflash2.models.mtp import Mtp
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.system import explaining_memory_errors
from dflash2.util.terminal import progress

PROMPT_LENGTH = 140  # enough for the prefill's own matmul, and for attention to split its context
_TREE = (-1, 0, 0, 1, 2, 2, 4, 6)
_PATH = (0, 2, 4, 6)
# The relative error that rounding explains after a few layers, as a root mean square over rows. It grows over a whole
# model, so that is held to a looser bound, which still catches a kernel that only the later layers use.
_EARLY_LAYERS = 4
_BFLOAT16_ERROR = 0.08
_OTHER_ERROR = 0.02
_WHOLE_MODEL = 5

_Progress = Callable[[int, int], None]  # is told how many passes are done, and of how many
_Results = Iterator[tuple[str, Tensor, float]]  # each with a name, and a factor on the error that it may have


class _Loaded(Protocol):
    @property
    def ops(self) -> Ops: ...
    def on(self, ops: Ops) -> Self: ...


_Model = TypeVar("_Model", bound=_Loaded)


def checked_target(target: BuiltinTarget) -> BuiltinTarget:
    return _checked(target, _run_target, "model")


def checked_drafter(drafter: Drafter) -> Drafter:
    return _checked(drafter, _run_drafter, "drafter")


def checked_mtp(head: Mtp) -> Mtp:
    return _checked(head, _run_mtp, "MTP head")


def _checked(model: _Model, run: Callable[[_Model, _Progress], _Results], name: str) -> _Model:
    """`model` if it passes or needs no check, and otherwise its weights on the eager backend."""
    ops = model.ops
    if not ops.capabilities.graphs:
        return model
    eager = torch_ops(ops.device, ops.dtype, ops.kv_dtype)
    try:
        with torch.inference_mode(), progress() as show, explaining_memory_errors():
            results = run(model.on(_fixed_routing(ops)), partial(show, f"Compiling and checking the {name}'s kernels"))
            fault = _first_mismatch(results, run(model.on(_fixed_routing(eager)), lambda *_: None), ops.dtype)
    except FitError:  # torch ops would need more
        raise
    except Exception as error:
        fault = root_cause(error)
    gc.collect()  # the copies' caches and graphs, before a server measures the free memory
    if not fault:
        return model
    fall_back(f"The fast CUDA path failed its check on this {name} ({fault})")
    return model.on(eager)


def _fixed_routing(ops: Ops) -> Ops:
    """A copy of `ops` in which a row's place in the pass decides its experts.

    Where a router nearly ties, rounding alone picks another expert, and that changes a row as much as a fault would.
    """

    def experts(x: Tensor, logits: Tensor, *arguments: Any) -> Tensor:
        rows, count = logits.shape
        ranks = (torch.arange(count, device=x.device) + torch.arange(rows, device=x.device)[:, None]) % count
        return ops.experts(x, (ranks / -4).to(logits.dtype), *arguments)

    fixed = copy.copy(ops)
    vars(fixed)["experts"] = experts
    return fixed


def _first_mismatch(results: _Results, references: _Results, dtype: torch.dtype) -> str | None:
    limit = _BFLOAT16_ERROR if dtype == torch.bfloat16 else _OTHER_ERROR
    for (name, result, factor), (_, reference, _) in zip(results, references, strict=True):
        errors = (result.float() - reference.float()).norm(dim=-1) / (reference.float().norm(dim=-1) + 1e-9)
        if not (error := float(errors.square().mean().sqrt())) <= factor * limit:  # which NaN is not
            return f"{name} differ by {error:.0%}"
    return None


def _run_target(target: BuiltinTarget, report: _Progress) -> _Results:
    """Prefill, a tree, a batch that replays the tree's graph, and a plain step. Each reads what the last committed."""
    rng = random.Random(0)
    taps = (min(_EARLY_LAYERS, target.layer_count) - 1,)
    length = min(PROMPT_LENGTH, target.context_length // 2)
    long, short = (target.open(length + 2 * len(_TREE)) for _ in range(2))
    passes: dict[str, list[tuple[int, int, tuple[int, ...] | None, range | tuple[int, ...]]]] = {
        "prefill": [(long, length, None, range(length)), (short, 3, None, range(3))],
        "a draft tree": [(long, len(_TREE), _TREE, _PATH)],
        "a batch": [(short, 4, (-1, 0, 1, 2), range(2)), (long, 3, (-1, 0, 0), (0, 2))],
        "a plain step": [(long, 1, (-1,), range(1))],
    }
    for rows in (
        *(rows for rows in ROW_TILES[1:] if rows < length),
        length,
    ):  # the last puts the LM head through cuBLAS
        passes[f"a chain of {rows}"] = [(target.open(rows), rows, tuple(range(-1, rows - 1)), range(1))]
    for done, (name, requests) in enumerate(passes.items()):
        report(done, len(passes))
        segments = [
            Segment.of(slot, rng.choices(range(target.vocab_size), k=rows), parents)
            for slot, rows, parents, _ in requests
        ]
        for logits, features in target.forward(segments, taps):
            assert features is not None
            yield f"hidden states of {name}", features, 1
            yield f"logits of {name}", logits, _WHOLE_MODEL
        for slot, *_, path in requests:
            target.commit(slot, path)


def _run_drafter(drafter: Drafter, report: _Progress) -> _Results:
    """Store contexts of each size, run blocks after them, and score their lattices."""
    ops = drafter.ops
    config = drafter.config
    generator = torch.Generator().manual_seed(0)
    cache = ops.cache(config.backbone.attention_layers)
    sizes = (1, *ROW_TILES[1:], PROMPT_LENGTH)

    def draft(x: Tensor, positions: Tensor, tokens: Tensor) -> list[Tensor]:
        hidden = drafter(x, positions, cache, tokens[:, 0, 0])
        pairs = drafter.head.pair_scores(hidden, tokens[:, 0, 0], tokens)
        lattice = drafter.head.lattice(tokens, torch.zeros_like(tokens), pairs)
        return [hidden, lattice.scores.flatten(1)]

    run = drafter.capture(draft)
    for done, rows in enumerate(sizes):
        report(done, len(sizes))
        count = -(-rows // config.block_size)
        length = blocks_for(rows + config.block_size)
        tables = [range(index * length, (index + 1) * length) for index in range(count)]
        for blocks in tables:
            features = ops.cast(torch.randn(rows, drafter.fc.in_features, generator=generator))
            positions = cache.plan([Segment(0, rows, blocks=blocks)])
            for layer, (keys, values) in enumerate(drafter.context(features, positions)):
                cache.store(layer, keys, values)
        x = ops.cast(torch.randn(count, config.block_size, config.target_width, generator=generator))
        shape = count, config.block_size, config.head.candidates
        tokens = torch.randint(config.backbone.vocab_size, shape, generator=generator)
        positions = cache.plan([Segment(0, config.block_size, blocks=blocks, start=rows) for blocks in tables])
        hidden, scores = run(x, positions.view(count, -1), tokens.to(ops.device))
        yield "hidden states", hidden, _WHOLE_MODEL
        yield "the selector's scores", scores, _WHOLE_MODEL


def _run_mtp(head: Mtp, report: _Progress) -> _Results:
    generator = torch.Generator().manual_seed(0)
    cache = head.ops.cache(head.backbone.attention_layers)
    sizes = (1, *ROW_TILES[1:], PROMPT_LENGTH)
    for done, rows in enumerate(sizes):
        report(done, len(sizes))
        states, embeddings = head.ops.cast(torch.randn(2, rows, head.backbone.hidden_size, generator=generator))
        positions = cache.plan([Segment(0, rows, blocks=range(blocks_for(rows)))])
        yield "hidden states", head(states, embeddings, positions, cache), _WHOLE_MODEL
