"""A drafter's head: all that one kind of drafter adds to the shared layers, from its config to its loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from dflash2.backends.base import LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Request
from dflash2.models.family import Shape
from dflash2.models.modules import Module
from dflash2.speculation.heads.candidates import Candidates, PairwiseCandidates
from dflash2.speculation.heads.walk import Lattice
from dflash2.util.fields import Fields

Embed = Callable[[Tensor], Tensor]  # looks up rows of the target's embedding table
Scorer = Callable[[Sequence[Request], Tensor], Lattice]  # from the drafter's [requests, drafts, hidden] states


@dataclass(frozen=True)
class HeadConfig:
    hidden_size: int
    vocab_size: int
    target_width: int
    logit_scale: float
    logit_cap: float | None
    candidates: int  # at each draft position
    first_row: int = 1  # the row of a draft block that predicts the first draft token; row 0 is the anchor's
    rank: int = 0  # of its own tables
    outputs: int = 0  # the tokens that a table of its own scores, if it has such a table


class Head(Module):
    """DFlash's head, and the base of the others. Each position's candidates come from the target's LM head alone."""

    title = "DFlash"
    tensor_prefix = "plain_head"  # in a checkpoint
    convolution = False  # whether its drafter's layers have DFlash 2's convolution
    token_tables: ClassVar[tuple[str, ...]] = ()  # the endings of its tensors that have a row for each token
    stored_names: ClassVar[dict[str, str]] = {}  # of its tensors that a checkpoint has under other names
    unread_tensors: ClassVar[str | None] = None  # a pattern, for those of a checkpoint that drafting does not need
    prunable = True  # whether it can draft from a pruned LM head
    reads_embeddings = False  # whether it needs `build`'s `embed` in every layout
    between_layers = False  # whether it acts after each layer, and so has the drafter's final norm as its own
    candidates_type: ClassVar[type[Candidates]] = PairwiseCandidates
    # Keys with which other drafters change the maths, each with the values that change nothing.
    unsupported_keys: ClassVar[dict[str, tuple[Any, ...]]] = {
        "attention_mode": ("gqa",),
        "draft_vocab_size": (),
        "has_lm_head": (False,),
        "has_own_lm_head": (False,),
        "is_neox_style": (True,),
        "logit_scale": (1,),
        "projector_type": (),
        "rope_is_neox_style": (True,),
        "sample_from_anchor": (False,),
        "shift_label": (False,),
        "target_hidden_size": (),
        "use_aux_hidden_state": (True,),
        "use_gemma_norm": (False,),
        "use_hc": (False,),
    }

    def __init__(self, ops: Ops, config: HeadConfig) -> None:
        super().__init__(ops)
        self.config = config

    @classmethod
    def build(cls, ops: Ops, config: HeadConfig, embed: Embed | None) -> "Head":
        """`embed` is given for the compact layout, in which a table is a projection of the target's embeddings."""
        return cls(ops, config)

    @staticmethod
    def parse(fields: Fields, config: HeadConfig) -> HeadConfig:
        """The `config` that all heads share, with this head's own keys of config.json."""
        return config

    @staticmethod
    def add_settings(config: dict[str, Any], rank: int) -> None:
        """Write this head's keys into the config.json of a drafter that is to be trained."""

    def shaped(self, logits: Tensor) -> Tensor:
        """The raw logits of the target's LM head, scaled and capped as the target would."""
        config = self.config
        logits = logits.float()
        if config.logit_scale != 1:
            logits = logits * config.logit_scale
        return torch.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits

    # Decoding

    def after_layer(self, layer: int, x: Tensor, anchors: Tensor) -> Tensor:
        """For a head that acts `between_layers`: the next one's input, from a layer's [blocks, rows, hidden] output."""
        return x

    def scorer(self, lm_head: LinearMap, tokens: Tensor | None = None, *, rejection: bool = False) -> Scorer:
        """It scores every row of `lm_head`. In a reduced vocabulary, `tokens` has each row's token."""

        def score(hidden: Tensor, anchors: Tensor) -> Lattice:
            hidden = hidden.contiguous()
            logits, entries = self.ops.top_k(self.ops.cast(lm_head(hidden)), self.config.candidates)
            candidates = entries if tokens is None else tokens[entries]
            return self.lattice(candidates, logits, self.pair_scores(hidden, anchors, candidates))

        run = self.ops.capture_torch(score)
        return lambda requests, x: Lattice(*run(x, upload([each.tokens[-1] for each in requests], x.device)))

    def lattice(self, candidates: Tensor, logits: Tensor, pair_scores: Tensor | None = None) -> Lattice:
        """From [requests, drafts, k] candidates and their raw logits."""
        scores = self.shaped(logits)[:, :, None]
        k = candidates.shape[-1]
        return Lattice(candidates, scores.expand(-1, -1, k, -1) if pair_scores is None else scores + pair_scores)

    def pair_scores(
        self, hidden: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor] | None = None
    ) -> Tensor | None:
        """[requests, drafts, k before, k]: what the token before adds to each candidate's logit, if anything.

        A pruned LM head gives the `codes` of its entries, and `anchors` and `candidates` then index those.
        """
        return None

    def codes(self, tokens: Tensor) -> Sequence[Tensor]:
        """What `pair_scores` needs to know of each token: its [..., rank] code as a predecessor and as a successor."""
        return []

    # Training. As in any language model, the head is given the true tokens before each position.

    def initial_value(self, name: str, shape: Shape, generator: torch.Generator, embedding_std: float) -> Tensor | None:
        """The start of one of its own parameters, such that the head changes nothing at first. None takes the usual."""
        return None

    def corrected(
        self, logits: Tensor, hidden: Tensor, before: Tensor, vocabulary: Tensor, linear: Callable[..., Tensor]
    ) -> Tensor:
        """The [anchors, drafts, vocabulary] logits, given the [anchors, drafts] tokens `before` their positions."""
        return logits

    def taught_scores(self, hidden: Tensor, before: Tensor, candidates: Tensor, vocabulary: Tensor) -> Tensor | None:
        """[anchors, drafts, k]: what it adds to the candidates' logits, if it has a loss of its own over them.

        Here `before` and `candidates` index the `vocabulary`.
        """
        return None
