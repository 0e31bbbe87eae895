"""The multi-token prediction (MTP) head of Qwen3.5 to Qwen3.8: one more layer, stored with the model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.models.families.layers import LayerSpec
from dflash2.models.layer import Attend, Layer
from dflash2.models.modules import Linear, Module, norm_for
from dflash2.models.rotary import Rotary
from dflash2.models.spec import ModelConfig


class Mtp(Module):
    def __init__(self, ops: Ops, target: ModelConfig) -> None:
        super().__init__(ops)
        layer = LayerSpec(feed_forward=target.layers[-1].feed_forward)
        self.backbone = backbone = replace(target, layers=(layer,), recurrent=None)
        self.pre_fc_norm_embedding = norm_for(ops, backbone, "layer")
        self.pre_fc_norm_hidden = norm_for(ops, backbone, "layer")
        self.fc = Linear(ops, 2 * backbone.hidden_size, backbone.hidden_size)
        self.rotary = Rotary(ops, backbone)
        self.layers = nn.ModuleList([Layer(ops, backbone, 0)])
        self.norm = norm_for(ops, backbone, "final")

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Predict the next hidden states from the final `states` and the `embeddings` of the tokens after them."""
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1))
        return self.norm(self.layers[0](x, self.rotary(positions), attend))
