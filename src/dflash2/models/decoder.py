"""The decoder of every family, with its LM head."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.models.layer import Attend, Layer
from dflash2.models.modules import Linear, Module, norm_for
from dflash2.models.rotary import Rotary
from dflash2.models.spec import ModelConfig


class LayerInputs(Module):
    """In Gemma 4's E sizes, each layer gets a small embedding of its own, plus a projection of the usual one."""

    def __init__(self, ops: Ops, config: ModelConfig) -> None:
        super().__init__(ops)
        self._shape = config.depth, config.layer_input_size
        self.table = Linear(ops, math.prod(self._shape), config.vocab_size)
        self.projection = Linear(ops, config.hidden_size, math.prod(self._shape))
        self.norm = norm_for(ops, config.final_norm, config.layer_input_size)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Sequence[Tensor]:
        scaled = partial(self.ops.soft_cap, cap=0)
        own = scaled(self.table.rows(tokens), self._shape[1] ** 0.5).unflatten(-1, self._shape)
        projected = scaled(self.projection(embedded), embedded.shape[-1] ** -0.5).unflatten(-1, self._shape)
        return scaled(self.norm(projected, own), 0.5**0.5).unbind(-2)


class Decoder(Module):
    def __init__(self, ops: Ops, config: ModelConfig) -> None:
        super().__init__(ops)
        self.embed_tokens = Linear(ops, config.hidden_size, config.vocab_size)
        self.embed_norm = norm_for(ops, config.embedding_norm, config.hidden_size) if config.embedding_norm else None
        self._embedding_scale = config.embedding_scale
        self.layer_inputs = LayerInputs(ops, config) if config.layer_input_size else None
        self.rotaries = [Rotary(ops, rope) for rope in config.ropes]
        self.layers = nn.ModuleList(Layer(ops, config, index) for index in range(config.depth))
        self.norm = norm_for(ops, config.final_norm, config.hidden_size)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, taps: tuple[int, ...]) -> list[Tensor]:
        """The final hidden states, then the output of each layer in `taps`, all [tokens, hidden]."""
        x = self.embed_tokens.rows(tokens)
        if self.embed_norm:
            x = self.embed_norm(x)
        if self._embedding_scale != 1:
            x = self.ops.soft_cap(x, self._embedding_scale, 0)
        inputs = self.layer_inputs(tokens, x) if self.layer_inputs else None
        rotations = [rotary(positions) for rotary in self.rotaries]
        states = {}
        for index, layer in enumerate(self.layers):
            x = layer(x, rotations, attend, inputs[index] if inputs else None)
            if index in taps:
                states[index] = x
        # As in transformers, which drafters are trained against, the last layer's output includes the final norm.
        final = states[len(self.layers) - 1] = self.norm(x)
        return [final, *(states[tap] for tap in taps)]


class LanguageModel(Module):
    def __init__(self, ops: Ops, config: ModelConfig, *, tied: bool) -> None:
        super().__init__(ops)
        self._config = config
        self.model = Decoder(ops, config)
        self.lm_head = None if tied else Linear(ops, config.hidden_size, config.vocab_size)

    @property
    def head(self) -> Linear:
        return self.lm_head or self.model.embed_tokens

    def logits(self, hidden: Tensor) -> Tensor:
        """A drafter borrows the bare `head`, and its own config says how to scale and cap the result."""
        config = self._config
        logits = self.head(hidden)
        return (
            self.ops.soft_cap(logits, config.logit_scale, config.logit_cap or 0) if config.rescales_logits else logits
        )
