"""DSpine's head (arXiv 2609.36173). After each layer, every row gets a gated message from the row before it."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.errors import UnsupportedError
from dflash2.models.modules import Linear, RmsNorm, unloaded
from dflash2.speculation.heads.base import Embed, Head, HeadConfig, Scorer
from dflash2.speculation.heads.walk import Lattice
from dflash2.util.fields import Fields


@dataclass(frozen=True, kw_only=True)
class DSpineConfig(HeadConfig):
    """Its `rank` is the size of a message."""

    layers: int
    code_size: int
    eps: float
    norm_eps: float


class DSpineHead(Head):
    title = "DSpine"
    tensor_prefix = "selected_prefix_bridge"
    token_tables = (".codebook",)
    stored_names: ClassVar = {f"{tensor_prefix}.norm.weight": "norm.weight"}
    unread_tensors = rf"_version$|^{tensor_prefix}\.out\.weight$"
    prunable = False
    between_layers = True
    unsupported_keys: ClassVar = Head.unsupported_keys | {
        "selected_prefix_decode_mode": ("serial",),
        "selected_prefix_feature_next_token_rows": (False,),
        "selected_prefix_feature_reliability": (),
        "selected_prefix_feature_write_mode": ("independent",),
        "selected_prefix_feature_writes": (True,),
        "selected_prefix_terminal": (False,),
        "selected_prefix_terminal_residual_rank": (0,),
    }
    config: DSpineConfig

    def __init__(self, ops: Ops, config: DSpineConfig) -> None:
        super().__init__(ops, config)
        hidden, code, message = config.hidden_size, config.code_size, config.rank
        self.codebook = unloaded(config.vocab_size, code)
        self.early_read_weights = unloaded(config.layers - 1, code, hidden)
        self.read_weight = unloaded(code, hidden)
        self.feature_write_weights = unloaded(config.layers, hidden, message)
        self.gate = Linear(ops, code, message, bias=True)
        self.predecessor_gate = Linear(ops, code, message)
        self.prev = Linear(ops, code, message)
        self.norm = RmsNorm(ops, hidden, config.norm_eps)

    @classmethod
    def build(cls, ops: Ops, config: HeadConfig, embed: Embed | None) -> Head:
        assert isinstance(config, DSpineConfig)
        return cls(ops, config)

    @staticmethod
    def parse(fields: Fields, config: HeadConfig) -> HeadConfig:
        """The published checkpoints nest the sizes, and vLLM's own layout has them at the top level."""
        layers = fields.positive("num_hidden_layers", int)
        every_layer = list(range(1, layers + 1))
        if fields.get("selected_prefix_feature_layers", list, every_layer) != every_layer:
            fields.fail("selected_prefix_feature_layers", "is implemented only for all layers", UnsupportedError)
        bridge = fields.section("selected_prefix_code_bridge")
        refinement = fields.section("selected_prefix_last_write_refine")
        k = refinement.positive("head_topk", int, fields.positive("transition_top_k", int, 16))
        shared = asdict(config) | {
            "candidates": min(k, config.vocab_size),
            "rank": bridge.positive("rank", int, fields.optional("message_dim", int)),
        }
        return DSpineConfig(
            **shared,
            layers=layers,
            code_size=bridge.positive("code_size", int, fields.optional("transfer_dim", int)),
            eps=bridge.positive("eps", float, 1e-6),
            norm_eps=fields.positive("rms_norm_eps", float, 1e-6),
        )

    def convert(self, name: str, stored: Tensor) -> Tensor:
        """The codebook is large, and a draft reads only a few rows, so it keeps its stored type."""
        return stored.to(self.ops.device) if name == "codebook" else super().convert(name, stored)

    def after_layer(self, layer: int, x: Tensor, anchors: Tensor) -> Tensor:
        """The anchor's row gets no message. The last layer's are left to the scorer."""
        return torch.cat([x[:, :1], self._along_block(layer, x[:, 1:], anchors)[0]], 1)

    def scorer(self, lm_head: LinearMap, tokens: Tensor | None = None, *, rejection: bool = False) -> Scorer:
        """The last messages choose the candidates. They are then sent again, from each candidate before a row."""
        k = self.config.candidates
        last = self.config.layers - 1

        def score(x: Tensor, anchors: Tensor) -> Lattice:
            written, codes = self._along_block(last, x, anchors)
            _, candidates = self.ops.top_k(self.ops.cast(lm_head(self.norm(written))), k)
            before = torch.cat([anchors[:, None, None].expand(-1, 1, k), candidates[:, :-1]], 1)
            states = self.norm(self._written(last, x[:, :, None], codes[:, :, None], self._token_codes(before)))
            logits = states.float() @ lm_head.rows(candidates).float().mT
            if lm_head.bias is not None:
                logits = logits + lm_head.bias[candidates][:, :, None]
            return Lattice(candidates, self.shaped(logits))

        run = self.ops.capture_torch(score)
        return lambda requests, x: Lattice(*run(x, upload([each.tokens[-1] for each in requests], x.device)))

    def _along_block(self, layer: int, x: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The [blocks, drafts, hidden] rows after an anchor with their messages, and the codes that were read."""
        config = self.config
        read = self.early_read_weights[layer] if layer < config.layers - 1 else self.read_weight
        projected = F.linear((x / (_rms(x) + config.eps)).to(read), read).float()
        codes = self.ops.cast(projected / (projected.norm(dim=-1, keepdim=True) + config.eps) * config.code_size**0.5)
        senders = torch.cat([self._token_codes(anchors)[:, None], codes[:, :-1]], 1)
        return self._written(layer, x, codes, senders), codes

    def _written(self, layer: int, x: Tensor, codes: Tensor, senders: Tensor) -> Tensor:
        gates, values = self.ops.linear(senders, self.predecessor_gate, self.prev)
        messages = (self.gate(codes) + gates).sigmoid() * values
        return self.ops.cast(x + _rms(x) * F.linear(messages, self.feature_write_weights[layer]))

    def _token_codes(self, tokens: Tensor) -> Tensor:
        return self.ops.cast(F.embedding(tokens, self.codebook).float() * self.config.code_size**0.5)


def _rms(x: Tensor) -> Tensor:
    return x.float().square().mean(-1, keepdim=True).sqrt()
