"""Domino's head (arXiv 2605.29707), which corrects a position's logits by a GRU over the tokens before it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Request
from dflash2.models.family import Shape
from dflash2.models.modules import Linear
from dflash2.speculation.heads.base import Embed, Head, HeadConfig, Scorer
from dflash2.speculation.heads.candidates import PrefixCandidates
from dflash2.speculation.heads.walk import Lattice, select_next
from dflash2.util.fields import Fields


@dataclass(frozen=True, kw_only=True)
class DominoConfig(HeadConfig):
    state_size: int
    uncorrected: int  # the first so many drafts keep their logits


class DominoHead(Head):
    title = "Domino"
    tensor_prefix = "domino"
    token_tables = ("domino.correction.weight",)
    stored_names: ClassVar = {
        "domino.from_token.weight": "prefix_gru.weight_ih_l0",
        "domino.from_state.weight": "prefix_gru.weight_hh_l0",
        "domino.bottleneck.weight": "embed_proj.0.weight",
        "domino.correction.weight": "embed_proj.2.weight",
    }
    prunable = False
    reads_embeddings = True
    candidates_type = PrefixCandidates
    unsupported_keys: ClassVar = Head.unsupported_keys | {"projector_type": ("domino",), "shift_label": (False, True)}
    config: DominoConfig

    def __init__(self, ops: Ops, config: DominoConfig, embed: Embed | None) -> None:
        super().__init__(ops, config)
        self.from_token = Linear(ops, config.target_width, 3 * config.state_size)
        self.from_state = Linear(ops, config.state_size, 3 * config.state_size)
        self.bottleneck = Linear(ops, config.hidden_size + config.state_size, config.rank)
        self.correction = Linear(ops, config.rank, config.vocab_size)
        self._embed = embed

    @classmethod
    def build(cls, ops: Ops, config: HeadConfig, embed: Embed | None) -> Head:
        assert isinstance(config, DominoConfig)
        return cls(ops, config, embed)

    @staticmethod
    def parse(fields: Fields, config: HeadConfig) -> HeadConfig:
        shared = asdict(config) | {
            "rank": fields.positive("emb_dim", int),
            "first_row": int(not fields.get("shift_label", bool, False)),
        }
        return DominoConfig(
            **shared,
            state_size=fields.positive("gru_hidden_dim", int),
            uncorrected=fields.get("pure_draft_prefix_len", int, 0),
        )

    @staticmethod
    def add_settings(config: dict[str, Any], rank: int) -> None:
        """As published, it drafts from the anchor's row too, so its draft block is one row shorter."""
        nested = config["dflash_config"]
        nested |= {
            "projector_type": "domino",
            "emb_dim": rank,
            "gru_hidden_dim": max(rank, config["hidden_size"] // 4),
            "shift_label": True,
            "pure_draft_prefix_len": 1,
            "block_size": nested["block_size"] - 1,
        }

    def scorer(self, lm_head: LinearMap, tokens: Tensor | None = None, *, rejection: bool = False) -> Scorer:
        """The GRU follows the top path, one position at a time."""
        k = self.config.candidates

        def score(requests: Sequence[Request], hidden: Tensor) -> Lattice:
            drafted = upload([request.tokens[-1] for request in requests], hidden.device)
            state = hidden.new_zeros(len(requests), self.config.state_size)
            candidates = []
            scores = []
            for depth, logits in enumerate(self.shaped(lm_head(hidden.contiguous())).unbind(1)):
                state = self._next_state(state, self._token_gates(drafted))
                if depth >= self.config.uncorrected:
                    logits = logits + self.correction(self._narrowed(hidden[:, depth], state))
                best, entries = self.ops.top_k(logits.contiguous(), k)
                scores.append(best)
                candidates.append(entries)
                taken = select_next(self.ops, requests, depth, entries, best, rejection=rejection)
                drafted = entries.gather(1, taken)[:, 0]
            return Lattice(torch.stack(candidates, 1), torch.stack(scores, 1)[:, :, None].expand(-1, -1, k, -1))

        return score

    def initial_value(self, name: str, shape: Shape, generator: torch.Generator, embedding_std: float) -> Tensor | None:
        if "from_token" in name:
            return torch.randn(shape, generator=generator) / embedding_std / shape[1] ** 0.5
        return torch.zeros(shape) if "correction" in name else None

    def corrected(
        self, logits: Tensor, hidden: Tensor, before: Tensor, vocabulary: Tensor, linear: Callable[..., Tensor]
    ) -> Tensor:
        states = [hidden.new_zeros(len(hidden), self.config.state_size)]
        for gates in self._token_gates(before.contiguous()).unbind(1):
            states.append(self._next_state(states[-1], gates))
        narrowed = self._narrowed(hidden, torch.stack(states[1:], 1))
        applies = torch.arange(before.shape[1], device=before.device) >= self.config.uncorrected
        return logits + linear(narrowed * applies[:, None], self.correction.rows(vocabulary))

    def _token_gates(self, tokens: Tensor) -> Tensor:
        assert self._embed
        return self.from_token(self.ops.cast(self._embed(tokens)))

    def _next_state(self, state: Tensor, token_gates: Tensor) -> Tensor:
        """A step of torch's GRU, whose gates are in the order reset, update, new."""
        reset, update, new = zip(token_gates.chunk(3, -1), self.from_state(state).chunk(3, -1), strict=True)
        proposed = (new[0] + torch.add(*reset).sigmoid() * new[1]).tanh()
        return proposed + torch.add(*update).sigmoid() * (state - proposed)

    def _narrowed(self, hidden: Tensor, state: Tensor) -> Tensor:
        return F.silu(self.bottleneck(torch.cat([hidden, state], -1)))
