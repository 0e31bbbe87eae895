"""The DFlash, DFlash 2 and DSpark drafter. Its `Attend` argument supplies the KV cache, or the mask in training."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.engine.contracts import LinearMap
from dflash2.models.layer import Attend, Layer
from dflash2.models.modules import Linear, Module, RmsNorm
from dflash2.models.rotary import Rotary
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.heads.markov import MarkovHead
from dflash2.speculation.heads.projected import ProjectedHead
from dflash2.speculation.heads.selector import Embed, ProjectedSelector, Selector, StoredSelector


class Lattice(NamedTuple):
    """The top-k candidates at each draft position, and each one's score after each candidate before it."""

    candidates: Tensor  # [blocks, drafts, k]
    scores: Tensor  # [blocks, drafts, k before, k]; at the first position every row follows the anchor


def feeds_cache(name: str) -> bool:
    """Whether `Drafter.context` uses the parameter of this name."""
    return not {"fc", "hidden_norm", "k_proj", "v_proj", "k_norm"}.isdisjoint(name.split("."))


class Drafter(Module):
    """`embed` looks up the target's embeddings. With it, the selector is that of the compact layout."""

    def __init__(self, ops: Ops, config: DrafterConfig, embed: Embed | None = None) -> None:
        super().__init__(ops)
        self.config = config
        backbone = config.backbone
        width = config.target_width
        # The target's hidden states have outlier channels, hundreds of times the others, which int8 cannot hold.
        self.fc = Linear(ops, len(config.taps) * width, backbone.hidden_size, exact=True)
        self.hidden_norm = RmsNorm(ops, backbone.hidden_size, backbone.norm_eps)
        self.rotary = Rotary(ops, backbone)
        self.layers = nn.ModuleList(Layer(ops, backbone, i, config.convolution) for i in range(len(backbone.layers)))
        self.norm = RmsNorm(ops, backbone.hidden_size, backbone.norm_eps)
        self.candidate_selector: Selector | None = None
        if config.selector_rank:
            sizes = backbone.hidden_size, config.selector_rank, backbone.vocab_size
            self.candidate_selector = (
                ProjectedSelector(ops, *sizes, embed, width) if embed else StoredSelector(ops, *sizes)
            )
        self.markov_head = MarkovHead(ops, backbone.vocab_size, config.markov) if config.markov else None
        self.embedding_projection = Linear(ops, width, backbone.hidden_size, exact=True) if config.carried else None
        self.head_projection = Linear(ops, backbone.hidden_size, width, exact=True) if config.carried else None

    def embedded(self, rows: Tensor) -> Tensor:
        """Rows of the target's embedding table, as the first layer takes them."""
        return self.embedding_projection(rows) if self.embedding_projection else rows

    def head(self, table: LinearMap) -> LinearMap:
        """The target's LM head, as a map from the drafter's hidden states."""
        return ProjectedHead(table, self.head_projection) if self.head_projection else table

    def context(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's KV cache entries for the target's hidden states, [tokens, taps * hidden]."""
        x = self.hidden_norm(self.fc(features))
        rotation = self.rotary(positions)
        return [layer.self_attn.keys_and_values(x, rotation) for layer in self.layers]  # type: ignore[union-attr, operator]

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run [blocks, block_size, target hidden] embeddings, each block an anchor and then mask tokens.

        The result's rows from the config's `first_row` on predict the tokens after the anchor.
        """
        rotation = self.rotary(positions)
        x = self.embedded(x)
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return self.norm(x)

    def shaped(self, logits: Tensor) -> Tensor:
        """The raw logits of the target's LM head, scaled and capped as the target would."""
        config = self.config
        logits = logits.float()
        if config.logit_scale != 1:
            logits = logits * config.logit_scale
        return torch.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits

    def lattice(self, hidden: Tensor, anchors: Tensor, candidates: Tensor, logits: Tensor) -> Lattice:
        """Score the [blocks, drafts, k] candidates of `hidden`, given their `logits` from the target's head."""
        selector = self.candidate_selector
        return self.scored(candidates, logits, selector.pair_scores(hidden, anchors, candidates) if selector else None)

    def scored(self, candidates: Tensor, logits: Tensor, pair_scores: Tensor | None) -> Lattice:
        scores = self.shaped(logits)[:, :, None]
        k = candidates.shape[-1]
        return Lattice(candidates, scores.expand(-1, -1, k, -1) if pair_scores is None else scores + pair_scores)
