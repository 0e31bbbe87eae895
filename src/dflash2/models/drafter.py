"""The DFlash and DFlash 2 drafter. It holds no cache and has no modes: the `Attend` it is given decides."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dflash2.config.drafter import DrafterConfig
from dflash2.models.layer import Attend, Layer
from dflash2.models.parts import Linear, Part, RmsNorm, unloaded
from dflash2.models.rotary import Rotary
from dflash2.ops.reference import Ops


class Lattice(NamedTuple):
    """Each draft position's candidates, and the score of each after each of the position before."""

    candidates: Tensor  # [blocks, drafts, k]
    scores: Tensor  # [blocks, drafts, k before, k]; at the first position every row follows the anchor


class Selector(Part):
    """Scores how well a candidate follows the token before it."""

    def __init__(self, ops: Ops, vocab_size: int, hidden_size: int, rank: int) -> None:
        super().__init__(ops)
        self.predecessor_codebook = unloaded(vocab_size, rank)
        self.successor_codebook = unloaded(vocab_size, rank)
        self.hidden_projection = Linear(ops, hidden_size, rank)

    def place(self, name: str, stored: Tensor) -> Tensor:
        return stored.to(self.ops.device)  # large, and only a few rows are read at a time

    def forward(self, hidden: Tensor, before: Tensor, candidates: Tensor) -> Tensor:
        """[..., hidden], [..., j] tokens before and [..., k] candidates give [..., j, k] scores."""
        gate = self.hidden_projection(hidden).float()[..., None, :]
        predecessors = nn.functional.embedding(before, self.predecessor_codebook).float()
        successors = nn.functional.embedding(candidates, self.successor_codebook).float()
        return (predecessors * gate) @ successors.mT


class Drafter(Part):
    def __init__(self, ops: Ops, config: DrafterConfig) -> None:
        super().__init__(ops)
        self.config, stack = config, config.stack
        self.fc = Linear(ops, len(config.taps) * stack.hidden_size, stack.hidden_size)
        self.hidden_norm = RmsNorm(ops, stack.hidden_size, stack.norm_eps)
        self.rotary = Rotary(ops, stack)
        self.layers = nn.ModuleList(Layer(ops, stack, i, config.convolution) for i in range(len(stack.layers)))
        self.norm = RmsNorm(ops, stack.hidden_size, stack.norm_eps)
        self.candidate_selector = (
            Selector(ops, stack.vocab_size, stack.hidden_size, config.selector_rank) if config.selector_rank else None
        )

    def context(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for the target's tapped states, [tokens, taps * hidden]."""
        x, rotation = self.hidden_norm(self.fc(features)), self.rotary(positions)
        return [layer.self_attn.keys_and_values(x, rotation) for layer in self.layers]  # type: ignore[union-attr, operator]

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run [blocks, block_size, hidden] embeddings, each block an anchor and then mask tokens.

        Row t of the result predicts the token at its own position, so row 0 predicts nothing.
        """
        rotation = self.rotary(positions)
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return self.norm(x)

    def lattice(self, hidden: Tensor, anchors: Tensor, candidates: Tensor, logits: Tensor) -> Lattice:
        """Score the [blocks, drafts, k] candidates of `hidden`, given their `logits` from the target's head."""
        config, logits = self.config, logits.float()
        if config.logit_scale != 1:
            logits = logits * config.logit_scale
        if config.logit_cap:
            logits = torch.tanh(logits / config.logit_cap) * config.logit_cap
        k = candidates.shape[-1]
        scores = logits[:, :, None].expand(-1, -1, k, -1)
        if self.candidate_selector:
            before = torch.cat([anchors[:, None, None].expand(-1, 1, k), candidates[:, :-1]], 1)
            scores = scores + self.candidate_selector(hidden, before, candidates)
        return Lattice(candidates, scores)
