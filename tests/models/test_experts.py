"""Mixtures of experts: the module against transformers, and the native kernels against torch."""

import pytest
import torch
from helpers import tiny
from helpers.quantised import FORMATS, random_matrix
from torch.testing import assert_close
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen3_5
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

from dflash2.backends.base import Routing
from dflash2.backends.cpu.ops import NativeOps
from dflash2.backends.eager.ops import EagerOps
from dflash2.errors import UnsupportedError
from dflash2.models.experts import Mlp, SparseMoe
from dflash2.models.modules import Linear
from dflash2.models.spec import ExpertsSpec, MlpSpec
from dflash2.weights.matrix import concatenate

TORCH = EagerOps()


@pytest.fixture(params=tiny.NATIVE)
def ops(request):
    return NativeOps(request.param)


def stacked(ops, count, gate, up, down):
    experts = Mlp(ops, gate.shape[1], MlpSpec(down.shape[1], "silu"), count)
    experts.load({"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}.get)
    return experts


def linear(ops, weight):
    module = Linear(ops, weight.shape[1], weight.shape[0])
    module.load(lambda _: weight)
    return module


def one_by_one(ops, x, logits, k, weights):
    """The same sum from the dense matmuls, which round activations as the experts' do."""
    count = logits.shape[1]
    parts = [each.split([len(each) // count] * count) for each in weights]
    mlps = [[linear(ops, each) for each in mlp] for mlp in zip(*parts, strict=True)]
    outputs = torch.stack([down(ops.swiglu(x, gate, up)) for gate, up, down in mlps], 1)
    top, chosen = logits.topk(k)
    return (outputs.take_along_dim(chosen[..., None], 1) * top.softmax(-1)[..., None]).sum(1)


@pytest.mark.parametrize("kernels", ["torch", *tiny.NATIVE])
@pytest.mark.parametrize(("shared_size", "normalise"), [(0, False), (0, True), (20, True)])
@torch.inference_mode()
def test_the_module_is_that_of_transformers(kernels, shared_size, normalise):
    sizes = {"hidden_size": 40, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    if shared_size:
        theirs = qwen3_5.Qwen3_5MoeSparseMoeBlock(
            qwen3_5.Qwen3_5MoeTextConfig(**sizes, shared_expert_intermediate_size=shared_size)
        )
    else:
        theirs = qwen3.Qwen3MoeSparseMoeBlock(qwen3.Qwen3MoeConfig(**sizes, norm_topk_prob=normalise))
    weights = {name: value.normal_(0, 0.2) for name, value in theirs.state_dict().items()}
    gate, up = weights["experts.gate_up_proj"].chunk(2, 1)
    for name, value in {"gate": gate, "up": up, "down": weights["experts.down_proj"]}.items():
        weights[f"experts.{name}_proj.weight"] = value.flatten(0, 1)

    ops = TORCH if kernels == "torch" else NativeOps(kernels)
    shared = MlpSpec(shared_size, "silu") if shared_size else None
    ours = SparseMoe(
        ops, 40, ExpertsSpec(MlpSpec(24, "silu"), 7, 3, normalise, shared=shared, shared_gate=bool(shared))
    )
    ours.load(weights.get)
    x, residual = torch.randn(2, 3, 11, 40)
    assert_close(ours(x, None), theirs(x))
    replay = ops.capture(lambda x, residual: [ours(x, residual)])
    for blocks in (2, 3, 1):
        assert_close(replay(x[-blocks:], residual[-blocks:])[0], (theirs(x) + residual)[-blocks:])


@pytest.mark.parametrize("name", FORMATS)
def test_experts_in_every_format_and_mixed(name):
    count = 3
    hidden = 72  # so that experts begin in the middle of a panel
    width = 40
    weights = (
        random_matrix(FORMATS[name], count * width, hidden),
        random_matrix(FORMATS["Q6_K"], count * width, hidden, torch.randperm(hidden)),
        random_matrix(FORMATS[name], count * hidden, width, torch.randperm(width)),
    )
    x = torch.randn(21, hidden)
    logits = torch.randn(21, count)
    floats = stacked(TORCH, count, *(each.dequantise() for each in weights))
    expected = TORCH.experts(x, logits, floats, Routing(2, True))
    assert_close(TORCH.experts(x, logits, stacked(TORCH, count, *weights), Routing(2, True)), expected)
    for ops in map(NativeOps, tiny.NATIVE):
        actual = ops.experts(x, logits, stacked(ops, count, *weights), Routing(2, True))
        assert (actual - expected).norm() < 0.04 * expected.norm()
        assert_close(actual, one_by_one(ops, x, logits, 2, weights))


@pytest.mark.parametrize("name", [None, "Q4_K"])
def test_a_row_is_the_same_to_the_bit_in_any_batch_on_any_threads_and_in_a_replay(ops, name):
    shapes = (9 * 96, 64), (9 * 96, 64), (9 * 64, 96)
    weights = (random_matrix(FORMATS[name], *shape) if name else torch.randn(shape).bfloat16() for shape in shapes)
    experts = stacked(ops, 9, *weights)
    x = torch.randn(40, 64)
    logits = torch.randn(40, 9) + torch.arange(9) / 2  # some experts have every row, and some none

    def function(x, logits):
        return [ops.experts(x, logits, experts, Routing(4, False), x)]

    (together,) = function(x, logits)
    replay = ops.capture(function)
    threads = torch.get_num_threads()
    try:
        for rows in (1, 2, 3, 7, 13, 30, 5):
            torch.set_num_threads(1 + rows % 4)
            assert torch.equal(replay(x[-rows:], logits[-rows:])[0], together[-rows:])
    finally:
        torch.set_num_threads(threads)


def test_a_broken_router_spoils_only_its_own_rows(ops):
    experts = stacked(ops, 4, *torch.randn(3, 4 * 8, 8))
    x = torch.randn(3, 8)
    logits = torch.randn(3, 4)
    expected = ops.experts(x, logits, experts, Routing(2, True))
    logits[1] = torch.nan
    actual = ops.experts(x, logits, experts, Routing(2, True))
    assert actual[1].isnan().all()
    assert torch.equal(actual[::2], expected[::2])
    with pytest.raises(ValueError, match="shape"):
        ops.experts(x, torch.randn(3, 8), experts, Routing(2, True))


def test_experts_that_are_stored_apart_are_joined():
    parts = [random_matrix(FORMATS["Q4_K"], 5, 64) for _ in range(4)]
    floats = concatenate([part.dequantise() for part in parts])
    for rows in (slice(None), slice(3, 12), slice(5, 10), slice(19, 20)):
        assert torch.equal(concatenate(parts)[rows].dequantise(), floats[rows])
    for other in (floats[:5], random_matrix(FORMATS["Q6_K"], 5, 64), parts[0].permute_inputs(torch.randperm(64))):
        with pytest.raises(UnsupportedError, match="quantised alike"):
            concatenate([*parts, other])
