"""The multi-token prediction (MTP) head of Qwen3.5 to Qwen3.8: one more layer, stored with the model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dflash2.backends.base import Ops
from dflash2.models.layer import Attend, Layer
from dflash2.models.modules import Linear, Module, norm_for
from dflash2.models.rotary import Rotary
from dflash2.models.spec import LayerSpec, ModelConfig


def mtp_layer(target: ModelConfig) -> LayerSpec:
    """An MTP head has one layer like the target's last, always with attention."""
    return replace(target.layers[-1], mixer=target.attention_layers[-1])


class Mtp(Module):
    def __init__(self, ops: Ops, target: ModelConfig) -> None:
        super().__init__(ops)
        layer = mtp_layer(target)
        self.backbone = backbone = replace(target, layers=(layer,))
        self.pre_fc_norm_embedding = norm_for(ops, layer.norm, backbone.hidden_size)
        self.pre_fc_norm_hidden = norm_for(ops, layer.norm, backbone.hidden_size)
        self.fc = Linear(ops, 2 * backbone.hidden_size, backbone.hidden_size)
        self.rotaries = [Rotary(ops, rope) for rope in backbone.ropes]
        self.layers = nn.ModuleList([Layer(ops, backbone, 0)])
        self.norm = norm_for(ops, backbone.final_norm, backbone.hidden_size)

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Predict the next hidden states from the final `states` and the `embeddings` of the tokens after them."""
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1))
        return self.norm(self.layers[0](x, [rotary(positions) for rotary in self.rotaries], attend))
