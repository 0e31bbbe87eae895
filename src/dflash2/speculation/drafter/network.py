"""The drafter, of whatever architecture. Its `Attend` argument supplies the KV cache, or the mask in training."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from dflash2.backends.base import Function, LinearMap, Ops
from dflash2.backends.transfer import upload
from dflash2.models.layer import Attend, Layer
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.rotary import Rotary
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.heads.base import Embed, Head


def feeds_cache(name: str) -> bool:
    """Whether `Drafter.context` uses the parameter of this name."""
    return not {"fc", "hidden_norm", "k_proj", "v_proj", "k_norm"}.isdisjoint(name.split("."))


class Drafter(Module):
    """`embed` looks up the target's embeddings. With it, the head is that of the compact layout."""

    def __init__(self, ops: Ops, config: DrafterConfig, embed: Embed | None = None) -> None:
        super().__init__(ops)
        self.config = config
        backbone = config.backbone
        width = config.target_width
        # The target's hidden states have outlier channels, hundreds of times the others, which int8 cannot hold.
        self.fc = Linear(ops, len(config.taps) * width, backbone.hidden_size, exact=True)
        self.tap_norms = norm_for(ops, backbone.final_norm, len(config.taps), width) if config.normed_taps else None
        self.hidden_norm = norm_for(ops, backbone.final_norm, backbone.hidden_size)
        self.rotaries = [Rotary(ops, rope) for rope in backbone.ropes]
        self.layers = nn.ModuleList(Layer(ops, backbone, i, config.convolution) for i in range(len(backbone.layers)))
        self.norm = (
            None if config.head_type.between_layers else norm_for(ops, backbone.final_norm, backbone.hidden_size)
        )
        self.embed_tokens = Linear(ops, width, backbone.vocab_size, exact=True) if config.own_embeddings else None
        self.mask_embedding = unloaded(width) if config.own_mask_embedding else None
        self.use_head(config.head_type.build(ops, config.head, embed))
        self.embedding_projection = Linear(ops, width, backbone.hidden_size, exact=True) if config.carried else None
        self.head_projection = Linear(ops, backbone.hidden_size, width, exact=True) if config.carried else None

    @property
    def head(self) -> Head:
        return getattr(self, self.config.head_type.tensor_prefix)

    def use_head(self, head: Head) -> None:
        """A plain `Head` in place of its own shows what that one adds."""
        self.add_module(self.config.head_type.tensor_prefix, head)

    def embedded(self, rows: Tensor) -> Tensor:
        """Rows of the target's embedding table, as the first layer takes them."""
        return self.embedding_projection(rows) if self.embedding_projection else rows

    def lm_head(self, table: LinearMap) -> LinearMap:
        """The target's LM head, as a map from the drafter's hidden states."""
        return ProjectedLmHead(table, self.head_projection) if self.head_projection else table

    def context(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's KV cache entries for the target's hidden states, [tokens, taps * hidden]."""
        if self.tap_norms:
            features = self.tap_norms(features.unflatten(-1, (len(self.config.taps), -1))).flatten(-2)
        x = self.hidden_norm(self.fc(features))
        rotations = [rotary(positions) for rotary in self.rotaries]
        return [
            layer.self_attn.keys_and_values(layer.input_layernorm(x) if self.tap_norms else x, rotations)  # type: ignore[union-attr, operator]
            for layer in self.layers
        ]

    def blocks(self, embedding: LinearMap, anchors: Sequence[int]) -> tuple[Tensor, Tensor]:
        """[blocks, block_size, hidden] embeddings of each anchor and then mask tokens, and the anchors as a tensor."""
        config = self.config
        masks = [config.mask_token] * (config.block_size - 1)
        tokens = upload([[anchor, *masks] for anchor in anchors], self.ops.device)
        rows = self.ops.cast((self.embed_tokens or embedding).rows(tokens))
        if self.mask_embedding is not None:
            rows[:, 1:] = self.mask_embedding
        return rows if config.embedding_scale == 1 else rows * config.embedding_scale, tokens[:, 0]

    def capture(self, function: Function) -> Function:
        """`Ops.capture`, for a `function` that calls this drafter."""
        return self.ops.capture_torch(function) if self.head.between_layers else self.ops.capture(function)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, anchors: Tensor | None = None) -> Tensor:
        """Run [blocks, block_size, target hidden] embeddings, each block an anchor and then mask tokens.

        The result's rows from the head's `first_row` on predict the tokens after the anchor.
        """
        rotations = [rotary(positions) for rotary in self.rotaries]
        x = self.embedded(x)
        for index, layer in enumerate(self.layers):
            if index and self.head.between_layers:
                assert anchors is not None
                x = self.head.after_layer(index - 1, x, anchors)
            x = layer(x, rotations, attend)
        return self.norm(x) if self.norm else x


class ProjectedLmHead:
    """The target's LM head, as a drafter that was carried over sees it: `projection` and then `head`, as one map.

    Its rows are as narrow as the drafter, and so cheap to score.
    """

    def __init__(self, head: LinearMap, projection: Linear) -> None:
        self._head = head
        self._projection = projection
        self.weight = head.weight
        self.bias = head.bias
        self.in_features = projection.in_features
        self.out_features = head.out_features

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._head(self._projection(hidden))

    def rows(self, ids: Tensor) -> Tensor:
        return self._head.rows(ids).to(self._matrix) @ self._matrix

    @cached_property
    def _matrix(self) -> Tensor:
        projection = self._projection
        return projection.rows(torch.arange(projection.out_features, device=projection.ops.device))
