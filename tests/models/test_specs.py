"""A decoder is built from its layers' specs alone, which may differ from layer to layer."""

from dataclasses import replace

import pytest
import torch
from helpers import tiny
from torch.testing import assert_close

from dflash2.backends.cpu.ops import NativeOps
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.segments import Segment
from dflash2.errors import UnsupportedError
from dflash2.models.decoder import Decoder
from dflash2.models.families import family_of
from dflash2.models.spec import MlpSpec
from dflash2.util.fields import Fields

USUAL = family_of(Fields(tiny.SIZES | {"model_type": "llama"}, "test")).config()
LAYER = USUAL.layers[0]
TOKENS = torch.arange(11)


def hidden_states(layers, weights, ops):
    decoder = Decoder(ops, config := replace(USUAL, layers=tuple(layers)))
    decoder.load(weights)
    cache = ops.cache(config.attention_layers)
    return decoder(TOKENS, cache.plan([Segment(0, len(TOKENS), blocks=[0])]), cache, ())[0]


def random_weights(layers):
    shapes = Decoder(EagerOps(), replace(USUAL, layers=tuple(layers))).shapes()
    return {name: torch.randn(shape) * 0.2 + (len(shape) == 1) for name, shape in shapes.items()}


@pytest.fixture(params=["torch", "native"])
def ops(request):
    return EagerOps() if request.param == "torch" else NativeOps(tiny.NATIVE[0])


def test_a_mixer_alone_and_a_feed_forward_alone_make_one_layer(ops):
    weights = random_weights([LAYER])
    halves = [replace(LAYER, feed_forward=None), replace(LAYER, mixer=None)]
    apart = hidden_states(halves, lambda name: weights[name.replace("layers.1.", "layers.0.")], ops)
    assert torch.equal(apart, hidden_states([LAYER], weights.get, ops))
    assert len(random_weights(halves)) == len(weights)


def test_an_attention_scale_is_a_factor_on_the_queries(ops):
    weights = random_weights([LAYER])
    scaled = hidden_states([replace(LAYER, mixer=replace(LAYER.mixer, scale=3 * LAYER.mixer.scale))], weights.get, ops)
    weights["layers.0.self_attn.q_proj.weight"] *= 3
    assert_close(scaled, hidden_states([LAYER], weights.get, ops), rtol=1e-4, atol=1e-4)


def test_each_layer_has_its_own_rope_and_mlp_size(ops):
    """A layer whose outputs are zero changes nothing, whatever its spec."""
    rope = replace(LAYER.mixer.rope, theta=7, channels=4)
    other = replace(LAYER, mixer=replace(LAYER.mixer, rope=rope), feed_forward=MlpSpec(40, "silu"))
    weights = random_weights([LAYER, other])
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"layers.0.{name}.weight"].zero_()
    alone = hidden_states([other], lambda name: weights[name.replace("layers.0.", "layers.1.")], ops)
    assert torch.equal(hidden_states([LAYER, other], weights.get, ops), alone)
    assert not torch.allclose(hidden_states([LAYER, replace(other, mixer=LAYER.mixer)], weights.get, ops), alone)


def test_heads_that_differ_between_layers_are_refused(ops):
    with pytest.raises(UnsupportedError, match="same number and size of heads"):
        ops.cache([LAYER.mixer, replace(LAYER.mixer, num_kv_heads=3)])
