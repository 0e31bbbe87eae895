"""An MTP head made of other people's layers, as an oracle and to save beside a model."""

import copy

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeDecoderLayer

from dflash2.engine.sampler import NoiseStream
from helpers import tiny


def draw(request, depth, logits):
    """Greedy, or by the target's noise among the best 16."""
    scores, tokens = logits.topk(16)
    if not request.sampler.greedy:
        noise = request.sampler.gumbel(NoiseStream.TOKEN, len(request.tokens) + depth, tokens.numpy())
        scores = scores / request.sampler.params.temperature + torch.from_numpy(noise)
    return int(tokens[scores.argmax()])


class ReferenceMtp(torch.nn.Module):
    """From transformers' own layer, which has no MTP head around it."""

    def __init__(self, config):
        super().__init__()
        config = copy.deepcopy(config)
        size = config.hidden_size
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (qwen.Qwen3_5RMSNorm(size) for _ in range(3))
        layer = Qwen3_5MoeDecoderLayer if "moe" in config.model_type else qwen.Qwen3_5DecoderLayer
        self.layers = torch.nn.ModuleList([layer(config, 0)])
        self.requires_grad_(False)
        for parameter in self.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.15)

    def drafts(self, model, request, count):
        """Every step recomputes the whole sequence, without a cache."""
        body = model.model.language_model
        tokens = list(request.tokens)
        states = body(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(count):
            embedded = body.embed_tokens(torch.tensor([tokens[1:]]))
            length = states.shape[1]
            x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], -1))
            rope = body.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))[:, -1:]
            tokens.append(draw(request, depth, model.lm_head(last)[0, 0]))
            states = torch.cat([states, last], 1)
        return tokens[len(request.tokens) :]


def save_with_mtp(folder, model, change=len):
    head = ReferenceMtp(model.config.text_config)
    change(tensors := {f"mtp.{name}": value for name, value in head.state_dict().items()})
    tiny.edit_tensors(tiny.save_model(folder, model) / "model.safetensors", lambda own: own.update(tensors))
    return head
